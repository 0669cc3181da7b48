"""Combines what is inferred about each model with what the operator has configured."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path

from llmserve.errors import RepositoryError
from llmserve.repository.inspection import infer_profile
from llmserve.repository.layout import family_of
from llmserve.repository.profile import Profile
from llmserve.repository.reader import StoredModel


@dataclass(frozen=True)
class Profiles:
    defaults: Profile = field(default_factory=Profile)
    by_model: Mapping[str, Profile] = field(default_factory=dict)
    repository: Path | None = None
    """This is Triton's model repository, or a copy of it."""

    def of(
        self,
        name: str,
        version: str = "",
        parameters: Mapping[str, str] = {},
        parts: Sequence[tuple[str, Mapping[str, str]]] = (),
    ) -> Profile:
        """Returns a model's profile. A pipeline inherits from `parts`: (name, parameters)."""
        folder = self.repository / name / version if self.repository and version else None
        layers = [  # A later layer overrides an earlier one.
            Profile(names=[family_of(name)]),
            self.defaults,  # This only fills gaps: another model's tokenizer would give wrong ids.
            *(_inheritable(infer_profile(of_part, None)) for _, of_part in parts),
            infer_profile(parameters, folder),
            *(_inheritable(self.by_model[part]) for part, _ in parts if part in self.by_model),
            self.configured(name),
        ]
        shortest = min(filter(None, (layer.context_length for layer in layers)), default=None)
        return reduce(Profile.updated, [*layers, Profile(context_length=shortest)])

    def of_stored(self, model: StoredModel) -> Profile:
        version = next((folder.name for folder in reversed(model.served_folders)), "")
        parts = []
        if model.is_trtllm_engine:
            # In TensorRT-LLM's own layout, `preprocessing` names the tokenizer.
            with contextlib.suppress(RepositoryError):
                wrapper = StoredModel.read(model.folder.with_name("preprocessing"))
                parts = [(wrapper.name, wrapper.parameters)]
        return self.of(model.name, version, model.parameters, parts)

    def of_unloaded(self, name: str) -> Profile:
        if self.repository:
            with contextlib.suppress(OSError, RepositoryError):
                return self.of_stored(StoredModel.read(self.repository / name))
        return self.of(name)

    def configured(self, name: str) -> Profile:
        """Returns what the settings file says of this model alone."""
        return self.by_model.get(name) or self.by_model.get(family_of(name)) or Profile()


def _inheritable(profile: Profile) -> Profile:
    fields = profile.model_dump(exclude_unset=True, exclude={"names", "aliases", "adapters"})
    return Profile(**fields)
