"""Translates `reasoning_effort` into whatever a chat template has for it."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_LEVEL_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
# Each row has a variable, its value for on, and its value for off.
_SWITCHES = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_mode", "thinking", "chat"),
    ("disable_reasoning", False, True),
)
_BUDGETS = {"none": 0, "minimal": 512, "low": 1024, "medium": 4096, "high": 16_384}
_NO_LEVEL = "no_such_level"
_OFF_INSTRUCTION = "/no_think"

_Prompt = Callable[[Mapping[str, Any], str], str | None]
"""Renders a prompt with these variables and this system message, or returns None."""


class EffortSettings:
    """Each setting is tried on the template, and is used only if it changes the prompt."""

    def __init__(self, names: Collection[str], prompt: _Prompt) -> None:
        self._prompt = prompt
        self.variables: dict[str, dict[str, Any]] = {effort: {} for effort in ("none", *_LEVELS)}
        for name, on, off in _SWITCHES:
            if name in names and self._differ({name: on}, {name: off}):
                for effort, variables in self.variables.items():
                    variables.setdefault(name, off if effort == "none" else on)
        if "thinking_budget" in names and self._differ({}, {"thinking_budget": 0}):
            for effort, variables in self.variables.items():
                variables["thinking_budget"] = _BUDGETS.get(effort, -1)
        for name in (name for name in _LEVEL_VARIABLES if name in names):
            self._add_levels(name)

        self.off_instruction = ""
        """Some templates take this out of the system message, and then turn reasoning off."""
        if not self.variables["none"]:
            told, untold = prompt({}, f"Hi {_OFF_INSTRUCTION}"), prompt({}, "Hi")
            if told and untold and told.split() != untold.split() and _OFF_INSTRUCTION not in told:
                self.off_instruction = _OFF_INSTRUCTION

    @property
    def can_turn_off(self) -> bool:
        return bool(self.variables["none"] or self.off_instruction)

    def _differ(self, *settings: Mapping[str, Any]) -> bool:
        first, second = (self._prompt(variables, "") for variables in settings)
        return first is not None and second is not None and first != second

    def _add_levels(self, name: str) -> None:
        """Gives each effort the nearest level that the template takes."""
        on = self.variables["high"].copy()

        def prompt(level: str) -> str | None:
            return self._prompt(on | {name: level}, "")

        unknown = prompt(_NO_LEVEL)
        if unknown and _NO_LEVEL in unknown:  # It prints any word, and models know these three.
            taken = ["low", "medium", "high"]
        else:
            taken = [level for level in _LEVELS if prompt(level) is not None]
            off = (word for word in ("none", "no_think") if prompt(word) not in (None, unknown))
            if word := next(off, None):
                self.variables["none"][name] = word
        for rank, effort in enumerate(_LEVELS if taken else ()):
            nearest = min(reversed(taken), key=lambda level: abs(_LEVELS.index(level) - rank))
            self.variables[effort][name] = nearest
