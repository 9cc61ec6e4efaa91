"""The process of Prefect's server and the monitor. It stops when its input closes.

It prints a line when it is ready, and then a dot for each request that may have changed a run or a deployment.
"""

import asyncio
import gc
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib.metadata import version
from typing import Any

import filelock

from flows.serve.server import external_dashboard, on_parent_exit
from tasks.runtime.home import credentials, home
from tasks.runtime.prefect_internals import UI_PREFIX, create_server_app, may_change_a_run


@contextmanager
def setting_up_database() -> Iterator[None]:
    """Let one process at a time create or migrate the database, and only when Prefect has changed."""
    database, migrated, creating = (home() / name for name in ("prefect.db", "migrated", "creating"))
    uses_sqlite_file = not any(name.startswith("PREFECT") and "DATABASE" in name for name in os.environ)
    with filelock.FileLock(home() / "database.lock") as lock:
        if creating.exists():  # a first start was killed, and SQLite migrations are not atomic
            for path in [*home().glob("prefect.db*"), home() / "memo_store.toml", migrated]:
                path.unlink(missing_ok=True)
        if not database.exists():
            (home() / "memo_store.toml").unlink(missing_ok=True)
            if uses_sqlite_file:
                creating.touch()
        elif uses_sqlite_file and migrated.exists() and migrated.read_text() == version("prefect"):
            os.environ["PREFECT_SERVER_DATABASE_MIGRATE_ON_START"] = "false"
            os.environ["PREFECT_SERVER_REGISTER_BLOCKS_ON_START"] = "false"
            lock.release()
            yield
            return
        yield
        if uses_sqlite_file:
            migrated.write_text(version("prefect"))
        creating.unlink(missing_ok=True)


def create_app(role: str, to_parent: int) -> Any:
    if role == "api":
        return create_server_app(with_dashboard=False)
    from flows.monitor.app import beside, create_monitor

    if role == "monitor":
        return create_monitor(credentials(), external_dashboard())
    prefect = announcing_changes(create_server_app(with_dashboard=True), to_parent)
    return beside(prefect, create_monitor(credentials(), UI_PREFIX))


def announcing_changes(app: Any, to_parent: int) -> Any:
    """Wrap Prefect's app so that it tells the supervisor of changes, which spares that asking every second."""

    async def announce(scope: Any, receive: Any, send: Any) -> None:
        try:
            await app(scope, receive, send)
        finally:
            if scope["type"] == "http" and may_change_a_run(scope["method"], scope["path"]):
                with suppress(OSError):  # a full pipe has told it already
                    os.write(to_parent, b".")

    return announce


async def serve(listener: socket.socket, role: str) -> None:
    to_parent = os.dup(1)
    os.set_blocking(to_parent, False)
    os.dup2(2, 1)  # whatever else is printed goes to the log
    server: Any = None

    def stop() -> None:
        if server is None:
            os._exit(0)
        server.should_exit = True

    on_parent_exit(stop)
    gc.disable()  # importing makes many objects and no garbage
    with nullcontext() if role == "monitor" else setting_up_database():
        import uvicorn

        app = create_app(role, to_parent)
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2))
        serving = asyncio.create_task(server.serve([listener]))
        while not server.started:
            if serving.done():
                raise SystemExit(serving.exception() or 1)
            await asyncio.sleep(0.01)
    gc.freeze()
    gc.enable()
    os.write(to_parent, b"ready\n")
    await serving
    sys.stderr.flush()
    os._exit(0)  # all is saved, and taking the interpreter down tidily takes a second


if __name__ == "__main__":
    asyncio.run(serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2]))
