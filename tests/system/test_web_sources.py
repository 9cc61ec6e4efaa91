"""Sources on real web servers, on loopback."""

import base64
import io
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmcore import Dataset
from lmcore.base.errors import InputError, is_transient
from lmcore.base.redaction import redact
from lmcore.recipe import load_recipe, without_secrets
from lmcore.sources import fingerprints

from support import api, prepare, sentences, write_recipe


def lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        site = self.server
        site.requests.append((self.command, self.path))
        content = site.files.get(self.path, site.files.get(self.path.partition("?")[0]))
        login = site.login and "Basic " + base64.b64encode(site.login.encode()).decode()
        if len(site.requests) in site.failing:
            return self.send_error(503)
        if self.headers["Authorization"] != login or (self.command == "HEAD" and "no head" in site.habits):
            return self.send_error(403)
        if content is None:
            return self.send_error(404)
        asked = "ranges" in site.habits and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        self.send_response(206 if asked else 200)
        content = content[int(asked[1]) : int(asked[2]) + 1] if asked else content
        headers = {"Last-Modified": site.modified, "Content-Length": len(content), "Accept-Ranges": "bytes"}
        if "ranges" not in site.habits:
            del headers["Accept-Ranges"]
        if "no length" in site.habits:
            del headers["Content-Length"]
        if self.path.endswith("/"):
            headers["Content-Type"] = "text/html"
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site():
    servers = []

    def start(files, *habits, login=None):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        vars(server).update(files=files, habits=habits, login=login, requests=[], failing=())
        server.modified, server.host = "Tue, 01 Dec 2026 00:00:00 GMT", f"127.0.0.1:{server.server_port}"
        server.handle_error = lambda *arguments: None  # a client may hang up once it has the headers
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()


def recipe_for(folder, *urls, **keys):
    return write_recipe(folder, sources={"docs": {"path": list(urls)}}, split={"validation": 0}, **keys)


def documents(folder):
    return sorted(Dataset.open(folder / "out").documents())


def test_urls_that_differ_only_in_their_query_are_both_read(site, tmp_path):
    pages = {f"/export.jsonl?policy={n}": lines([f"page {n}"]) for n in (1, 2, 3)}
    first, second, third = (f"http://{server.host}{path}" for server in [site(pages)] for path in pages)
    prepare(recipe_for(tmp_path, first, second, first))
    assert documents(tmp_path) == ["page 1", "page 2"]
    assert {row["path"] for row in Dataset.open(tmp_path / "out").rows()} == {
        "export.jsonl",
        "export (2).jsonl",
    }
    prepare(recipe_for(tmp_path, third, second))  # of the same name, size and time as the first
    assert documents(tmp_path) == ["page 2", "page 3"]


def test_last_modified_is_enough_to_reuse_a_file_even_if_it_is_signed_anew(site, tmp_path):
    server = site({"/a.jsonl": lines(["old"])})
    prepare(recipe_for(tmp_path, f"http://{server.host}/a.jsonl?X-Amz-Signature=1"))
    server.requests.clear()
    recipe = recipe_for(tmp_path, f"http://{server.host}/a.jsonl?X-Amz-Signature=2")
    assert prepare(recipe)["files"]["reused"] == 1
    assert {method for method, _ in server.requests} == {"HEAD"}
    server.files["/a.jsonl"], server.modified = lines(["new"]), "Wed, 02 Dec 2026 00:00:00 GMT"
    prepare(recipe)
    assert documents(tmp_path) == ["new"]


def test_a_file_on_the_hub_is_not_downloaded_again(tmp_path, monkeypatch):
    recipe = recipe_for(tmp_path, "hf://openai-community/gpt2/merges.txt")
    id = prepare(recipe)["id"]
    monkeypatch.setattr("huggingface_hub.HfFileSystem._open", None)
    assert prepare(recipe)["id"] == id


@pytest.mark.parametrize("habits", [["ranges"], [], ["no length"], ["no head"]])
def test_large_files_are_read_from_any_kind_of_server(site, tmp_path, monkeypatch, habits):
    monkeypatch.setattr(fingerprints, "SPAN_BYTES", 4 << 20)
    texts, table = [os.urandom(10_000).hex() for _ in range(450)], io.BytesIO()
    pq.write_table(pa.table({"text": texts}), table, row_group_size=100)
    files = {"/a.jsonl": lines(texts), "/b.parquet": table.getvalue(), "/c.jsonl": lines(["c"])}
    server = site(files, *habits)
    prepare(recipe_for(tmp_path, *(f"http://{server.host}{path}" for path in files)))
    stats = Dataset.open(tmp_path / "out").stats()
    assert (stats.documents.sum(), stats.text_bytes.sum()) == (901, 2 * 450 * 20_000 + 1)


def test_a_glob_reads_a_servers_index(site, tmp_path):
    index = (
        b'<a href="../">up</a> <a href="?C=N">sort</a> <a href="a.jsonl">a</a> <a href="/d/more/">more</a>'
    )
    files = {"/d/": index, "/d/a.jsonl": lines(["a"]), "/d/more/": b'<a href="b.jsonl"><a href="b.png">'}
    server = site(files | {"/d/more/b.jsonl": lines(["b"])})
    prepare(recipe_for(tmp_path, f"http://{server.host}/d/**/*.jsonl"))
    assert documents(tmp_path) == ["a", "b"]


def test_a_503_is_never_taken_for_a_missing_file(site, tmp_path):
    server = site({"/a.jsonl": lines(sentences(9))})
    recipe = recipe_for(tmp_path, f"http://{server.host}/a.jsonl", bad_records="skip")
    id = prepare(recipe)["id"]
    for number in range(1, len(server.requests) + 1):
        server.requests, server.failing = [], [number]
        try:
            assert prepare(recipe, f"output=out-{number}")["id"] == id
        except OSError as error:
            assert is_transient(error) and "503" in str(error)
    with pytest.raises(InputError, match="matches no file"):
        prepare(recipe_for(tmp_path, f"http://{server.host}/b.jsonl"))


@pytest.mark.parametrize("password", ["correct-horse", "p@s/s#?"])
def test_a_password_is_stored_nowhere_and_a_503_is_outlasted(site, lmcore, server, home, tmp_path, password):
    one, two = (site({"/a.jsonl": lines(sentences(9, n)) + b"{\n"}, login=f"me:{password}") for n in (0, 9))
    one.failing = [1, 2]
    urls = [f"http://me:${{PASSWORD}}@{place.host}/a.jsonl" for place in (one, two)]
    recipe, env = recipe_for(tmp_path, *urls, bad_records="skip"), server | {"PASSWORD": password}
    said = lmcore("prepare", recipe, env=env)
    assert documents(tmp_path) == sorted(sentences(18))
    typed = f"sources.docs.path=[http://me:typed-by-hand@{one.host}/a.jsonl?key=typed-as-well]"
    refused = lmcore("prepare", recipe, typed, env=env, status=2)
    assert "403" in refused.stderr

    stored = [
        path.read_bytes() for folder in (tmp_path, home) for path in folder.rglob("*") if path.is_file()
    ]
    shown = [said.stdout, said.stderr, refused.stderr, list(Dataset.open(tmp_path / "out").rows())]
    shown += [api(server, f"{kind}/filter", {}) for kind in ("flow_runs", "task_runs", "logs", "artifacts")]
    for secret in (password, "s%2Fs", "typed-by-hand", "typed-as-well"):
        assert secret not in str(shown)
        assert not any(secret.encode() in content for content in stored)


def test_only_the_paths_of_overrides_give_up_their_credentials(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    recipe, text = (
        recipe_for(tmp_path, "a"),
        "vision={path: b, instruction: 'Cite https://example.org/a?id=3'}",
    )
    typed = [
        text,
        "sources.docs={path: ftp://me:pa!ss$1@host/a}",
        "sources.b.path=abfs://c/x?sv=1&sig=SECRET",
    ]
    safe = without_secrets(recipe, None, typed)
    assert safe[0] == text and not re.search("pa!ss|sig=", f"{safe} {redact(str(typed))}")
    assert load_recipe(recipe, None, safe).sources["docs"].path == ("ftp://me:pa!ss$1@host/a",)


def test_the_user_part_of_other_urls_may_name_a_container(tmp_path):
    urls = [f"memory://{name}@{tmp_path.name}/train.jsonl" for name in ("one", "two")]
    for url in urls:
        fsspec.filesystem("memory").pipe_file(url, lines([url]))
    prepare(recipe_for(tmp_path, *urls))
    assert documents(tmp_path) == urls
