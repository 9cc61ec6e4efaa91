"""`lmcore serve`: the dashboard, and each recipe on its schedule."""

import os
import signal
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import filelock

from flows.serve.server import SERVING_FILE, Server, use_external_server
from lmcore.base.errors import InputError, LmcoreError
from lmcore.base.redaction import redact
from lmcore.base.terminal import printable
from lmcore.recipe import load_recipe, without_secrets
from tasks.runtime import live
from tasks.runtime.home import LOOPBACK, client_environment, home

POLL_SECONDS = 1


def serve(files: list[Path], profile: str | None, overrides: list[str], port: int) -> None:
    """Serve the recipes until Ctrl-C or SIGTERM."""
    recipes = [load_recipe(file, profile, overrides) for file in files]
    for recipe in recipes:
        recipe.check_prefect_can_name_it()
    files = list(dict.fromkeys(recipe.file for recipe in recipes))
    if files:
        overrides = without_secrets(files[0], profile, overrides)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Runs start in another folder, so the paths that they inherit must be absolute.
    os.environ.update({"LMCORE_HOME": str(home()), live.TRACKING_VARIABLE: "1"})
    if python_path := os.environ.get("PYTHONPATH"):
        os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, python_path.split(os.pathsep)))
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        try:
            stack.enter_context(filelock.FileLock(home() / "serve.lock", timeout=0))
        except filelock.Timeout:
            raise LmcoreError(
                f"`lmcore serve` is already running for {home()}. Give that one all the recipes."
            ) from None
        server = None if use_external_server() else _start_server(port, stack)
        _supervise(files, profile, overrides, server)


def _start_server(port: int, stack: ExitStack) -> Server:
    try:
        server = Server(port, with_dashboard=True)
    except OSError as error:
        raise InputError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Choose another with --port."
        ) from None
    stack.callback(server.stop)
    os.environ.update(client_environment(server.port))
    stack.callback(os.close, live.write_and_lock(home() / SERVING_FILE, {"port": server.port}))
    return server


def _supervise(files: list[Path], profile: str | None, overrides: list[str], server: Server | None) -> None:
    """Deploy the recipes, then poll for ever. `server` is None if the user has their own."""
    import httpx
    from prefect import get_client
    from prefect.exceptions import ObjectNotFound

    from flows.serve.deployments import name_recipes, pause_unserved
    from flows.serve.supervisor import Supervisor
    from tasks.runtime.progress import say

    if server:
        server.wait_until_ready()
        dashboard = f"http://{LOOPBACK}:{server.port}"
    else:
        dashboard = redact(os.environ["PREFECT_API_URL"].rstrip("/").removesuffix("/api"))
    recipes = name_recipes(files, profile, overrides)
    with get_client(sync_client=True) as client:
        if client.api_healthcheck():  # returns the error, if there is one
            raise LmcoreError(f"Cannot reach the Prefect server at {dashboard}.")
        for recipe in recipes:
            recipe.refresh(client)
        lines = [f"Dashboard: {dashboard}"]
        if server:
            pause_unserved(client, recipes)
            lines.append(f"Log in with the line in {home() / 'auth'}")
        lines += [recipe.describe() for recipe in recipes]
        print(printable("\n".join(lines)), flush=True)
        supervisor = Supervisor(client, recipes, dashboard)
        supervisor.check_notifiers()
        try:
            while not server or server.process.poll() is None:
                try:
                    supervisor.poll()
                except (httpx.HTTPError, ObjectNotFound) as error:
                    say(f"The server did not answer as expected ({type(error).__name__}); trying again.")
                time.sleep(POLL_SECONDS)
            raise LmcoreError(f"The Prefect server stopped. See {server.log}.")
        finally:
            with suppress(httpx.HTTPError):
                supervisor.stop_all()
