"""The entry point of the `lmcore` command, and the only module of lmcore that imports `flows`."""

import importlib.util
import sys
from importlib.machinery import PathFinder
from pathlib import Path


def _import_own_package(name: str) -> None:
    """Import the package that was installed beside lmcore. A user's project may have one of the same name."""
    spec = PathFinder.find_spec(name, [str(Path(__file__).parents[1])])
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


# On import, so that it also happens in the processes that the command starts.
_import_own_package("flows")
_import_own_package("tasks")


def main() -> None:
    from flows.cli import app

    app.main()


if __name__ == "__main__":
    main()
