"""Each model's profile: what can be found out, and what the operator has said."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path

from llmserve.repository.errors import RepositoryError
from llmserve.repository.inspection import inspect
from llmserve.repository.layout import family_of
from llmserve.repository.profile import Profile
from llmserve.repository.reader import StoredModel
from llmserve.triton.tensors import parameters_of


@dataclass(frozen=True)
class Profiles:
    for_all: Profile = field(default_factory=Profile)
    by_model: Mapping[str, Profile] = field(default_factory=dict)
    repository: Path | None = None
    """Triton's, or a copy of it."""

    def of(
        self,
        name: str,
        version: str = "",
        parameters: Mapping[str, str] = {},
        parts: Sequence[tuple[str, Mapping[str, str]]] = (),
    ) -> Profile:
        """A pipeline's `parts` know its tokenizer and its context length better than it does."""
        folder = self.repository / name / version if self.repository and version else None
        found = [*(inspect(each, None) for _, each in parts), inspect(parameters, folder)]
        of_parts = [self.by_model[part] for part, _ in parts if part in self.by_model]
        own = [
            *map(_heritable, found[:-1]),
            found[-1],
            *map(_heritable, of_parts),
            self.stated(name),
        ]
        # What is said of all models only fills gaps: another's tokenizer would give wrong ids.
        layers = [Profile(names=[family_of(name)]), self.for_all, *own]
        lengths = [layer.context_length for layer in layers if layer.context_length]
        return reduce(
            Profile.updated, [*layers, Profile(context_length=min(lengths, default=None))]
        )

    def of_stored(self, model: StoredModel) -> Profile:
        version = next((folder.name for folder in reversed(model.served_folders)), "")
        parts = []
        if model.is_engine:  # In TensorRT-LLM's own layout, this names its tokenizer.
            with contextlib.suppress(RepositoryError):
                wrapper = StoredModel.read(model.folder.with_name("preprocessing"))
                parts = [(wrapper.name, parameters_of(wrapper.config))]
        return self.of(model.name, version, parameters_of(model.config), parts)

    def of_unloaded(self, name: str) -> Profile:
        if self.repository:
            with contextlib.suppress(OSError, RepositoryError):
                return self.of_stored(StoredModel.read(self.repository / name))
        return self.of(name)

    def stated(self, name: str) -> Profile:
        """What the config file says of this model alone."""
        return self.by_model.get(name) or self.by_model.get(family_of(name)) or Profile()


def _heritable(profile: Profile) -> Profile:
    return Profile(
        **profile.model_dump(exclude_unset=True, exclude={"names", "aliases", "adapters"})
    )
