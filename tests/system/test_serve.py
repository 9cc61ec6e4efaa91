"""`lmcore serve`, its dashboard in a real browser, and a night's worth of faults."""

import json
import os
import re
import shutil
import signal
import subprocess
import threading
import time
import urllib.error
import urllib.request
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from support import LMCORE, TINY_MODEL, api, sentences, wait_for, write_jsonl, write_recipe

SECRET = "hunter2-hunter2"
LARGE = [f"{n} " + "word " * 2000 for n in range(110)]  # over 1 MiB, and so a unit of its own


class Inbox(BaseHTTPRequestHandler):
    """Takes notifications, and would notice a page that fetches from a document's address."""

    def do_POST(self):
        self.server.received.append(
            self.path + self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        )
        self.send_response(200)
        self.end_headers()

    do_GET = do_POST

    def log_message(self, *_):
        pass


class Serving:
    def __init__(self, folder, home):
        self.folder, self.home = folder, home
        self.inbox = HTTPServer(("127.0.0.1", 0), Inbox)
        self.inbox.received = []
        threading.Thread(target=self.inbox.serve_forever, daemon=True).start()
        self.inbox_url = f"http://127.0.0.1:{self.inbox.server_port}"
        self.hostile = f"<script>document.title='owned'</script> ![x]({self.inbox_url}/seen.png) <unk>"
        (folder / "flows").mkdir()
        for name in ("flows/__init__.py", "tasks.py"):
            (folder / name).write_text("raise SystemExit('the wrong module')")
        write_jsonl(folder / "data/a.jsonl", [self.hostile, *sentences(300)])
        self.env = os.environ | {"LMCORE_HOME": str(home), "DATA_TOKEN": SECRET}
        self.write()

    def write(self, **schedule):
        keys = {
            "model": TINY_MODEL,
            "train": {"steps": 3, "seq_length": 16, "batch_size": 2},
            "split": {"validation": 0.1},
        }
        schedule = {"flow": "prepare", "notify": "custom-webhook/inbox", **schedule}
        write_recipe(
            self.folder, "draft", schedule=schedule, tokenizer={"type": "char", "keep": True}, **keys
        ).replace(self.folder / "nightly.yaml")

    def start(self):
        command = [LMCORE, "serve", "nightly.yaml", "--port", "0"]
        self.process = psutil.Popen(command, cwd=self.folder, env=self.env, stdout=subprocess.PIPE, text=True)
        self.url = self.process.stdout.readline().removeprefix("Dashboard: ").strip()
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

    def ask_for(self, flow, **parameters):
        deployment = self.api(f"deployments/name/{flow}/nightly")["id"]
        return self.api(f"deployments/{deployment}/create_flow_run", {"parameters": parameters})["id"]

    def end_of(self, run):
        def ended():
            time.sleep(0.3)
            state = self.api(f"flow_runs/{run}")["state"]
            return state["type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") and state

        return wait_for(ended, 180)

    def scheduled_runs(self):
        time.sleep(0.3)
        runs = self.api("flow_runs/filter", {"sort": "EXPECTED_START_TIME_ASC"})
        return [run for run in runs if run["auto_scheduled"] and run["state_type"] != "SCHEDULED"]

    def artifacts(self, run):
        found = self.api("artifacts/filter", {"artifacts": {"flow_run_id": {"any_": [run]}}})
        return {one["key"].removeprefix("nightly-"): one["data"] for one in found}

    def training_process(self, run, name):
        """Once it has logged a step."""
        wait_for(
            lambda: any(path.stat().st_size for path in self.folder.glob(f"{name}/runs/*/metrics.jsonl")), 180
        )
        return next(child for child in self.process.children() if run in child.cmdline())


@pytest.fixture(scope="module")
def serving(tmp_path_factory, home):
    serving = Serving(tmp_path_factory.mktemp("serve"), tmp_path_factory.mktemp("serve-home"))
    serving.start()
    kind = serving.api("block_types/slug/custom-webhook")["id"]
    (schema,) = serving.api("block_schemas/filter", {"block_schemas": {"block_type_id": {"any_": [kind]}}})
    data = {
        "name": "inbox",
        "url": f"{serving.inbox_url}/notify",
        "json_data": {"text": "{{subject}} {{body}}"},
    }
    serving.api(
        "block_documents/",
        {"name": "inbox", "data": data, "block_type_id": kind, "block_schema_id": schema["id"]},
    )
    yield serving
    serving.stop()
    serving.inbox.shutdown()


def test_the_api_needs_the_password_and_allows_no_other_origin(serving):
    assert serving.url.startswith("http://127.0.0.1:")
    asking = {"Origin": "https://other.example", "Access-Control-Request-Method": "POST"}
    for method, headers, status in (("POST", {}, 401), ("OPTIONS", asking, 400)):
        with pytest.raises(urllib.error.HTTPError) as refused:
            urllib.request.urlopen(
                urllib.request.Request(f"{serving.url}/api/flow_runs/filter", None, headers, method=method)
            )
        assert refused.value.code == status
        assert "access-control-allow-origin" not in refused.value.headers


def test_a_scheduled_run_redoes_only_a_new_file_and_downtime_gives_one_run(serving):
    serving.write(interval="2s")
    (first, *_) = wait_for(serving.scheduled_runs, 120)
    assert serving.end_of(first["id"])["type"] == "COMPLETED"
    write_jsonl(serving.folder / "b.jsonl", LARGE).rename(serving.folder / "data/b.jsonl")

    def noticed():
        return [
            run
            for run in serving.scheduled_runs()
            if "docs: b.jsonl" in serving.artifacts(run["id"]).get("changes", "")
        ]

    (run,) = wait_for(noticed, 120)
    assert {"what": "files", "change": "1 processed, 1 reused"} in json.loads(
        serving.artifacts(run["id"])["changes"]
    )
    query = {"flow_runs": {"id": {"any_": [run["id"]]}}}
    wait_for(lambda: "publish" in [task["name"] for task in serving.api("task_runs/filter", query)])
    assert {task["name"] for task in serving.api("task_runs/filter", query) if "jsonl" in task["name"]} == {
        f"{stage} docs: b.jsonl" for stage in ("check files", "load documents", "tokenize")
    }
    ended = [run for run in serving.scheduled_runs() if run["end_time"]]
    assert all(before["end_time"] <= after["start_time"] for before, after in pairwise(ended))

    history = {run["id"] for run in ended}
    serving.stop()
    stopped = datetime.now(UTC)
    serving.write(cron="0 0 1 1 *", timezone="Asia/Tokyo")
    time.sleep(4)
    serving.start()

    def since():
        return [
            run
            for run in serving.scheduled_runs()
            if datetime.fromisoformat(run["state"]["timestamp"]) > stopped
        ]

    assert serving.end_of(wait_for(since)[0]["id"])["type"] == "COMPLETED"
    soon = {"expected_start_time": {"before_": (datetime.now(UTC) + timedelta(minutes=1)).isoformat()}}
    assert not serving.api(
        "flow_runs/filter", {"flow_runs": soon | {"state": {"type": {"any_": ["SCHEDULED"]}}}}
    )
    assert len(since()) == 1
    assert history <= {run["id"] for run in serving.scheduled_runs()}
    serving.write()


def test_a_killed_run_is_crashed_and_the_next_resumes_and_a_cancelled_one_saves(serving):
    overrides = ["output=long", "train.steps=100000", "train.checkpoint_every=5", "train.eval_every=100000"]
    killed = serving.ask_for("pipeline", overrides=overrides)
    process = serving.training_process(killed, "long")
    wait_for(lambda: list(serving.folder.glob("long/runs/*/checkpoints/*")))
    process.send_signal(signal.SIGKILL)
    assert serving.end_of(killed)["type"] == "CRASHED"
    wait_for(lambda: any("nightly: crashed" in message for message in serving.inbox.received))

    (metrics,) = serving.folder.glob("long/runs/*/metrics.jsonl")
    before = metrics.read_text().splitlines()
    cancelled = serving.ask_for("train", overrides=[*overrides, "train.checkpoint_every=100000"])
    wait_for(lambda: len(metrics.read_text().splitlines()) > len(before) + 5, 180)
    serving.api(f"flow_runs/{cancelled}/set_state", {"state": {"type": "CANCELLING"}})
    wait_for(
        lambda: (
            serving.api(f"flow_runs/{cancelled}")["state_type"] == "CANCELLED"
            and not serving.process.children()[1:]
        )
    )
    after = metrics.read_text().splitlines()
    assert after[:5] == before[:5]  # with their timings, so they were not taken again
    assert max(metrics.parent.glob("checkpoints/*")).name == f"step-{len(after):08}.pt"
    assert serving.end_of(serving.ask_for("prepare", overrides=overrides))["type"] == "COMPLETED"


def test_a_wrong_recipe_fails_at_once_with_its_message_and_no_secret(serving):
    run = serving.ask_for("prepare", overrides=["sources.docs.path=/nowhere/${DATA_TOKEN}"])
    assert "/nowhere/*** matches no file" in serving.end_of(run)["message"]
    logs = wait_for(lambda: serving.api("logs/filter", {"logs": {"flow_run_id": {"any_": [run]}}}))
    wait_for(lambda: any("matches no file" in message for message in serving.inbox.received))
    assert SECRET not in json.dumps([logs, serving.inbox.received])


def test_a_version_that_lost_documents_waits_for_the_user(serving):
    write_jsonl(serving.folder / "mounted/a.jsonl", sentences(80))
    gone = write_jsonl(serving.folder / "mounted/b.jsonl", sentences(20, start=80))
    overrides = ["output=guarded", "sources.docs.path=mounted"]
    subprocess.run(
        [LMCORE, "prepare", "nightly.yaml", *overrides], cwd=serving.folder, env=serving.env, check=True
    )
    by_hand = [run for run in serving.api("flow_runs/filter", {}) if not run["deployment_id"]]
    assert [(run["name"], run["state_type"]) for run in by_hand] == [("prepare nightly", "COMPLETED")]

    whole = os.readlink(serving.folder / "guarded/dataset")
    gone.unlink()
    assert "lost 20%" in serving.end_of(serving.ask_for("prepare", overrides=overrides))["message"]
    assert os.readlink(serving.folder / "guarded/dataset") == whole
    assert (
        serving.end_of(serving.ask_for("prepare", overrides=overrides, accept_loss=True))["type"]
        == "COMPLETED"
    )
    assert os.readlink(serving.folder / "guarded/dataset") != whole


def test_a_browser_finds_the_artifacts_and_shows_users_text_as_text(serving):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    run = serving.ask_for("pipeline")
    assert serving.end_of(run)["type"] == "COMPLETED"
    shown = {
        "prepare-progress",
        "documents",
        "changes",
        "vocabulary",
        "lengths",
        "samples",
        "train-progress",
        "training",
        "curves",
        "generated",
    }
    assert shown <= serving.artifacts(run).keys()

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=chromium, args=["--disable-background-networking"]
        ).new_page()
        elsewhere = []
        page.route(
            re.compile(f"^(?!{serving.url}/|file:|data:)"),
            lambda route: elsewhere.append(route.request.url) or route.abort(),
        )
        page.goto(serving.url)
        page.locator("input[type=password]").fill(serving.password)
        page.keyboard.press("Enter")
        page.get_by_role("link", name="Runs", exact=True).first.wait_for()
        page.goto(page.url.partition("/dashboard")[0] + f"/runs/flow-run/{run}")
        page.get_by_role("tab", name="Artifacts").click()
        for key in shown:
            expect(page.get_by_text(f"nightly-{key}", exact=True).first).to_be_visible(timeout=30_000)
        page.get_by_text("nightly-samples", exact=True).first.click()
        for address in (None, (serving.folder / "out/report.html").as_uri()):
            if address:
                page.goto(address)
                expect(page.get_by_alt_text("Loss and learning rate")).to_be_visible()
            expect(page.get_by_role("cell", name=serving.hostile, exact=True)).to_be_visible(timeout=30_000)
            assert page.title() != "owned"
    assert elsewhere == []
    assert not [message for message in serving.inbox.received if message.startswith("/seen")]


def test_a_scheduled_model_that_is_not_promoted_has_its_own_state_and_notifies(serving):
    state = serving.end_of(serving.ask_for("pipeline", overrides=["output=wrecked", "optimizer.lr=30"]))
    assert (state["type"], state["name"]) == ("COMPLETED", "Not promoted")
    (message,) = wait_for(lambda: [one for one in serving.inbox.received if "nightly: not promoted" in one])
    assert "worse than its start" in message and "lmcore promote" in message
