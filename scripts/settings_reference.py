"""Rewrites the tables of docs/settings.md from the declarations in llmserve/runtime/settings.py."""

import re
from pathlib import Path

from llmserve.runtime.declaration import Section, Setting, settings_of
from llmserve.runtime.settings import COMMANDS

PAGE = Path(__file__).parents[1] / "docs/settings.md"
MARKER = "<!-- scripts/settings_reference.py writes everything below this line. -->\n"
HEADER = "| Flag | YAML key and variable | Default | Commands | Meaning |\n|---|---|---|---|---|"

_CODE = re.compile(r"`[^`]*`|--[a-z-]+|(?<!\w)/[a-z/]+|\*|\w+(?:[_.]\w+)+|\bMODEL\b")


def page() -> str:
    """Returns the page with its introduction as it is, and its tables up to date."""
    introduction, _ = PAGE.read_text("utf-8").split(MARKER)
    by_command = {command: settings_of(model) for command, model in COMMANDS.items()}
    settings = {name: setting for found in by_command.values() for name, setting in found.items()}
    lines = []
    for section in Section:
        lines += ["", f"## {_markdown(section)}", "", HEADER]
        for name, setting in settings.items():
            if setting.section is section:
                lines.append(_row(setting, [c for c in by_command if name in by_command[c]]))
    return introduction + MARKER + "\n".join(lines) + "\n"


def _row(setting: Setting, commands: list[str]) -> str:
    flag = f"{setting.flag} {setting.metavar}".strip() if setting.flag else ""
    flags = ["MODEL" if setting.flag == "MODEL" else flag, setting.alias, setting.negative]
    meaning = _markdown(setting.help)
    if setting.schema["type"] == "array" or setting.pairs:
        meaning += " It takes several values."
    cells = [
        "<br>".join(f"`{flag}`" for flag in flags if flag),
        f"`{setting.name}`<br>`{setting.variable}`",
        setting.default and f"`{setting.default}`",
        ", ".join(f"`{command}`" for command in commands),
        meaning,
    ]
    return f"| {' | '.join(cells)} |"


def _markdown(text: str) -> str:
    """Sets flags, routes and identifiers as code."""
    return _CODE.sub(lambda match: f"`{match[0].strip('`')}`", text)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
