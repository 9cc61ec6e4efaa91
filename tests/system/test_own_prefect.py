"""prefect.yaml as docs/schedules.md has it: Prefect's own server on PostgreSQL, and a real worker."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest

from tasks.runtime.home import NO_TELEMETRY

from support import LMCORE, api, sentences, wait_for, words_of, write_jsonl, write_recipe

PREFECT = str(Path(sys.executable).with_name("prefect"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def postgres():
    """The URL of a new database."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not initdb and not os.environ.get("CI"):
        pytest.skip("PostgreSQL is not installed")
    programs, port = Path(initdb).resolve().parent, free_port()
    user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            subprocess.run([programs / program, "-D", folder, *arguments], user=user, cwd=folder, check=True)

        run("initdb", "--username=prefect", "--auth=trust", "--no-sync", "--encoding=UTF8", "--no-locale")
        run("pg_ctl", "-l", f"{folder}/log", "-o", f"-F -h 127.0.0.1 -p {port} -k {folder}", "start")
        yield f"postgresql+asyncpg://prefect@127.0.0.1:{port}/postgres"
        run("pg_ctl", "-m", "immediate", "stop")


def test_a_worker_runs_the_deployments_and_the_monitor_shows_them(postgres, tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(80))
    gone = write_jsonl(tmp_path / "data/b.jsonl", sentences(20, 80))
    recipe, port = write_recipe(tmp_path, "corpus"), free_port()
    shutil.copy(Path(__file__).parents[2] / "prefect.yaml", tmp_path)
    env = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT")} | NO_TELEMETRY
    env |= {
        "PREFECT_HOME": str(tmp_path / "prefect"),
        "PREFECT_API_URL": f"http://127.0.0.1:{port}/api",
        "PREFECT_API_AUTH_STRING": "user:a-password",
        "PREFECT_WORKER_QUERY_SECONDS": "1",
        "LMCORE_HOME": str(tmp_path / "home"),
        "LMCORE_RECIPE": str(recipe),
        "no_proxy": "127.0.0.1",
    }
    of_server = {
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": postgres,
        "PREFECT_SERVER_API_AUTH_STRING": "user:a-password",
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
        "PREFECT_SERVER_UI_ENABLED": "false",
    }

    def ask(route, body=None):
        with suppress(OSError):  # while it starts
            return api(env, route, body)

    def run_prepare():
        deployment = ask("deployments/name/prepare/prepare")["id"]
        id = ask(f"deployments/{deployment}/create_flow_run", {})["id"]
        wait_for(lambda: ask(f"flow_runs/{id}")["end_time"] or time.sleep(0.3), 180)
        return ask(f"flow_runs/{id}")

    with ExitStack() as stack:

        def start(*command, **options):
            process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, **{"env": env} | options))
            stack.callback(process.terminate)
            return process

        start(PREFECT, "server", "start", "--port", str(port), env=env | of_server)
        wait_for(lambda: ask("health"), 180)
        start(PREFECT, "--no-prompt", "worker", "start", "--pool", "lmcore", "--type", "process")
        wait_for(lambda: ask("work_pools/filter", {}) or time.sleep(0.3))
        subprocess.run([PREFECT, "--no-prompt", "deploy", "--all"], cwd=tmp_path, env=env, check=True)
        assert ask("deployments/name/pipeline/nightly")["schedules"][0]["schedule"]["cron"] == "0 2 * * *"

        run = run_prepare()
        assert (run["state_name"], run["name"]) == ("Completed", "corpus: +100 documents")
        gone.unlink()
        serve = start(LMCORE, "serve", "--port", "0", stdout=subprocess.PIPE, text=True)
        run = run_prepare()
        assert (run["state_type"], run["state_name"]) == ("FAILED", "Held back")

        monitor = re.fullmatch(r"Monitor: (\S+)\n", serve.stdout.readline())[1]
        password = tuple((tmp_path / "home/auth").read_text().strip().split(":"))
        page = httpx.get(f"{monitor}/runs/{run['id']}", auth=password, trust_env=False).text
        assert "docs has lost 20% of its documents" in words_of(page)
        assert f"http://127.0.0.1:{port}/runs/flow-run/{run['id']}" in page
