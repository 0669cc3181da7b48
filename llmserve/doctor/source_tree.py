"""Reads what a package defines without importing it, which for vLLM needs a GPU and a minute."""

import ast
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path


class SourceTree:
    """Looks up names in the packages that the folder `root` holds."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._names = functools.cache(self._read_names)

    def missing(self, module: str, name: str | None) -> str | None:
        """Returns what `from module import name` would fail to find, if anything."""
        if (names := self._names(module)) is None:
            return None if self._is_opaque(module) else module
        if name is None or name in names or self._names(f"{module}.{name}") is not None:
            return None
        # The module may make names on demand, or take them from a star import.
        return None if names.keys() & {"__getattr__", "*"} else f"{module}.{name}"

    def fields(self, module: str, name: str) -> set[str]:
        """Returns the annotated attributes of a class, and of its bases in this tree."""
        match (self._names(module) or {}).get(name):
            case ast.ClassDef(bases=bases, body=body):
                own = (node.target for node in body if isinstance(node, ast.AnnAssign))
                inherited = (self.fields(module, ast.unparse(base)) for base in bases)
                return set(map(ast.unparse, own)).union(*inherited)
            case ast.ImportFrom(module=str(origin), level=0):
                return self.fields(origin, name)
        return set()

    def _read_names(self, module: str) -> dict[str, ast.stmt] | None:
        stem = self._root.joinpath(*module.split("."))
        for path in (stem / "__init__.py", stem.with_suffix(".py")):
            if path.exists():
                return dict(_bindings(ast.parse(path.read_bytes()).body))
        return None

    def _is_opaque(self, module: str) -> bool:
        """Tells whether a module exists without source: it is compiled, or a namespace package."""
        stem = self._root.joinpath(*module.split("."))
        return stem.is_dir() or any(stem.parent.glob(f"{stem.name}.*so"))


def imports_from(package: str, source: bytes) -> Iterator[tuple[str, str | None]]:
    """Yields each module and name that `source` imports from `package` with no fallback."""
    pending: list[ast.AST] = [ast.parse(source)]
    while pending:
        match pending.pop():
            case ast.Try(handlers=handlers) if any(map(_catches_import_errors, handlers)):
                pass
            case ast.If(test=ast.Name(id="TYPE_CHECKING")):
                pass
            case ast.ImportFrom(module=str(module), level=0) as node if _is_in(package, module):
                yield from ((module, alias.name) for alias in node.names if alias.name != "*")
            case ast.Import(names=names):
                yield from ((alias.name, None) for alias in names if _is_in(package, alias.name))
            case node:
                pending += reversed(list(ast.iter_child_nodes(node)))


def _is_in(package: str, module: str) -> bool:
    return module.partition(".")[0] == package


def _catches_import_errors(handler: ast.ExceptHandler) -> bool:
    caught = ast.unparse(handler.type) if handler.type else ""
    return "ImportError" in caught or "ModuleNotFoundError" in caught


def _bindings(body: Iterable[ast.AST]) -> Iterator[tuple[str, ast.stmt]]:
    for node in body:
        match node:
            case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
                yield node.name, node
            case ast.Import() | ast.ImportFrom():
                yield from (((a.asname or a.name).partition(".")[0], node) for a in node.names)
            case ast.Assign() | ast.AnnAssign():
                names = (child for child in ast.walk(node) if isinstance(child, ast.Name))
                yield from ((n.id, node) for n in names if isinstance(n.ctx, ast.Store))
            case ast.If() | ast.Try() | ast.With() | ast.ExceptHandler():
                yield from _bindings(ast.iter_child_nodes(node))
