"""Importing the modules of a user's project for a filter, even those named like lmcore's `flows` and `tasks`.

Ours own those two names in `sys.modules`. So the user's are imported under a private parent package, and
the user's modules get an `__import__` that looks there.
"""

import builtins
import importlib
import sys
import types
from collections.abc import Collection
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

SHADOWED_PACKAGES = ("flows", "tasks")
PARENT = "lmcore_project"

_added_folders: list[str] = []  # the recipe's folder, if we put it on the import path
_redirected: set[str] = set()  # the top-level names of the modules that get our `__import__`


def is_shadowed(module: str) -> bool:
    return module.partition(".")[0] in SHADOWED_PACKAGES


def project_folders(recipe_folder: str) -> list[str]:
    """Return where a user's `flows` or `tasks` may be: beside the recipe, or on the path but not beside lmcore."""
    on_path = [folder for folder in sys.path if not Path(folder, "lmcore/__main__.py").exists()]
    return [recipe_folder, *(folder for folder in on_path if folder not in _added_folders)]


def prepare_imports(module: types.ModuleType, recipe_folder: str, helpers: Collection[str]) -> None:
    """Let a filter's `module`, which has not run yet, import `helpers` as they are on disk now."""
    packages = {name.partition(".")[0] for name in helpers}
    _forget_modules(packages, recipe_folder)
    sys.path[:] = [folder for folder in sys.path if folder not in _added_folders]
    _added_folders[:] = [] if recipe_folder in sys.path else [recipe_folder]
    sys.path += _added_folders  # last, so that nothing there hides an installed module
    importlib.invalidate_caches()
    if not any(map(is_shadowed, packages)):
        return
    sys.modules[PARENT] = types.ModuleType(PARENT)
    sys.modules[PARENT].__path__ = project_folders(recipe_folder)
    _redirected.update(packages.difference(SHADOWED_PACKAGES), [PARENT])
    if _RedirectingLoader not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _RedirectingLoader)
    _redirect_imports(module)
    if is_shadowed(module.__package__ or ""):
        module.__package__ = f"{PARENT}.{module.__package__}"


def _forget_modules(packages: set[str], recipe_folder: str) -> None:
    """Unload a project's modules. A cluster's worker outlives a run, and would keep old ones or another recipe's."""
    stale = {PARENT} if any(map(is_shadowed, packages)) else set()
    for name in packages.difference(SHADOWED_PACKAGES):
        module = sys.modules.get(name)
        location = next(iter(getattr(module, "__path__", [])), getattr(module, "__file__", None))
        if location and str(Path(location).parent) in [*_added_folders, recipe_folder]:
            stale.add(name)
    for name in list(sys.modules):
        if name.partition(".")[0] in stale:
            del sys.modules[name]


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    if level or not is_shadowed(name):
        return builtins.__import__(name, globals, locals, fromlist, level)
    module = builtins.__import__(f"{PARENT}.{name}", globals, locals, fromlist)
    return module if fromlist else getattr(module, name.partition(".")[0])  # `import a.b` binds a


def _redirect_imports(module: types.ModuleType) -> None:
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}


class _RedirectingLoader(SourceFileLoader):
    """Finds and loads the project's modules as Python would, but gives them our `__import__`."""

    @classmethod
    def find_spec(cls, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in _redirected:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = cls(name, spec.loader.path)
        return spec

    def exec_module(self, module: types.ModuleType) -> None:
        _redirect_imports(module)
        super().exec_module(module)
