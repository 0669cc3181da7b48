"""Reads a YAML file that a person has written, and reports a mistake with its line."""

from pathlib import Path
from typing import Any

import yaml

from llmserve.errors import RepositoryError


class _StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                problem = f"'{key.value}' is set twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


class _TextLoader(_StrictLoader):
    yaml_implicit_resolvers = {}  # noqa: RUF012


def read_yaml(file: Path, *, as_text: bool = False) -> Any:
    """Returns the file's content. With `as_text`, scalars such as `no` and `010` stay strings."""
    try:
        return yaml.load(file.read_bytes(), _TextLoader if as_text else _StrictLoader)
    except OSError as error:
        raise RepositoryError(f"cannot read {file}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise RepositoryError(f"{file}{line}: {error.problem}") from error
    except yaml.YAMLError as error:
        raise RepositoryError(f"{file} is not UTF-8 or UTF-16 text: save it as UTF-8") from error
