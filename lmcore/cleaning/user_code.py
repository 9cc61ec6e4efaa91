"""Finding and loading a filter's function, with the modules beside the recipe that it imports."""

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
from lmcore.cleaning.settings import FUNCTION, Filter
from lmcore.storage.store import stamp_of

OWN_PACKAGES = ("lmcore", "flows", "tasks")
_loading = threading.Lock()
_recipe_folders: list[str] = []  # that this process has put on the import path


class Code(NamedTuple):
    path: str
    source: str
    helpers: tuple[tuple[str, str], ...]  # name, source
    libraries: tuple[tuple[str, str], ...]  # name, and a stamp that installing it again changes


_loaded: dict[Filter, tuple[Code, Callable[..., Any]]] = {}


def find_code(given: Filter) -> Code:
    module = _parts(given)["module"]
    beside = Path(given.folder, module if module.endswith(".py") else module.replace(".", "/") + ".py")
    try:
        spec = None if beside.exists() else importlib.util.find_spec(module)
        path = Path(spec.origin) if spec and spec.origin else beside
        source = importlib.util.decode_source(path.read_bytes())
    except (ImportError, OSError, ValueError, SyntaxError):
        raise InputError(
            f"clean.filters: there is no module {module} at {beside} or among the installed ones."
        ) from None
    helpers: dict[str, str] = {}
    _add_helpers(helpers, given.folder, source, _package(given))
    imported = {
        name.partition(".")[0]
        for text in (source, *helpers.values())
        for name in _imported(text, _package(given))
    }
    libraries = sorted(imported.difference(helpers, sys.stdlib_module_names, OWN_PACKAGES))
    return Code(
        str(path), source, tuple(sorted(helpers.items())), tuple((name, _stamp(name)) for name in libraries)
    )


def _stamp(library: str) -> str:
    try:
        spec = importlib.util.find_spec(library)
    except (ImportError, ValueError):  # which loading the filter reports
        return ""
    return stamp_of(os.stat(spec.origin)) if spec and spec.has_location and spec.origin else ""


def load_function(given: Filter, code: Code) -> Callable[..., Any]:
    with _loading:
        # Only the latest is kept, since a function's later imports find the latest helpers.
        if any(
            one.folder != given.folder or (one == given and old != code) for one, (old, _) in _loaded.items()
        ):
            _loaded.clear()
        if given not in _loaded:
            _loaded[given] = code, _load(given, code)
        return _loaded[given][1]


def _parts(given: Filter) -> re.Match[str]:
    match = FUNCTION.fullmatch(given.function or "")
    assert match
    return match


def _package(given: Filter) -> str:
    return _parts(given)["module"].removesuffix(".py").rpartition(".")[0]


def _add_helpers(helpers: dict[str, str], folder: str, source: str, package: str) -> None:
    for name in _imported(source, package):
        stem = Path(folder, *name.split("."))
        for path, within in ((stem / "__init__.py", name), (Path(f"{stem}.py"), name.rpartition(".")[0])):
            if name not in helpers and name.partition(".")[0] not in OWN_PACKAGES and path.is_file():
                helpers[name] = path.read_bytes().decode(errors="replace")
                _add_helpers(helpers, folder, helpers[name], within)


def _imported(source: str, package: str) -> Iterator[str]:
    """Every name that may be a module, with its parents. What does not parse is reported when it is loaded."""
    with suppress(SyntaxError, ValueError, ImportError):
        for node in ast.walk(ast.parse(source.removeprefix("\ufeff"))):
            names = (
                [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
            )
            if isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names = [f"{base}.{name}" for name in names]
            for parts in (name.split(".") for name in names):
                yield from (".".join(parts[:end]) for end in range(1, len(parts) + 1))


def _load(given: Filter, code: Code) -> Callable[..., Any]:
    """Run from the very source that the cache key covers, which an import or its .pyc need not be."""
    module = types.ModuleType(f"lmcore_filter_{abs(hash(code))}")
    module.__file__, module.__package__ = code.path, _package(given)
    sys.modules[module.__name__] = module
    _import_afresh_from(given.folder, {name.partition(".")[0] for name, _ in code.helpers})
    try:
        exec(compile(code.source, code.path, "exec"), module.__dict__)
        return getattr(module, _parts(given)["name"])
    except (Exception, SystemExit) as error:
        raise InputError(
            f"clean.filters: cannot load {given.function}: {type(error).__name__}: "
            + str(error).replace(module.__name__, _parts(given)["module"])
        ) from None


def _import_afresh_from(folder: str, names: set[str]) -> None:
    """A cluster's worker outlives a run, and would keep an older helper, or another recipe's of the same name."""

    def came_from_a_recipe(module: Any) -> bool:
        place = next(iter(getattr(module, "__path__", [])), getattr(module, "__file__", None))
        return bool(place) and str(Path(place or "").parent) in [*_recipe_folders, folder]

    stale = {name for name in names if came_from_a_recipe(sys.modules.get(name))}
    for name in [name for name in sys.modules if name.partition(".")[0] in stale]:
        del sys.modules[name]
    sys.path[:] = [place for place in sys.path if place not in _recipe_folders]
    _recipe_folders[:] = [] if folder in sys.path else [folder]
    sys.path += _recipe_folders  # last, so that a tasks.py there hides nothing
    importlib.invalidate_caches()
