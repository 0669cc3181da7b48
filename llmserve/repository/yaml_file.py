"""Reads a YAML file that a person has written, and reports a mistake with its line."""

import re
from pathlib import Path
from typing import Any

import yaml

from llmserve.errors import RepositoryError

_MERGE_TAG = "tag:yaml.org,2002:merge"
# PyYAML quotes the word after `*`, `&` or `!`, which may be a secret that lacks its quotes.
_QUOTED_WORD = re.compile(r"\b(alias|anchor|tag|handle) ['\"].*")


class _StrictLoader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Keeps keys as text, and refuses a repeated one, of which PyYAML would keep the last."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _mistake(key, "expected a name: YAML does not fill in {{ placeholders }}")
            if key.value in seen:
                raise _mistake(key, f"'{key.value}' is set twice")
            seen.add(key.value)
            if key.tag != _MERGE_TAG:
                key.tag = self.DEFAULT_SCALAR_TAG
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """Gives a line to the errors that PyYAML lets through, such as for a thirteenth month."""
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError) as error:
            kind = node.tag.rpartition(":")[2].replace("timestamp", "date")
            problem = f"YAML reads this value as an invalid {kind}: put it in quotes if it is text"
            raise _mistake(node, problem) from error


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
        problem = ", ".join(filter(None, (error.context, error.problem)))
        problem = _QUOTED_WORD.sub(r"\1: put text that starts with *, & or ! in quotes", problem)
        raise RepositoryError(f"{file}{line}: {problem}") from None
    except RecursionError as error:
        raise RepositoryError(f"{file} is nested too deeply") from error
    except yaml.YAMLError as error:
        raise RepositoryError(f"{file} is not UTF-8 or UTF-16 text: save it as UTF-8") from error


def _mistake(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
