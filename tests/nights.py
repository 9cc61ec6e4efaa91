"""A recipe that trains a tiny model on Shakespeare's speeches, night after night."""

import json
import random
from pathlib import Path

import pytest

from lmcore.recipe import load_recipe
from lmcore.runs.events import NoteEvent, StepEvent

from support import TINY_MODEL, prepare, train_recipe, write_jsonl, write_recipe


class Killed(BaseException):
    pass


class Nights:
    def __init__(self, folder, speeches):
        self.folder, self.speeches, self.output = folder, speeches, folder / "out"
        self.files, self.notes = 0, []
        self.add(300)
        self.recipe = write_recipe(
            folder,
            model=TINY_MODEL,
            tokenizer={"type": "char", "keep": True},
            split={"validation": 0.1},
            optimizer={"lr": 0.01},
            train={
                "steps": 20,
                "seq_length": 32,
                "batch_size": 16,
                "checkpoint_every": 5,
                "init_from": "latest",
            },
        )

    def add(self, count=40, texts=None):
        """Add a file of speeches, and return its path."""
        self.files += 1
        texts = texts or [self.speeches.pop() for _ in range(count)]
        return write_jsonl(self.folder / f"data/{self.files:02}.jsonl", texts)

    def run(self, *overrides, new=40, killed_at=None):
        def watch(event):
            if isinstance(event, NoteEvent):
                self.notes.append(event.text)
            if isinstance(event, StepEvent) and event.step == killed_at:
                raise Killed

        if new:
            self.add(new)
        overrides = [f"output={self.output}", *overrides]
        self.dataset = prepare(self.recipe, *overrides)
        try:
            return train_recipe(load_recipe(self.recipe, overrides=overrides), watch)
        except Killed:
            return None

    @property
    def model(self):
        """The run that the link points to."""
        return (self.output / "model").resolve().parent.name

    def record(self, result):
        return json.loads(Path(result["path"], "run.json").read_text())


@pytest.fixture(name="nights")
def nights_fixture(tmp_path, shared, monkeypatch):
    # Plotting takes longer than these runs.
    monkeypatch.setattr("lmcore.training.metrics.plot", lambda rows: b"")
    speeches = (shared / "data/shakespeare/input.txt").read_text().split("\n\n")
    speeches = sorted({speech for speech in speeches if 80 < len(speech) < 300})
    random.Random(0).shuffle(speeches)
    return Nights(tmp_path, speeches)
