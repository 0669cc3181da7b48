"""Reads and writes `NAME.rollout.json`, which says which version of a model gets its traffic.

It is the only state that frontends share. Without it, the newest loaded version gets the traffic.
"""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from llmserve.errors import RepositoryError
from llmserve.repository.layout import newest_of_each_family
from llmserve.repository.locking import locked, replacing
from llmserve.repository.reader import (
    StoredModel,
    members_of,
    newest_member,
    stored_versions,
)

_SUFFIX = ".rollout.json"

LoadPlan = dict[str, list[int] | None]
"""This maps each Triton model to load to its versions, or to None for those of its policy."""


class Rollout(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Literal[1] = 1
    live: int
    previous: int | None = None
    candidate: int | None = None
    """Once it has expired, this is the version that a promotion has yet to unload."""
    share: Annotated[float, Field(ge=0, le=1)] = 0
    """The candidate gets this fraction of the requests."""
    until: float = 0
    """The candidate expires at this time, which the promoting frontend extends while it lives."""

    @property
    def is_under_way(self) -> bool:
        return self.candidate is not None and time.time() < self.until

    def expired(self) -> "Rollout":
        """Expires the candidate, which then serves only while no replica has the live version."""
        return self.model_copy(update={"until": 0})

    def without_candidate(self) -> "Rollout":
        return Rollout(live=self.live, previous=self.previous)


def rollout_file(repository: Path, family: str) -> Path:
    return repository / f"{family}{_SUFFIX}"


def read_rollout(repository: Path, family: str) -> Rollout | None:
    path = rollout_file(repository, family)
    try:
        return Rollout.model_validate_json(path.read_text("utf-8-sig"))
    except FileNotFoundError:
        return None
    except (OSError, UnicodeError, ValidationError) as error:
        advice = 'write {"live": VERSION} in it, or delete it to serve the newest'
        raise RepositoryError(f"cannot read {path.name}: {advice}") from error


def update_rollout(
    repository: Path, family: str, change: Callable[[Rollout | None], Rollout]
) -> Rollout:
    try:
        with locked(repository):
            return _write(repository, family, change(read_rollout(repository, family)))
    except OSError as error:
        raise RepositoryError(f"cannot write in the repository: {error.strerror}") from error


def forget_candidate(repository: Path, family: str, finished: Rollout) -> Rollout:
    """Records that no replica has the candidate any more, unless the file has changed since."""

    def change(found: Rollout | None) -> Rollout:
        if not found:
            raise RepositoryError(f"{rollout_file(repository, family).name} has been deleted")
        return found.without_candidate() if found == finished else found

    return update_rollout(repository, family, change)


def kept_versions(repository: Path, family: str, live: int) -> set[int]:
    """Returns the versions that a version policy keeps loaded beside the live one."""
    kept, live_folder = set(), stored_versions(repository, family).get(live)
    for model in map(StoredModel.read, members_of(repository, family)):
        is_superseded = model.policy == "latest" and model.folder != live_folder
        if model.policy and not is_superseded:
            kept.update(model.served_versions)
    return kept


def pin_live_version(repository: Path, family: str) -> None:
    """Pins traffic to the current version before another is added. The caller holds the lock."""
    if not rollout_file(repository, family).exists():
        model = newest_member(repository, family)
        if model and model.served_versions and model.policy != "latest":
            _write(repository, family, Rollout(live=model.served_versions[-1]))


def plan_for(repository: Path, family: str) -> LoadPlan:
    """Returns the plan that loads the live version, and any others that a policy asks for."""
    members = members_of(repository, family)
    rollout = read_rollout(repository, family)
    plan: LoadPlan = {}
    for folder in members:
        with contextlib.suppress(RepositoryError):  # The doctor's checks will say what is wrong.
            if StoredModel.read(folder).policy in ("all", "specific"):
                plan[folder.name] = None
    if not rollout:
        return plan | dict.fromkeys(newest_of_each_family(folder.name for folder in members))
    if not (live_folder := stored_versions(repository, family).get(rollout.live)):
        name = rollout_file(repository, family).name
        raise RepositoryError(f"{name} names version {rollout.live}, which does not exist")
    model = StoredModel.read(live_folder)
    versions = sorted({rollout.live, *(model.served_versions if model.policy else ())})
    return plan | {model.name: None if versions == model.served_versions else versions}


def _write(repository: Path, family: str, rollout: Rollout) -> Rollout:
    with replacing(rollout_file(repository, family)) as draft:
        draft.write_text(rollout.model_dump_json() + "\n")
    return rollout
