"""`lmcore serve`: the monitor, Prefect's pages, and each recipe on its schedule."""

import os
import signal
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import filelock

from flows.serve.server import SERVING_FILE, Server, external_dashboard, use_external_server
from lmcore.base.errors import InputError, LmcoreError
from lmcore.base.terminal import printable
from lmcore.recipe import Recipe, load_recipe, without_secrets
from tasks.runtime import live
from tasks.runtime.home import LOOPBACK, client_environment, home

POLL_SECONDS = 1


def serve(files: list[Path], profile: str | None, overrides: list[str], port: int) -> None:
    """Serve the recipes until Ctrl-C or SIGTERM."""
    recipes = [load_recipe(file, profile, overrides) for file in files]
    for recipe in recipes:
        recipe.check_prefect_can_name_it()
    recipes = list({recipe.file: recipe for recipe in recipes}.values())
    if recipes:
        overrides = without_secrets(recipes[0].file, profile, overrides)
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
        is_external = use_external_server()
        server = _start_server(port, is_external, stack)
        _supervise(recipes, profile, overrides, server, is_external)


def _start_server(port: int, is_external: bool, stack: ExitStack) -> Server:
    try:
        server = Server(port, "monitor" if is_external else "dashboard")
    except OSError as error:
        raise InputError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Choose another with --port."
        ) from None
    stack.callback(server.stop)
    if not is_external:
        os.environ.update(client_environment(server.port))
        stack.callback(os.close, live.write_and_lock(home() / SERVING_FILE, {"port": server.port}))
    return server


def _supervise(
    settings: list[Recipe], profile: str | None, overrides: list[str], server: Server, is_external: bool
) -> None:
    """Deploy the recipes, then poll for ever."""
    import httpx
    from prefect import get_client
    from prefect.exceptions import ObjectNotFound

    from flows.monitor import places
    from flows.monitor.served import read_served
    from flows.serve.deployments import name_recipes, pause_unserved
    from flows.serve.housekeeping import forget_samples
    from flows.serve.notifying import check_notifier
    from flows.serve.supervisor import Supervisor
    from tasks.runtime.progress import say

    server.wait_until_ready()
    address = f"http://{LOOPBACK}:{server.port}"
    monitor, dashboard = f"{address}{places.PREFIX}", external_dashboard() if is_external else address
    if is_external:
        os.environ[places.URL_VARIABLE] = monitor
    recipes = name_recipes(settings, profile, overrides)
    with get_client(sync_client=True) as client:
        if client.api_healthcheck():  # returns the error, if there is one
            raise LmcoreError(f"Cannot reach the Prefect server at {dashboard}.")
        failures = {(earlier.file, earlier.output): earlier.failure for earlier in read_served()}
        for recipe in recipes:
            recipe.failure = failures.get((str(recipe.file), recipe.settings.output))
            recipe.refresh(client)
        if not is_external:
            pause_unserved(client, recipes)
            forget_samples(client)
        supervisor = Supervisor(client, recipes, monitor)
        supervisor.publish()
        lines = [
            f"Monitor: {monitor}",
            f"Sign in with the line in {home() / 'auth'}",
            f"Prefect: {dashboard}",
        ]
        lines += [f"{recipe.name}: {recipe.describe()}" for recipe in recipes]
        print(printable("\n".join(lines)), flush=True)
        for recipe in recipes:
            check_notifier(recipe, dashboard)
        try:
            while server.process.poll() is None:
                try:
                    # The user's own server tells us nothing, so it has to be asked.
                    if is_external or supervisor.has_work(server.has_news()):
                        supervisor.poll()
                except (httpx.HTTPError, ObjectNotFound) as error:
                    say(f"The server did not answer as expected ({type(error).__name__}); trying again.")
                time.sleep(POLL_SECONDS)
            raise LmcoreError(f"The server stopped. See {server.log}.")
        finally:
            with suppress(httpx.HTTPError):
                supervisor.stop_all()
