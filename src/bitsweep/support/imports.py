"""What a Python file imports and where that lies, found without running anything."""

import ast
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

_IMPORTING_CALLS = ("import_module", "__import__", "resolve_name")
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")


def imported_names(source: str | bytes) -> Iterator[str]:
    """Each module that the text imports, and each name that could be one.

    A relative name keeps its dots. Text that is no Python imports nothing: loading it will fail.
    """
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return
    text = source if isinstance(source, str) else source.decode("latin-1")
    has_calls = any(name in text for name in _IMPORTING_CALLS)
    for node in ast.walk(tree) if has_calls else _statements(tree):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                package = "." * level + (module or "")
                yield package
                prefix = f"{package}." if module else package
                yield from (prefix + alias.name for alias in names)
            case ast.Call(
                ast.Name(called) | ast.Attribute(attr=called), [ast.Constant(str(name)), *_]
            ) if called in _IMPORTING_CALLS:
                yield name.partition(":")[0]
            case ast.Constant(str(name)) if re.fullmatch(r"[\w.]+:\w+", name):
                # As `pkgutil.resolve_name` takes it from a table.
                yield name.partition(":")[0]


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """Several times as fast as visiting every expression too."""
    for block in _BLOCKS:
        for statement in getattr(node, block, ()):
            yield statement
            yield from _statements(statement)


def absolute_name(name: str, package: str) -> str:
    """Of an import in a module of that package."""
    level = len(name) - len(name.lstrip("."))
    if not level:
        return name
    parents = package.split(".")
    return ".".join(filter(None, [*parents[: len(parents) - level + 1], name[level:]]))


def modules_along(dotted: str, folder: str) -> Iterator[tuple[str, Path]]:
    """The name and file of each module that importing the name would run.

    One in the folder and an installed one of the same name both count.
    """
    first, *rest = dotted.split(".")
    if not first:
        return
    installed = (finder.find_spec(first, None) for finder in sys.meta_path)
    for spec in (PathFinder.find_spec(first, [folder]), next(filter(None, installed), None)):
        yield from _descend(first, spec, rest)


def _descend(name: str, spec: ModuleSpec | None, rest: Sequence[str]) -> Iterator[tuple[str, Path]]:
    if spec and spec.has_location and spec.origin:
        yield name, Path(spec.origin)
    if spec and rest and rest[0] and (folders := list(spec.submodule_search_locations or ())):
        yield from _descend(f"{name}.{rest[0]}", PathFinder.find_spec(rest[0], folders), rest[1:])
