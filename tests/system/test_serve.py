"""`lmcore serve` and Prefect's records of its runs, through a night's worth of faults."""

import json
import os
import signal
import sqlite3
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import closing
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest
from prefect.client.orchestration import SyncPrefectClient

from flows.serve.housekeeping import forget_old_runs, forget_samples
from lmcore.report import journal
from lmcore.storage.store import Store

from serving import SECRET
from support import LMCORE, sentences, wait_for, words_of, write_jsonl

LARGE = [f"{n} " + "word " * 2000 for n in range(110)]  # over 1 MiB, and so a unit of its own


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
        return [run for run in serving.scheduled_runs() if run["name"] == "nightly: +110 documents"]

    (run,) = wait_for(noticed, 120)
    (summary,) = serving.api("artifacts/filter", {"artifacts": {"flow_run_id": {"any_": [run["id"]]}}})
    assert "| Files | 1 processed, 1 reused |" in summary["data"]
    assert f"(/lmcore/runs/{run['id']})" in summary["data"]
    query = {"flow_runs": {"id": {"any_": [run["id"]]}}}
    wait_for(lambda: "publish" in [task["name"] for task in serving.api("task_runs/filter", query)])
    assert {task["name"] for task in serving.api("task_runs/filter", query) if "jsonl" in task["name"]} == {
        f"{stage} docs: b.jsonl" for stage in ("check files", "load and tokenize")
    }
    ended = [run for run in serving.scheduled_runs() if run["end_time"]]
    assert all(before["end_time"] <= after["start_time"] for before, after in pairwise(ended))

    history = {run["id"] for run in ended}
    train, pipeline = (
        serving.api(f"deployments/name/{flow}/nightly")["id"] for flow in ("train", "pipeline")
    )
    serving.api(f"deployments/{train}/schedules", [{"schedule": {"cron": "0 0 2 1 *"}, "active": False}])
    serving.api(f"deployments/{pipeline}/pause_deployment", {})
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

    def crons(flow):
        return [
            one["schedule"]["cron"] for one in serving.api(f"deployments/name/{flow}/nightly")["schedules"]
        ]

    assert (crons("prepare"), crons("train")) == (["0 0 1 1 *"], ["0 0 2 1 *"])
    assert serving.api(f"deployments/{pipeline}")["paused"]
    serving.write()
    wait_for(lambda: not crons("prepare"))
    assert crons("train") == ["0 0 2 1 *"]


def test_a_killed_run_is_crashed_and_says_so_everywhere(serving):
    killed = serving.ask_for("pipeline", overrides=["output=long", "train.steps=100000"])
    wait_for(
        lambda: any(path.stat().st_size for path in serving.folder.glob("long/runs/*/metrics.jsonl")), 180
    )
    serving.process_of(killed).send_signal(signal.SIGKILL)
    assert serving.end_of(killed)["type"] == "CRASHED"
    wait_for(lambda: any("nightly: crashed" in message for message in serving.inbox.received))
    for page in (
        serving.get(f"/lmcore/runs/{killed}").text,
        (serving.folder / "long/report.html").read_text(),
    ):
        assert "The run crashed at “train”" in words_of(page)


def test_a_wrong_recipe_fails_at_once_with_its_message_and_no_secret(serving):
    run = serving.ask_for("prepare", overrides=["sources.docs.path=/nowhere/${DATA_TOKEN}"])
    assert "/nowhere/*** matches no file" in serving.end_of(run)["message"]
    logs = wait_for(lambda: serving.api("logs/filter", {"logs": {"flow_run_id": {"any_": [run]}}}))
    wait_for(lambda: any("matches no file" in message for message in serving.inbox.received))
    assert SECRET not in json.dumps([logs, serving.inbox.received])
    assert serving.api(f"flow_runs/{run}")["name"].startswith("nightly: Failed: sources.docs.path")
    assert "/nowhere/*** matches no file" in serving.get(f"/lmcore/runs/{run}").text


def test_only_the_job_with_the_bad_file_is_red_and_the_database_has_no_text(serving):
    write_jsonl(serving.folder / "mixed/a.jsonl", [f"Quokka {text}" for text in LARGE])
    (serving.folder / "mixed/b.csv").write_text("Quokka's diary,Quokka's address\n1,2\n")
    run = serving.ask_for("prepare", overrides=["output=mixed-out", "sources.docs.path=mixed"])
    assert "b.csv" in serving.end_of(run)["message"]
    assert serving.api(f"flow_runs/{run}")["name"].startswith("nightly: Failed: b.csv")
    query = {"flow_runs": {"id": {"any_": [run]}}, "task_runs": {"state": {"type": {"any_": ["FAILED"]}}}}
    wait_for(lambda: "load documents" in [task["name"] for task in serving.api("task_runs/filter", query)])
    assert not [task for task in serving.api("task_runs/filter", query) if "a.jsonl" in task["name"]]
    assert "Quokka" in journal.find(Store(serving.folder / "mixed-out"), run).message

    (serving.folder / "mixed/b.csv").unlink()
    run = serving.ask_for("prepare", overrides=["output=mixed-out", "sources.docs.path=mixed"])
    assert serving.end_of(run)["type"] == "COMPLETED"
    assert "Quokka" in (serving.folder / "mixed-out/report.html").read_text()
    wait_for(lambda: any("+110 documents" in line for line in serving.log_of(run)))
    database = "\n".join(sqlite3.connect(f"file:{serving.home}/prefect.db?mode=ro", uri=True).iterdump())
    assert "mixed/b.csv" in database and "Quokka" not in database
    assert not list(serving.home.glob("storage/*"))


def test_a_version_that_lost_documents_waits_for_the_user(serving):
    write_jsonl(serving.folder / "mounted/a.jsonl", sentences(80))
    gone = write_jsonl(serving.folder / "mounted/b.jsonl", sentences(20, start=80))
    overrides = ["output=guarded", "sources.docs.path=mounted"]
    subprocess.run(
        [LMCORE, "prepare", "nightly.yaml", *overrides], cwd=serving.folder, env=serving.env, check=True
    )
    by_hand = [run["name"] for run in serving.api("flow_runs/filter", {}) if not run["deployment_id"]]
    assert "nightly: +100 documents" in by_hand

    whole = os.readlink(serving.folder / "guarded/dataset")
    gone.unlink()
    state = serving.end_of(serving.ask_for("prepare", overrides=overrides))
    assert (state["type"], state["name"]) == ("FAILED", "Held back") and "lost 20%" in state["message"]
    wait_for(lambda: any("nightly: held back" in message for message in serving.inbox.received))
    assert os.readlink(serving.folder / "guarded/dataset") == whole
    run = serving.ask_for("prepare", "typed-name", overrides=overrides, accept_loss=True)
    assert serving.end_of(run)["name"] == "−20 documents"
    assert serving.api(f"flow_runs/{run}")["name"] == "typed-name"
    assert os.readlink(serving.folder / "guarded/dataset") != whole


def test_a_scheduled_model_that_is_not_promoted_has_its_own_state_and_notifies(serving):
    state = serving.end_of(serving.ask_for("pipeline", overrides=["output=wrecked", "optimizer.lr=30"]))
    assert (state["type"], state["name"]) == ("COMPLETED", "Not promoted")
    (message,) = wait_for(lambda: [one for one in serving.inbox.received if "nightly: not promoted" in one])
    assert "worse than its start" in message and "lmcore promote" in message
    assert f"{serving.url}/lmcore/runs/" in message


def test_old_runs_go_with_all_that_they_stored(serving):
    def rows(table):
        with closing(sqlite3.connect(f"file:{serving.home}/prefect.db?mode=ro", uri=True)) as database:
            return {id for (id,) in database.execute(f"select distinct flow_run_id from {table}")}

    serving.ask_for("prepare")
    serving.end_of(run := serving.ask_for("prepare"))
    old = {"type": "table", "data": "[]", "key": "nightly-samples", "flow_run_id": run}
    serving.api("artifacts/", old)
    with SyncPrefectClient(f"{serving.url}/api", auth_string=serving.password) as client:
        forget_samples(client)
        assert [one["type"] for one in serving.api("artifacts/filter", {})].count("table") == 0
        assert len(rows("artifact")) > 1
        wait_for(lambda: forget_old_runs(client, keep=1) or rows("artifact") == {run})
    wait_for(lambda: rows("log") | rows("task_run") == {run})
