"""Finding and loading a filter's function, with the modules of the user's project that it imports."""

import ast
import importlib.util
import os
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from lmcore.base.errors import InputError
from lmcore.cleaning.project_imports import (
    PARENT,
    SHADOWED_PACKAGES,
    is_shadowed,
    prepare_imports,
    project_folders,
)
from lmcore.cleaning.settings import FUNCTION, Filter
from lmcore.storage.store import stamp_of


class Code(NamedTuple):
    """A filter's module and all that it imports. A change to any of it filters the documents again."""

    path: str
    source: str
    helpers: tuple[tuple[str, str], ...]  # name and source of each module from the user's project
    libraries: tuple[tuple[str, str], ...]  # name, and a stamp that installing it again changes


_lock = threading.Lock()
_loaded: dict[Filter, tuple[Code, Callable[..., Any]]] = {}


def find_code(filter: Filter) -> Code:
    """Read a filter's module and what it imports, without running them."""
    module, package = _parse(filter)["module"], _package(filter)
    beside = Path(filter.folder, module if module.endswith(".py") else module.replace(".", "/") + ".py")
    try:
        path = beside if beside.exists() else _find_elsewhere(module, filter.folder) or beside
        source = importlib.util.decode_source(path.read_bytes())
    except (ImportError, OSError, ValueError, SyntaxError):
        raise InputError(
            f"clean.filters: there is no module {module} at {beside} or among the installed ones."
        ) from None
    helpers: dict[str, str] = {}
    _add_helpers(helpers, filter.folder, source, package)
    imported = {
        name.partition(".")[0] for text in (source, *helpers.values()) for name in _imports(text, package)
    }
    libraries = sorted(imported.difference(helpers, sys.stdlib_module_names, ["lmcore"], SHADOWED_PACKAGES))
    stamps = tuple((name, _library_stamp(name)) for name in libraries)
    return Code(str(path), source, tuple(sorted(helpers.items())), stamps)


def load_function(filter: Filter, code: Code) -> Callable[..., Any]:
    """Return the filter's function, running its module once for each version of `code`."""
    with _lock:
        # Only the latest version is kept, since a function's later imports find the latest helpers.
        edited = filter in _loaded and _loaded[filter][0] != code
        if edited or any(other.folder != filter.folder for other in _loaded):
            _loaded.clear()
        if filter not in _loaded:
            _loaded[filter] = code, _execute(filter, code)
        return _loaded[filter][1]


def _parse(filter: Filter) -> re.Match[str]:
    match = FUNCTION.fullmatch(filter.function or "")
    assert match
    return match


def _package(filter: Filter) -> str:
    return _parse(filter)["module"].removesuffix(".py").rpartition(".")[0]


def _find_elsewhere(module: str, recipe_folder: str) -> Path | None:
    if is_shadowed(module):
        return _find_in_project(module, recipe_folder)
    spec = importlib.util.find_spec(module)
    return Path(spec.origin) if spec and spec.origin else None


def _find_in_project(module: str, recipe_folder: str) -> Path | None:
    for folder in project_folders(recipe_folder) if is_shadowed(module) else [recipe_folder]:
        stem = Path(folder, *module.split("."))
        for path in (stem / "__init__.py", Path(f"{stem}.py")):
            if path.is_file():
                return path
    return None


def _library_stamp(library: str) -> str:
    try:
        spec = importlib.util.find_spec(library)
    except (ImportError, ValueError):  # which loading the filter reports
        return ""
    return stamp_of(os.stat(spec.origin)) if spec and spec.has_location and spec.origin else ""


def _add_helpers(helpers: dict[str, str], recipe_folder: str, source: str, package: str) -> None:
    """Add the project's modules that `source` imports, directly or through one another."""
    for name in _imports(source, package):
        if name in helpers or name.partition(".")[0] == "lmcore":
            continue
        if path := _find_in_project(name, recipe_folder):
            helpers[name] = path.read_bytes().decode(errors="replace")
            its_package = name if path.name == "__init__.py" else name.rpartition(".")[0]
            _add_helpers(helpers, recipe_folder, helpers[name], its_package)


def _imports(source: str, package: str) -> Iterator[str]:
    """Yield every imported name that may be a module, with its parents. Loading reports what does not parse."""
    with suppress(SyntaxError, ValueError, ImportError):
        for node in ast.walk(ast.parse(source.removeprefix("\ufeff"))):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            prefix = ""
            if isinstance(node, ast.ImportFrom):
                prefix = importlib.util.resolve_name("." * node.level + (node.module or ""), package) + "."
            for alias in node.names:
                parts = (prefix + alias.name).split(".")
                yield from (".".join(parts[:end]) for end in range(1, len(parts) + 1))


def _execute(filter: Filter, code: Code) -> Callable[..., Any]:
    """Run the very source that the cache key covers. An import, or its .pyc, might find another."""
    module = types.ModuleType(f"lmcore_filter_{abs(hash(code))}")
    module.__file__ = code.path
    module.__package__ = _package(filter)
    sys.modules[module.__name__] = module
    prepare_imports(module, filter.folder, [name for name, _ in code.helpers])
    try:
        exec(compile(code.source, code.path, "exec"), module.__dict__)
        return getattr(module, _parse(filter)["name"])
    except (Exception, SystemExit) as error:
        cause = str(error).replace(module.__name__, _parse(filter)["module"]).replace(f"{PARENT}.", "")
        raise InputError(
            f"clean.filters: cannot load {filter.function}: {type(error).__name__}: {cause}"
        ) from None
