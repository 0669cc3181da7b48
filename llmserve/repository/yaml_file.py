"""A YAML file that a person has written."""

from pathlib import Path
from typing import Any

import yaml

from llmserve.repository.errors import RepositoryError


class _StrictLoader(yaml.SafeLoader):
    """PyYAML lets the later of two equal keys win in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(
                    None, None, f"'{key.value}' is set twice", key.start_mark
                )
        return super().construct_mapping(node, deep)


class _TextLoader(_StrictLoader):
    yaml_implicit_resolvers = {}  # noqa: RUF012


def read_yaml(file: Path, *, as_text: bool = False) -> Any:
    """`as_text` is for a file of names, in which `no` is not false nor `010` eight."""
    try:
        return yaml.load(file.read_bytes(), _TextLoader if as_text else _StrictLoader)
    except OSError as error:
        raise RepositoryError(f"cannot read {file}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise RepositoryError(f"{file}{line}: {error.problem}") from error
    except yaml.YAMLError as error:
        raise RepositoryError(f"{file} is not UTF-8 or UTF-16 text: save it as UTF-8") from error
