"""Defines what a setting declares. Its flag, variable, YAML key and help come from that."""

import functools
import json
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Literal

from pydantic import BaseModel

_METAVARS = {"file-path": "FILE", "path": "DIR", "integer": "N", "number": "SECONDS", "boolean": ""}


class Section(StrEnum):
    """Lists the headings of `--help` and of the reference, in their order."""

    MODELS = "What to serve"
    MODEL = "Only with a MODEL"
    LOCAL = "Only for a Triton that llmserve starts"
    REMOTE = "Only with --triton-url"
    PROMPTS = "Prompts and replies"
    STATE = "Stored responses"
    NETWORK = "Network"
    ACCESS = "Access"
    LIMITS = "Limits and timeouts"
    LOGS = "Logs and traces"


@dataclass(frozen=True)
class Setting:
    """Annotates a field of a settings model. The field's docstring is the setting's help."""

    section: Section
    metavar: str = ""
    flag: str | None = ""
    """The default is the field's name with hyphens. None means that there is no flag."""
    alias: str = ""
    negative: str = ""
    """This flag turns a switch off."""
    pairs: Literal["text", "json"] | None = None
    """The setting is KEY=VALUE pairs with values of this kind, merged across its sources."""
    is_command: bool = False
    """The path is looked up as a shell would. Other paths in a YAML file are relative to it."""
    refuses_empty: bool = False
    """An empty value in a YAML file is an error, because it would leave the server open."""
    name: str = ""
    schema: dict[str, Any] = field(default_factory=dict, compare=False)
    """`settings_of` fills in the field's name and JSON Schema."""

    @property
    def variable(self) -> str:
        return f"LLMSERVE_{self.name.upper()}"

    @property
    def is_path(self) -> bool:
        return self.schema.get("format") in ("path", "file-path") and not self.is_command

    @property
    def help(self) -> str:
        choices = ", ".join(self.schema.get("enum", ()))
        text = " ".join(self.schema["description"].split())
        return f"{text} The choices are: {choices}." if choices else text

    @property
    def default(self) -> str:
        value = self.schema["default"]
        return "" if value in (None, [], {}) else json.dumps(value).strip('"')


@functools.cache
def settings_of(model: type[BaseModel]) -> dict[str, Setting]:
    """Returns the model's settings by name, in the order of their sections."""
    settings = []
    for name, schema in model.model_json_schema()["properties"].items():
        [declared] = (m for m in model.model_fields[name].metadata if isinstance(m, Setting))
        schema |= schema.get("anyOf", [{}])[0]  # An optional field has its type in there.
        flag = f"--{name.replace('_', '-')}" if declared.flag == "" else declared.flag
        metavar = declared.metavar or _METAVARS.get(schema.get("format", schema["type"]), "NAME")
        settings.append(replace(declared, name=name, schema=schema, flag=flag, metavar=metavar))
    settings.sort(key=lambda setting: list(Section).index(setting.section))
    return {setting.name: setting for setting in settings}
