"""Finding a Prefect server for a command, or starting one that ends with it. Does not import Prefect."""

import os
import select
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lmcore.base.errors import LmcoreError
from tasks.runtime import live
from tasks.runtime.home import LOOPBACK, NO_TELEMETRY, client_environment, home, server_environment

START_SECONDS = 300  # the first start sets up the database, and a machine may be busy
STOP_SECONDS = 3
SERVING = "serving.json"


def python_command(module: str, *arguments: str) -> list[str]:
    """Return the command that runs one of our modules, whatever `flows` the user's folder or PYTHONPATH has."""
    code = "import lmcore.__main__, runpy, sys; runpy.run_module(sys.argv.pop(1), run_name='__main__')"
    return [sys.executable, "-P", "-c", code, module, *arguments]


class Server:
    """A server process that stops when its standard input closes, and so also when we are killed."""

    def __init__(self, port: int = 0, with_dashboard: bool = False) -> None:
        self.log = home() / "server.log"
        role = "dashboard" if with_dashboard else "api"
        # Binding here settles the port at once, so the client can start up while the server does.
        with socket.create_server((LOOPBACK, port), backlog=512) as listener, self.log.open("ab") as log:
            self.port: int = listener.getsockname()[1]
            self._log_start = log.tell()
            self.process = subprocess.Popen(
                python_command("flows.serve.server_process", str(listener.fileno()), role),
                pass_fds=[listener.fileno()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=home(),
                env=os.environ | server_environment(self.port),
                start_new_session=True,  # Ctrl-C is for us; the server must outlive it to record the run's end
            )
        self.ready = False

    def wait_until_ready(self) -> None:
        assert self.process.stdout
        answered = self.ready or select.select([self.process.stdout], [], [], START_SECONDS)[0]
        if not self.ready and not (answered and self.process.stdout.readline()):
            said = self.log.read_bytes()[self._log_start :].decode(errors="replace").strip().splitlines()
            raise LmcoreError(
                f"The Prefect server did not start: {' '.join(said[-2:])[:400]} See {self.log}."
            )
        self.ready = True

    def stop(self) -> None:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.close()
        try:
            self.process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self.process.stdout.close()


@contextmanager
def prefect_api() -> Iterator[Callable[[], None]]:
    """Point this process at a server. Enter before importing Prefect, and call the result before using it."""
    if os.environ.get("PREFECT_API_URL"):
        os.environ.update(NO_TELEMETRY | os.environ)
        yield lambda: None
        return
    serving = live.read_held(home() / SERVING)
    server = None if serving and serving[1] else Server()
    port = server.port if server else serving[0]["port"]  # type: ignore[index]
    os.environ.update(client_environment(port) | {live.TRACKING: "1"})
    try:
        yield server.wait_until_ready if server else lambda: None
    finally:
        if server:
            server.stop()
        del os.environ["PREFECT_API_URL"]
