"""Defines how the folders and files of a repository are named.

One config.pbtxt serves all of a model's versions. A version that needs another becomes a Triton
model of its own, `NAME@VERSION`, and the models of one NAME are a family with one public name.
"""

import re
from collections.abc import Iterable

CONFIG = "config.pbtxt"
STAGING_PREFIX = ".packaging-"
PROFILE_PARAMETER = "llmserve_profile"

_MEMBER = re.compile(r"(.+)@(\d+)")


def folder_name(public_name: str) -> str:
    """Returns the name of a model's folder, which cannot hold the slash of `owner/name`."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", public_name.replace("/", "--")).lstrip(".-") or "model"


def family_of(name: str) -> str:
    return member[1] if (member := _MEMBER.fullmatch(name)) else name


def newest_of_each_family(names: Iterable[str]) -> list[str]:
    def first_version(name: str) -> int:
        return int(member[2]) if (member := _MEMBER.fullmatch(name)) else 0

    return sorted({family_of(name): name for name in sorted(names, key=first_version)}.values())
