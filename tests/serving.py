"""One `lmcore serve` and one browser, which the tests of schedules and of the monitor share."""

import os
import re
import shutil
import subprocess
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from support import LMCORE, TINY_MODEL, api, sentences, wait_for, write_jsonl, write_recipe

SECRET = "hunter2-hunter2"
KEYS = {
    "model": TINY_MODEL,
    "train": {"steps": 3, "seq_length": 16, "batch_size": 2},
    "split": {"validation": 0.1},
    "tokenizer": {"type": "char", "keep": True},
}

expect.set_options(timeout=60_000)


class Inbox(BaseHTTPRequestHandler):
    """Takes notifications."""

    def do_POST(self):
        self.server.received.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


class Serving:
    """Serves nightly.yaml, which tests rewrite, and watched.yaml, which the monitor's tests act on."""

    def __init__(self, folder, home):
        self.folder, self.home = folder, home
        self.inbox = HTTPServer(("127.0.0.1", 0), Inbox)
        self.inbox.received = []
        threading.Thread(target=self.inbox.serve_forever, daemon=True).start()
        (folder / "flows").mkdir()
        for name in ("flows/__init__.py", "tasks.py"):
            (folder / name).write_text("raise SystemExit('the wrong module')")
        write_jsonl(folder / "data/a.jsonl", sentences(300))
        self.env = os.environ | {"LMCORE_HOME": str(home), "DATA_TOKEN": SECRET}
        self.write()
        clean = {"dedup": "exact", "min_chars": 10}
        keys = KEYS | {
            "clean": clean,
            "bad_records": "skip",
            "schedule": {"cron": f"0 {(datetime.now(UTC).hour + 12) % 24} * * *"},
        }
        self.watched = write_recipe(folder / "watched", "watched", **keys)

    def write(self, **schedule):
        schedule = {"flow": "prepare", "notify": "custom-webhook/inbox", **schedule}
        write_recipe(self.folder, "draft", schedule=schedule, **KEYS).replace(self.folder / "nightly.yaml")

    def start(self):
        command = [LMCORE, "serve", "nightly.yaml", self.watched, "--port", "0"]
        self.process = psutil.Popen(command, cwd=self.folder, env=self.env, stdout=subprocess.PIPE, text=True)
        self.url = re.fullmatch(r"Monitor: (\S+)/lmcore\n", self.process.stdout.readline())[1]
        assert str(self.home / "auth") in self.process.stdout.readline()
        self.password = (self.home / "auth").read_text().strip()

    def stop(self):
        children = self.process.children(recursive=True)
        self.process.terminate()
        self.process.communicate()
        assert self.process.returncode == 0
        assert not any(child.is_running() for child in children)

    def api(self, route, body=None):
        return api(
            {"PREFECT_API_URL": f"{self.url}/api", "PREFECT_API_AUTH_STRING": self.password}, route, body
        )

    def get(self, path, method="GET", **options):
        options.setdefault("auth", tuple(self.password.split(":")))
        return httpx.request(method, f"{self.url}{path}", trust_env=False, timeout=60, **options)

    def ask_for(self, flow, name=None, recipe="nightly", **parameters):
        deployment = self.api(f"deployments/name/{flow}/{recipe}")["id"]
        body = {"parameters": parameters} | ({"name": name} if name else {})
        return self.api(f"deployments/{deployment}/create_flow_run", body)["id"]

    def end_of(self, run):
        def ended():
            time.sleep(0.3)
            state = self.api(f"flow_runs/{run}")["state"]
            return state["type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") and state

        return wait_for(ended, 180)

    def process_of(self, run):
        for child in self.process.children():
            with suppress(psutil.NoSuchProcess):
                if run in child.cmdline():
                    return child
        return None

    def log_of(self, run):
        lines = self.api("logs/filter", {"logs": {"flow_run_id": {"any_": [run]}}})
        return [f"{line['level']} {line['message']}" for line in lines]

    def scheduled_runs(self):
        time.sleep(0.3)
        runs = self.api("flow_runs/filter", {"sort": "EXPECTED_START_TIME_ASC"})
        return [run for run in runs if run["auto_scheduled"] and run["state_type"] != "SCHEDULED"]


@pytest.fixture(scope="session")
def serving(tmp_path_factory, home):
    serving = Serving(tmp_path_factory.mktemp("serve"), tmp_path_factory.mktemp("serve-home"))
    serving.start()
    kind = serving.api("block_types/slug/custom-webhook")["id"]
    (schema,) = serving.api("block_schemas/filter", {"block_schemas": {"block_type_id": {"any_": [kind]}}})
    url = f"http://127.0.0.1:{serving.inbox.server_port}/notify"
    data = {"name": "inbox", "url": url, "json_data": {"text": "{{subject}} {{body}}"}}
    block = {"name": "inbox", "data": data, "block_type_id": kind, "block_schema_id": schema["id"]}
    serving.api("block_documents/", block)
    yield serving
    serving.stop()
    serving.inbox.shutdown()


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])


@pytest.fixture
def signed_out(browser, serving):
    """A page that fails its test if it asks another address for anything."""
    context, elsewhere = browser.new_context(), []
    context.route(
        re.compile(f"^(?!{serving.url}/|file:|data:)"),
        lambda route: elsewhere.append(route.request.url) or route.abort(),
    )
    yield context.new_page()
    context.close()
    assert elsewhere == []


@pytest.fixture
def page(signed_out, serving):
    signed_out.goto(f"{serving.url}/lmcore")
    signed_out.get_by_label("Paste the line").fill(serving.password)
    signed_out.keyboard.press("Enter")
    expect(signed_out.get_by_role("heading", name="Recipes")).to_be_visible()
    return signed_out
