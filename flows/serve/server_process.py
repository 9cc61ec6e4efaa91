"""The Prefect server's own process. It prints a line when it is ready, and stops when its input closes."""

import asyncio
import gc
import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

import filelock

from tasks.runtime.home import home


@contextmanager
def setting_up_database() -> Iterator[None]:
    """Migrate only when Prefect has changed, one process at a time."""
    database, migrated, creating = (home() / name for name in ("prefect.db", "migrated", "creating"))
    own_database = not any(name.startswith("PREFECT") and "DATABASE" in name for name in os.environ)
    with filelock.FileLock(home() / "database.lock") as lock:
        if creating.exists():  # a first start was killed, and SQLite migrations are not atomic
            for path in [*home().glob("prefect.db*"), home() / "memo_store.toml", migrated]:
                path.unlink(missing_ok=True)
        if not database.exists():
            (home() / "memo_store.toml").unlink(missing_ok=True)
            if own_database:
                creating.touch()
        elif own_database and migrated.exists() and migrated.read_text() == version("prefect"):
            os.environ["PREFECT_SERVER_DATABASE_MIGRATE_ON_START"] = "false"
            os.environ["PREFECT_SERVER_REGISTER_BLOCKS_ON_START"] = "false"
            lock.release()
            yield
            return
        yield
        if own_database:
            migrated.write_text(version("prefect"))
        creating.unlink(missing_ok=True)


async def serve(listener: socket.socket, with_dashboard: bool) -> None:
    ready = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    server: Any = None

    def stop_with_parent() -> None:
        while os.read(0, 1):
            pass
        if server is None:
            os._exit(0)
        server.should_exit = True

    threading.Thread(target=stop_with_parent, daemon=True).start()
    gc.disable()  # importing makes many objects and no garbage
    with setting_up_database():
        import uvicorn
        from prefect.server.api.server import create_app

        app = create_app(ephemeral=not with_dashboard)
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2))
        serving = asyncio.create_task(server.serve([listener]))
        while not server.started:
            if serving.done():
                raise SystemExit(serving.exception() or 1)
            await asyncio.sleep(0.01)
    gc.freeze()
    gc.enable()
    print("ready", file=ready, flush=True)
    await serving
    sys.stderr.flush()
    os._exit(0)  # all is saved, and taking the interpreter down tidily takes a second


if __name__ == "__main__":
    asyncio.run(serve(socket.socket(fileno=int(sys.argv[1])), "dashboard" in sys.argv))
