"""Finds the source files that some code imports: by reading it, or by seeing what it has loaded."""

import ast
import contextlib
import functools
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

PACKAGE_FOLDER = Path(__file__).resolve().parents[1]
"""Where enginegate's own source lies."""
_GENERATED = ("torch.", "triton.", "_remote_module_", "transformers_modules.")
"""Modules that libraries write as they run, from inputs that have fingerprints of their own."""


def reachable_source(modules: Iterable[str], libraries: Collection[str]) -> dict[str, Path | None]:
    """The files of some modules and of all that they import, also inside functions. Nothing is imported.

    The search stays out of the standard library, other installed packages, and the top-level modules in `libraries`.
    A module that was asked for and does not exist is listed with None.
    """
    waiting = list(modules)
    own = {"enginegate", *(_top_level(module) for module in waiting)}
    found: dict[str, Path | None] = dict.fromkeys(waiting)
    seen = set()
    while waiting:
        module = waiting.pop()
        if module in seen:
            continue
        seen.add(module)
        top = _top_level(module)
        if top not in own and (top in libraries or _is_library(top)):
            continue
        file = _file_of(module)
        if file is None:
            continue
        found[module] = file
        if file.suffix == ".py":
            package = module if file.name == "__init__.py" else module.rpartition(".")[0]
            waiting += _imports_in(file.read_bytes(), package)
        if "." in module:
            waiting.append(module.rpartition(".")[0])  # its package's __init__.py runs first
    return found


def loose_modules(loaded_before: Collection[str]) -> dict[str, Path]:
    """The modules loaded since, and their files, unless an installed package, PYTHONPATH or enginegate holds them."""
    found = {}
    known = _known_folders(os.environ.get("PYTHONPATH", ""))
    for name in sys.modules.keys() - loaded_before:
        # Asking a lazy module for an attribute would load it.
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if not isinstance(file, str) or name.startswith(_GENERATED):
            continue
        file = os.path.abspath(file)  # noqa: PTH100 - this takes out `..`, and unlike `resolve` it keeps links
        if not file.startswith(known) and Path(file).is_file():
            found[name] = Path(file)
    return found


@functools.cache
def _known_folders(python_path: str) -> tuple[str, ...]:
    names = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    names += [name for name in python_path.split(os.pathsep) if name]
    folders = [PACKAGE_FOLDER, *map(Path, names)]
    return tuple({f"{spelling}{os.sep}" for folder in folders for spelling in (folder, folder.resolve())})


def _top_level(module: str) -> str:
    return module.partition(".")[0]


def _is_library(top: str) -> bool:
    """Whether a top-level module belongs to Python or lies in a folder that packages were installed into."""
    if top in sys.stdlib_module_names:
        return True
    return any(_holds_packages(place.parent) for place in _places(top))


@functools.cache
def _holds_packages(folder: Path) -> bool:
    return any(folder.glob("*.dist-info"))


def _places(top: str) -> list[Path]:
    """The folders of a top-level package, or the file of a top-level module."""
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # a module made in memory
        return []
    if spec is None:
        return []
    if spec.submodule_search_locations:
        return [Path(folder) for folder in spec.submodule_search_locations]
    return [Path(spec.origin)] if spec.origin else []


def _file_of(module: str) -> Path | None:
    top, *inner = module.split(".")
    for place in _places(top):
        path = place.joinpath(*inner)
        compiled = [path.parent / f"{path.name}{suffix}" for suffix in EXTENSION_SUFFIXES]
        for candidate in (path / "__init__.py", path.with_suffix(".py"), *compiled, path):
            if candidate.is_file():
                return candidate
    return None


@functools.cache
def _imports_in(source: bytes, package: str) -> tuple[str, ...]:
    """Every name that might be a module. In `from a import b`, only the files can tell whether `b` is one."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # running it will report that
        return ()
    names = []
    for statement in _statements(tree):
        if isinstance(statement, ast.Import):
            names += [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            with contextlib.suppress(ImportError):  # a relative import from above the top can load nothing
                parent = importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)
                names += [parent, *(f"{parent}.{alias.name}" for alias in statement.names)]
    return tuple(names)


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but many times as fast, because it enters no expression."""
    for block in ("body", "orelse", "finalbody", "handlers", "cases"):
        for statement in getattr(node, block, ()):
            yield statement
            yield from _statements(statement)
