"""What can be told about a model from its files, when its engine cannot say."""

import contextlib
import json
from pathlib import Path


def public_names(folder: Path) -> list[str]:
    names = [folder.name]
    for path in folder.glob("*/model.json"):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            given = json.loads(path.read_bytes())["served_model_name"]
            names += map(str, given if isinstance(given, list) else [given])
    return names
