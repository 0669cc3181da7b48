"""Declares the settings that each MODEL of `llmserve serve` can have for itself."""

import json
import shutil
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue

from llmserve.repository.profile import Names, Profile
from llmserve.worker.engine_table import ENGINES


def interpreter_at(given: Path) -> Path:
    if not (found := shutil.which(given.expanduser())):
        raise ValueError(f"{given} is not an executable")
    return Path(found).absolute()  # Resolving the link would leave its virtual environment.


def _adapters(given: Any) -> Any:
    """Reads each adapter as vLLM does: as NAME=PATH, or as an object with `name` and `path`."""
    if isinstance(given, dict):
        return given
    adapters = {}
    for item in given if isinstance(given, list | tuple) else [given]:
        match json.loads(item) if str(item).startswith("{") else item:
            case {"name": str(name), "path": path, **rest} if rest.keys() <= {"base_model_name"}:
                pass
            case str() if "=" in item:
                name, _, path = item.partition("=")
            case _:
                raise ValueError("expected NAME=PATH, or a JSON object with only 'name' and 'path'")
        if name in adapters:
            raise ValueError(f"two adapters are called '{name}'")
        adapters[name] = path
    return adapters


Text = Annotated[str, Field(min_length=1)]
Adapters = Annotated[dict[Text, Text], BeforeValidator(_adapters)]
Interpreter = Annotated[Path, AfterValidator(interpreter_at)]
EngineName = Literal["auto", *ENGINES]  # type: ignore[valid-type]


class ModelSettings(BaseModel):
    """Holds one item of `models`. What it leaves out comes from the setting of the same name."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    model: Text
    served_model_name: Names = []
    tokenizer: Text | None = None
    engine: EngineName | None = None
    engine_python: Interpreter | None = None
    engine_args: dict[str, JsonValue] = {}
    lora_modules: Adapters = {}
    profile: Profile = Profile()
    """In the file, a profile's keys stand beside the others."""

    @property
    def name(self) -> str:
        return next(iter(self.served_model_name), self.model)
