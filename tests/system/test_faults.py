"""Each call to storage fails in turn, once. Nothing that is needed goes, and running again gives the clean result.

A call is told apart by what it does and by the last lines that lead to it. LMCORE_ALL_FAULTS=1 also fails each
repeat of one, such as the reading of a second file.
"""

import builtins
import errno
import json
import os
import re
import shutil
import sys
import threading
import uuid
from pathlib import Path

import pytest
from aiobotocore.client import AioBaseClient
from botocore.exceptions import ClientError
from fsspec import asyn

import lmcore
from lmcore import Dataset
from lmcore.base import retrying
from lmcore.base.errors import is_transient
from lmcore.commands.gc import collect
from lmcore.dataset import versions
from lmcore.dataset.verification import find_problems
from lmcore.recipe import load_recipe
from lmcore.runs.run import all_runs
from lmcore.storage.opening import open_store
from lmcore.training import launch, metrics

from support import prepare, sentences, train_recipe, write_jsonl, write_recipe

EVERY_REPEAT = bool(os.environ.get("LMCORE_ALL_FAULTS"))
SYSTEM_CALLS = "open stat lstat scandir listdir readlink mkdir rmdir unlink rename replace link symlink fsync"
CALLERS = 2
SOURCE = str(Path(lmcore.__file__).parent)


class Faults:
    """Counts calls to storage while it is armed, and fails the one that it is told to."""

    def __init__(self):
        self.armed, self.calls, self.chosen, self.failed = False, [], None, False
        self.caller, self.lock = (), threading.Lock()

    def strikes(self, name, caller):
        with self.lock:
            if not (self.armed and caller):
                return False
            call = (name, caller)
            self.calls.append(call)
            if self.failed or self.chosen != (call, self.calls.count(call)):
                return False
            self.failed = True
            return True

    def run(self, command, chosen=None):
        self.armed, self.calls, self.chosen, self.failed = True, [], chosen, False
        try:
            command()
        finally:
            self.armed = False

    def choices(self):
        numbered = [(call, self.calls[: place + 1].count(call)) for place, call in enumerate(self.calls)]
        return [(call, number) for call, number in numbered if EVERY_REPEAT or number == 1]


def caller():
    """The lines of lmcore that are on the stack: those in storage/, and the nearest few above them."""
    frame, lines, above = sys._getframe(), [], 0
    while (frame := frame.f_back) and above < CALLERS:
        if (file := frame.f_code.co_filename).startswith(SOURCE):
            lines.append(f"{os.path.basename(file)}:{frame.f_lineno}")
            above += not file.startswith(f"{SOURCE}/storage/")
    return tuple(lines)


class Folder:
    def __init__(self, folder, faults, patch):
        self.root, self.copy = folder / "place", folder / "copy"
        self.url = str(self.root)

        def failing(name, call):
            def wrapper(path=".", *arguments, **keywords):
                ours = faults.armed and (name == "fsync" or self.url in f"{path}{arguments[:1]}")
                if ours and faults.strikes(name, caller()):
                    raise OSError(errno.EIO, os.strerror(errno.EIO), str(path))
                return call(path, *arguments, **keywords)

            return wrapper

        patch.setattr(builtins, "open", failing("open", open))
        for name in SYSTEM_CALLS.split():
            patch.setattr(os, name, failing(name, getattr(os, name)))

    def put(self, name, texts):
        write_jsonl(self.root / name, texts)

    def files(self):
        return {
            str(path.relative_to(self.root)): path.readlink() if path.is_symlink() else path.read_bytes()
            for path in self.root.rglob("*")
            if path.is_symlink() or path.is_file()
        }

    def remember(self):
        shutil.copytree(self.root, self.copy, symlinks=True)

    def restore(self):
        shutil.rmtree(self.root)
        shutil.copytree(self.copy, self.root, symlinks=True)


class Bucket:
    def __init__(self, s3, faults, patch):
        from moto.s3.models import s3_backends

        self.fs, name = s3.fs, uuid.uuid4().hex
        self.url = f"s3://{name}"
        s3.intercept = lambda method, path: None
        s3.fs.call_s3("create_bucket", Bucket=name)
        (self.backend,) = (one for account in s3_backends.values() for one in account.values())
        self.name, wait, request = name, asyn.sync, AioBaseClient._make_api_call

        # Requests are made in another thread, so the caller is noted on the way there.
        def noting(*arguments, **keywords):
            faults.caller = caller()
            return wait(*arguments, **keywords)

        # Above botocore's own retries, which would hide a single failure.
        async def failing(client, operation, parameters):
            if faults.strikes(operation, faults.caller):
                raise ClientError({"Error": {"Code": "ServiceUnavailable", "Message": "Later"}}, operation)
            return await request(client, operation, parameters)

        patch.setattr(asyn, "sync", noting)
        patch.setattr(AioBaseClient, "_make_api_call", failing)

    def put(self, name, texts):
        self.fs.pipe_file(
            f"{self.url}/{name}", "".join(json.dumps({"text": t}) + "\n" for t in texts).encode()
        )

    def files(self):
        return {name: key.value for name, key in self.backend.get_bucket(self.name).keys.items()}

    def remember(self):
        self.objects = self.files()

    def restore(self):
        for name in list(self.backend.get_bucket(self.name).keys):
            self.backend.delete_object(self.name, name)
        for name, content in self.objects.items():
            self.backend.put_object(self.name, name, content)


def interrupt(event):
    if event.event == "step" and event.step == 3:
        raise KeyboardInterrupt


def state(place):
    """Every file's content, but for those that hold times. A failure may leave locks, drafts and its own entry."""
    timed = ("run.json", "metrics.jsonl", ".pt", "checked.json", "fingerprints.json")
    timed += ("promotions.json", "report.html")
    return {
        name: None if name.endswith(timed) else content
        for name, content in place.files().items()
        if not re.search(r"/\.locks/|/journal/|/\.?scratch/", name)
    }


@pytest.mark.parametrize("command", ["prepare", "train", "decide", "gc"])
@pytest.mark.parametrize("kind", ["folder", "bucket"])
def test_one_failed_call_loses_nothing(request, tmp_path, monkeypatch, kind, command):
    faults = Faults()
    if kind == "folder":
        place = Folder(tmp_path, faults, monkeypatch)
    else:
        place = Bucket(request.getfixturevalue("s3"), faults, monkeypatch)
        # The journal and the report would nearly double this test's time. The folder's turn covers them.
        monkeypatch.setattr("lmcore.report.recording.Recorder._save", lambda recorder: False)
    monkeypatch.setattr(retrying, "PAUSES_SECONDS", ())  # so that the error gets as far as it can
    monkeypatch.setattr(metrics, "plot", lambda rows: b"")  # which takes longer than all else
    output = f"{place.url}/out"
    recipe = write_recipe(
        tmp_path,
        output=output,
        sources={"docs": {"path": f"{place.url}/data"}},
        split={"validation": 0.2},
        model={"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1},
        train={"steps": 4, "seq_length": 8, "batch_size": 1, "checkpoint_every": 2, "eval_tokens": 8},
        workers=1,
    )

    # Four versions: one pinned, one that an interrupted run needs, one that nothing needs, and the current one.
    made = []
    for night in range(4):
        place.put("data/a.jsonl", sentences(12, night))
        made.append(prepare(recipe, "keep_versions=4")["id"])
        if night == 0:
            versions.set_pin(open_store(output), None, True)
        if night == 1:
            with pytest.raises(KeyboardInterrupt):
                train_recipe(load_recipe(recipe), interrupt)
    place.put("data/a.jsonl", sentences(12, 4))
    if command == "decide":  # on a run that has a model to be compared with, and an older one to free
        train_recipe(load_recipe(recipe, overrides=["promote=always"]))
        train_recipe(load_recipe(recipe, overrides=["promote=never", "train.seed=1"]))
        launch.train_recipe(load_recipe(recipe, overrides=["optimizer.lr=0.01"]))
    place.remember()
    (last,) = all_runs(open_store(output))[-1:]

    def train():
        if not last.reloaded().finished:
            run, start = launch.train_recipe(load_recipe(recipe))
            assert run.record.dataset == made[1]
            assert start.resumed_from in (2, 4)

    def decide():
        assert train_recipe(load_recipe(recipe, overrides=["optimizer.lr=0.01", "keep_runs=1"]))["promoted"]

    run = {
        "prepare": lambda: prepare(recipe, "keep_versions=1"),
        "train": train,
        "decide": decide,
        "gc": lambda: collect(output, 1, False),
    }[command]
    place.restore()
    faults.run(run)
    choices, clean, current = faults.choices(), state(place), Dataset.open(output).id
    kept = versions.history(open_store(output))
    assert {made[0], made[1], current} <= set(kept) and (made[2] in kept) == (command in ("train", "decide"))
    assert [find_problems(Dataset.open(output, version)) for version in kept] == [[]] * len(kept)

    struck = 0
    for chosen in choices:
        place.restore()
        try:
            try:
                faults.run(run, chosen)
            except Exception as error:
                assert is_transient(error), "the error should be one that is tried again"
                assert Dataset.open(output).id in (made[3], current)
                run()
            assert state(place) == clean
        except BaseException as error:
            error.add_note(f"After a failure of {chosen}")
            raise
        struck += faults.failed
    print(f"{kind}, {command}: {struck} of {len(choices)} calls failed in turn")
    assert struck > 0.9 * len(choices) > 10
