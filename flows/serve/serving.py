"""`lmcore serve`: the dashboard, and each recipe on its schedule."""

import os
import signal
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import filelock

from flows.serve.server import SERVING, Server
from lmcore.base.errors import InputError, LmcoreError
from lmcore.base.redaction import redact
from lmcore.base.terminal import printable
from lmcore.recipe import load_recipe, without_secrets
from tasks.runtime import live
from tasks.runtime.home import LOOPBACK, NO_TELEMETRY, client_environment, home

LOOK_EVERY_SECONDS = 1


def serve(files: list[Path], profile: str | None, overrides: list[str], port: int) -> None:
    files = list(dict.fromkeys(load_recipe(file, profile, overrides).file for file in files))
    if files:
        overrides = without_secrets(files[0], profile, overrides)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.update({"LMCORE_HOME": str(home()), live.TRACKING: "1"})
    with ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(home() / "serve.lock", timeout=0))
        except filelock.Timeout:
            raise LmcoreError(
                f"`lmcore serve` is already running for {home()}. Give that one all the recipes."
            ) from None
        server = None
        try:
            if url := os.environ.get("PREFECT_API_URL"):
                os.environ.update(NO_TELEMETRY | dict(os.environ))
                dashboard, lines = redact(url.rstrip("/").removesuffix("/api")), []
            else:
                server = _start_server(port, stack)
                dashboard, lines = (
                    f"http://{LOOPBACK}:{server.port}",
                    [f"Log in with the line in {home() / 'auth'}"],
                )
            _supervise(files, profile, overrides, dashboard, lines, server)
        except KeyboardInterrupt:
            pass


def _start_server(port: int, stack: ExitStack) -> Server:
    try:
        server = Server(port, with_dashboard=True)
    except OSError as error:
        raise InputError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Choose another with --port."
        ) from None
    stack.callback(server.stop)
    os.environ.update(client_environment(server.port))
    stack.callback(os.close, live.hold_for_life(home() / SERVING, {"port": server.port}))
    return server


def _supervise(
    files: list[Path],
    profile: str | None,
    overrides: list[str],
    dashboard: str,
    lines: list[str],
    server: Server | None,
) -> None:
    import httpx
    from prefect import get_client
    from prefect.exceptions import ObjectNotFound

    from flows.serve.deployments import name_recipes, pause_others
    from flows.serve.supervisor import Supervisor
    from tasks.runtime.progress import say

    if server:
        server.wait_until_ready()
    served = name_recipes(files, profile, overrides)
    with get_client(sync_client=True) as client:
        if client.api_healthcheck():
            raise LmcoreError(f"Cannot reach the Prefect server at {dashboard}.")
        for recipe in served:
            recipe.refresh(client)
        if server:
            pause_others(client, served)
        print(
            printable("\n".join([f"Dashboard: {dashboard}", *lines, *(one.describe() for one in served)])),
            flush=True,
        )
        supervisor = Supervisor(client, served, dashboard)
        supervisor.check_notifiers()
        try:
            while not server or server.process.poll() is None:
                try:
                    supervisor.look_around()
                except (httpx.HTTPError, ObjectNotFound) as error:
                    say(f"The server did not answer as expected ({type(error).__name__}); trying again.")
                time.sleep(LOOK_EVERY_SECONDS)
            raise LmcoreError(f"The Prefect server stopped. See {server.log}.")
        finally:
            with suppress(httpx.HTTPError):
                supervisor.stop_all()
