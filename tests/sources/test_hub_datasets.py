"""Datasets by hf://, from a stand-in for the hub on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote

import pytest
from huggingface_hub import HfFileSystem, constants

from lmcore import Dataset
from lmcore.commands.init.drafting import write_starter
from lmcore.errors import InputError

from support import prepare, write_recipe

FIRST, SECOND = "a" * 40, "b" * 40
PATH = "hf://datasets/team/news"


def rows(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(self.path.partition("?")[0])
        route = r"(?:/api)?/datasets/team/news(?:/(revision|tree|resolve|paths-info)/([^/]+)/?(.*))?"
        kind, revision, within = (
            match.groups() if (match := re.fullmatch(route, path)) else (None, "none", None)
        )
        commit = hub.main if revision in (None, "main") else revision
        if commit not in hub.commits:
            return self.answer(b"{}", 404, "RevisionNotFound")
        files = hub.commits[commit]
        entries = {name.rpartition("/")[0]: {"type": "directory", "oid": ""} for name in files if "/" in name}
        for name, data in files.items():
            entries[name] = {"type": "file", "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        if kind == "resolve":
            hub.downloads.append(within)
            start, end = map(int, re.findall(r"\d+", self.headers.get("Range", "0-9999")))
            return self.answer(files[within][start : end + 1], 206)
        result = {"id": "team/news", "sha": commit, "cardData": {"configs": hub.configs}}
        if kind == "tree":
            result = [
                entry | {"path": name} for name, entry in entries.items() if name.rpartition("/")[0] == within
            ]
        elif kind == "paths-info":
            wanted = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            result = [entry | {"path": name} for name, entry in entries.items() if name in wanted]
        return self.answer(json.dumps(result).encode())

    do_POST = do_GET

    def answer(self, body, status=200, error=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Error-Code", error)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    files = {
        "README.md": b"A card.",
        "data/train-0.jsonl": rows("Train."),
        "data/validation-0.jsonl": rows("Valid."),
        "data/test-0.jsonl": rows("Test."),
    }
    server.commits = {FIRST: files, SECOND: files | {"data/train-1.jsonl": rows("New.")}}
    server.main, server.configs, server.downloads = FIRST, [], []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(constants, "ENDPOINT", url := f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    HfFileSystem.clear_instance_cache()
    yield server
    server.shutdown()
    HfFileSystem.clear_instance_cache()


def splits(output):
    dataset = Dataset.open(output)
    return [sorted(dataset.documents(split)) for split in ("train", "validation")]


def prepare_from(folder, path):
    sources = {"news": {"path": path}, "held": {"path": path, "split": "validation"}}
    prepare(write_recipe(folder, sources=sources, split={"validation": 0}))
    return splits(folder / "out")


def test_each_source_takes_its_split_and_a_push_fetches_only_what_is_new(hub, tmp_path):
    assert prepare_from(tmp_path, PATH) == [["Train."], ["Valid."]]
    assert Dataset.open(tmp_path / "out").manifest.settings["revisions"] == {PATH: f"{PATH}@{FIRST}"}
    hub.main, hub.downloads[:] = SECOND, []
    assert prepare_from(tmp_path, PATH) == [["New.", "Train."], ["Valid."]]
    assert "data/validation-0.jsonl" not in hub.downloads
    assert prepare_from(tmp_path, f"{PATH}@{FIRST}") == [["Train."], ["Valid."]]
    with pytest.raises(InputError, match=r"The hub has no .*@v9"):
        prepare_from(tmp_path, f"{PATH}@v9")


def test_the_card_says_which_files_are_which(hub, tmp_path):
    hub.commits[FIRST] = {
        f"{subset}/{name}.jsonl": rows(f"{subset} {name}") for subset in ("en", "fr") for name in "ab"
    }
    hub.configs = [
        {
            "config_name": name,
            "data_files": [
                {"split": "train", "path": f"{name}/b*"},
                {"split": "test", "path": [f"{name}/a*"]},
            ],
        }
        for name in ("en", "fr")
    ]
    with pytest.raises(InputError, match=f"several subsets.*as in {PATH}/en"):
        prepare_from(tmp_path, PATH)
    assert prepare_from(tmp_path, f"{PATH}/en") == [["en b"], ["en a"]]
    hub.configs[1]["default"] = True
    assert prepare_from(tmp_path, PATH) == [["fr b"], ["fr a"]]


def test_init_pins_the_commit_and_holds_out_the_validation_split(hub, tmp_path):
    starter = write_starter(PATH, tmp_path / "recipe.yaml")
    assert {source["path"] for source in starter.sources.values()} == {f"{PATH}@{FIRST}"}
    hub.main = SECOND
    prepare(tmp_path / "recipe.yaml")
    assert splits(tmp_path / "out/recipe") == [["Train."], ["Valid."]]
