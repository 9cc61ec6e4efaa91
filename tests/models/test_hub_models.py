"""A model from the hub is pinned to a revision, and loads without running code."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import peft
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from lmcore.base.errors import InputError

from tiny_models import (
    NIGHTLY,
    as_released,
    check_adapter_fits,
    read_json,
    train_fixture,  # noqa: F401
    weights,
    write_base,
)

NAME = "acme/tiny"


class Hub(BaseHTTPRequestHandler):
    """As much of the hub as it takes to download the one repository."""

    def do_GET(self):
        hub, parts = self.server, urlsplit(self.path).path.split("/")
        if hub.down:
            self.send_error(503)
            return
        revision = next((part for part in parts if part in hub.commits), hub.main)
        files = hub.commits[revision]
        if "tree" in parts:
            rows = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            body = json.dumps(rows).encode()
        elif parts[1] == "api":
            body = json.dumps(
                {"id": NAME, "sha": revision, "siblings": [{"rfilename": f} for f in files]}
            ).encode()
        else:
            body = files.get(parts[-1])
            hub.asked_for.add(parts[-1])
        self.send_response(200 if body else 404)
        self.send_header("X-Repo-Commit", revision)
        self.send_header("Content-Length", len(body or b""))
        self.send_header(
            *(("ETag", hashlib.sha1(body).hexdigest()) if body else ("X-Error-Code", "EntryNotFound"))
        )
        self.end_headers()
        if body and self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    def push(folder):
        server.main = hashlib.sha1(str(len(server.commits)).encode()).hexdigest()
        server.commits[server.main] = {file.name: file.read_bytes() for file in folder.iterdir()}
        return server.main

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.commits, server.asked_for, server.down, server.push = {}, set(), False, push
    push(write_base(tmp_path / "first"))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
    yield server
    server.shutdown()
    server.server_close()


def test_an_adapter_names_the_hub_model_and_its_revision(train, hub, tmp_path):
    revision = hub.main
    train(*NIGHTLY, base=NAME)
    hub.push(write_base(tmp_path / "second", seed=1))
    result = train(*NIGHTLY, base=NAME, new_data=True)
    config = read_json(result["model"], "adapter/adapter_config.json")
    assert (config["base_model_name_or_path"], config["revision"]) == (NAME, revision)
    assert read_json(result["path"], "run.json")["settings"]["revision"] == revision
    files = [path for path in Path(result["model"]).rglob("*") if path.is_file()]
    assert [path for path in files if str(tmp_path).encode() in path.read_bytes()] == []
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(f"{result['model']}/adapter")
    merged, ids = AutoModelForCausalLM.from_pretrained(result["model"]), torch.arange(9)[None]
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits)
    assert train(*NIGHTLY, base=NAME)["already_finished"]


def test_a_hub_names_revision_is_recorded_and_pinned(train, hub, tmp_path):
    first, unbroken = hub.main, train("train.lora=true", "output=unbroken", base=NAME)
    train("train.lora=true", base=NAME, killed_at=1)
    second = hub.push(write_base(tmp_path / "second", seed=1))
    resumed = train("train.lora=true", base=NAME)
    assert (resumed["id"], resumed["resumed_from"]) == (unbroken["id"], 1)
    torch.testing.assert_close(weights(resumed), weights(unbroken), rtol=0, atol=0)
    newer = train("train.lora=true", base=NAME)
    assert newer["id"] != resumed["id"]
    check_adapter_fits(newer, tmp_path / "second")
    revisions = [read_json(run["path"], "run.json")["settings"]["revision"] for run in (resumed, newer)]
    assert revisions == [first, second]


def test_with_the_hub_down_the_cache_serves(train, hub, tmp_path):
    first = train("train.lora=true", base=NAME)
    hub.push(write_base(tmp_path / "second", seed=1))
    AutoConfig.from_pretrained(NAME)  # the cache now knows a revision whose weights it lacks
    hub.down = True
    assert train("train.lora=true", base=NAME) == first | {"already_finished": True, "decided": False}
    check_adapter_fits(train("train.lora=true", base=NAME, new_data=True), tmp_path / "first")


def test_runs_of_release_0_1_0_on_a_hub_name_are_recognised(train, hub, tmp_path):
    finished = as_released(train(base=NAME)["path"])
    again = train(base=NAME)
    assert (again["id"], again["already_finished"]) == (finished, True)
    train("train.lora=true", base=NAME, killed_at=1)
    (interrupted,) = [as_released(run) for run in tmp_path.glob("out/runs/*") if run.name != finished]
    resumed = train("train.lora=true", base=NAME)
    assert (resumed["id"], resumed["resumed_from"]) == (interrupted, 1)
    assert train("train.lora=true", base=NAME)["already_finished"]


def test_pickled_weights_are_fetched_only_if_there_are_no_others_and_run_no_code(train, hub, tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    base = tmp_path / "first"
    torch.save(load_file(base / "model.safetensors"), base / "pytorch_model.bin")
    hub.push(base)
    both = train(base=NAME)
    assert "pytorch_model.bin" not in hub.asked_for
    (base / "model.safetensors").unlink()
    hub.push(base)
    pickled = train(base=NAME)
    assert not pickled["already_finished"]
    torch.testing.assert_close(weights(pickled), weights(both))
    torch.save({"lm_head.weight": Hostile()}, base / "pytorch_model.bin")
    hub.push(base)
    with pytest.raises(InputError, match="cannot load"):
        train(base=NAME)
    assert not (tmp_path / "ran").exists()
