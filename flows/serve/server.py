"""Finding a Prefect server for a command, or starting one that ends with it. Does not import Prefect."""

import os
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from lmcore.base.errors import LmcoreError
from lmcore.base.redaction import without_user
from tasks.runtime import live
from tasks.runtime.home import LOOPBACK, NO_TELEMETRY, client_environment, home, server_environment

START_TIMEOUT_SECONDS = 300  # the first start sets up the database, and a machine may be busy
STOP_TIMEOUT_SECONDS = 3
SERVING_FILE = "serving.json"  # holds the port of `lmcore serve`, and is locked while that runs
# Prefect's API alone; that with its pages and the monitor; or the monitor alone, beside the user's own Prefect.
Role = Literal["api", "dashboard", "monitor"]


def python_command(module: str, *arguments: str) -> list[str]:
    """Return the command that runs one of our modules, whatever `flows` the user's folder or PYTHONPATH has."""
    code = "import lmcore.__main__, runpy, sys; runpy.run_module(sys.argv.pop(1), run_name='__main__')"
    return [sys.executable, "-P", "-c", code, module, *arguments]


def on_parent_exit(callback: Callable[[], None]) -> None:
    """Call `callback` from a thread when standard input closes, as it does even if the parent is killed."""

    def watch() -> None:
        while os.read(0, 1):
            pass
        callback()

    threading.Thread(target=watch, daemon=True).start()


class Server:
    """A server process that stops when its standard input closes, and so also when we are killed."""

    def __init__(self, port: int = 0, role: Role = "api") -> None:
        self.log = home() / "server.log"
        # Binding here settles the port at once, so the client can start up while the server does.
        with socket.create_server((LOOPBACK, port), backlog=512) as listener, self.log.open("ab") as log:
            self.port: int = listener.getsockname()[1]
            self._log_start = log.tell()
            self.process = subprocess.Popen(
                python_command("flows.serve.server_process", str(listener.fileno()), role),
                pass_fds=[listener.fileno()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                stderr=log,
                cwd=home(),
                env=os.environ if role == "monitor" else os.environ | server_environment(self.port),
                start_new_session=True,  # Ctrl-C is for us; the server must outlive it to record the run's end
            )
        self.ready = False

    def wait_until_ready(self) -> None:
        assert self.process.stdout
        if self.ready:
            return
        readable, _, _ = select.select([self.process.stdout], [], [], START_TIMEOUT_SECONDS)
        if not (readable and self.process.stdout.readline()):
            log = self.log.read_bytes()[self._log_start :].decode(errors="replace").strip().splitlines()
            raise LmcoreError(f"The server did not start: {' '.join(log[-2:])[:400]} See {self.log}.")
        self.ready = True

    def has_news(self) -> bool:
        """Return whether a request has changed a run or a deployment since the last call."""
        assert self.process.stdout
        readable, _, _ = select.select([self.process.stdout], [], [], 0)
        return bool(readable and self.process.stdout.read(1 << 16))

    def stop(self) -> None:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.close()
        try:
            self.process.wait(STOP_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self.process.stdout.close()


def use_external_server() -> bool:
    """Return whether the user has named a server of their own. Telemetry is then off unless they set it."""
    if not os.environ.get("PREFECT_API_URL"):
        return False
    os.environ.update(NO_TELEMETRY | os.environ)
    return True


def external_dashboard() -> str:
    """Return the address of the pages of the user's own server."""
    return without_user(
        os.environ.get("PREFECT_UI_URL") or os.environ["PREFECT_API_URL"].rstrip("/").removesuffix("/api")
    )


@contextmanager
def prefect_api() -> Iterator[Callable[[], None]]:
    """Point this process at a server, and yield a function that waits for it. Enter before importing Prefect."""
    if use_external_server():
        yield lambda: None
        return
    serving, is_running = live.read_lock_file(home() / SERVING_FILE)
    server = None if is_running else Server()
    port = server.port if server else serving["port"]
    os.environ.update(client_environment(port) | {live.TRACKING_VARIABLE: "1"})
    try:
        yield server.wait_until_ready if server else lambda: None
    finally:
        if server:
            server.stop()
        del os.environ["PREFECT_API_URL"]
