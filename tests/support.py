"""Helpers that tests share."""

import base64
import html
import json
import re
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import av
import pyarrow.parquet as pq
from PIL import Image

import lmcore
from lmcore import Dataset
from lmcore.commands import plan as planning
from lmcore.commands.train import train_and_decide
from lmcore.dataset.dropped import dropped_examples

LMCORE = str(Path(sys.executable).with_name("lmcore"))

TINY_MODEL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
PROSE = (
    "The river rises in the hills and runs down to a wide valley.\n"
    "Farmers have worked that land with care for many centuries.\n"
    "Their barley goes by barge toward the markets of the coast.\n"
    "In winter, floods cover every field along both banks.\n"
    "Nobody minds much, because silt makes next year's harvest better."
)


def write_jsonl(path, texts, field="text"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({field: text}, ensure_ascii=False) + "\n" for text in texts))
    return path


def write_recipe(folder, name="recipe", **keys):
    """By default it reads folder/data into folder/out, with a character vocabulary."""
    recipe = {"output": "out", "sources": {"docs": {"path": "data"}}, "tokenizer": {"type": "char"}} | keys
    path = Path(folder) / f"{name}.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(recipe, default=str, ensure_ascii=False))
    return path


def prepare(recipe, *overrides, rebuild_vocab=False):
    """Prepare without Prefect, and return what --json would print under `dataset`, with the export beside it."""
    result = lmcore.prepare(recipe, overrides=overrides, rebuild_vocab=rebuild_vocab)
    return result["dataset"] | {"export": result["export"]}


def plan(recipe, rebuild_vocab=False):
    return planning.plan(recipe, rebuild_vocab).model_dump()


def examples_of(folder, reason):
    return [example.model_dump() for example in dropped_examples(Dataset.open(folder / "out"), reason)]


def record_jobs(monkeypatch, kind):
    """Return a list that gets the label of each job of this kind that runs."""
    labels, run = [], kind.run
    monkeypatch.setattr(kind, "run", lambda job, store: labels.append(job.label) or run(job, store))
    return labels


def train_recipe(recipe, *listener):
    """Train, score and decide, and return what --json would print under `training`."""
    return train_and_decide(recipe, *listener).model_dump()


def sentences(count, start=0):
    return [f"Document {n} says that {n} and {n + 1} make {2 * n + 1}." for n in range(start, start + count)]


def words_of(page):
    """Return what a page of HTML says, on one line."""
    return " ".join(html.unescape(re.sub(r"(?s)<(style|svg).*?</\1>|<[^>]*>", "", page)).split())


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


def api(environment, route, body=None):
    """Ask the Prefect server that `environment` points to."""
    headers = {
        "Authorization": "Basic "
        + base64.b64encode(environment["PREFECT_API_AUTH_STRING"].encode()).decode(),
        "Content-Type": "application/json",
    }
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(f"{environment['PREFECT_API_URL']}/{route}", data, headers)
    for _ in range(100):
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                request, timeout=60
            ) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            if error.code != 503:  # SQLite was busy; Prefect's own client tries again too
                raise
            time.sleep(0.1)
    raise AssertionError(f"{route} stayed busy")


def write_clip(path, frames, rate=10, codec="h264", turn=None):
    with av.open(str(path), "w") as container:
        stream = None
        for frame in frames:
            if stream is None:
                stream = container.add_stream(codec, rate=rate, options={"g": "25", "preset": "veryfast"})
                stream.height, stream.width = frame.shape[:2]
                if turn:
                    stream.set_display_rotation(turn[0], hflip=turn[1])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())


def write_picture(path, number):
    """Each number gives another picture."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (40, 40), (number % 256, number // 256, 0)).save(path, "PNG")
    return path


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def rows_of(output):
    """All that a version holds, for comparing two."""
    files = sorted((output / "dataset").rglob("*.parquet"))
    return [(str(file.relative_to(output)), pq.read_table(file).to_pylist()) for file in files]


def prepare_folder(folder, files, source=(), **keys):
    """Write files into folder/data and prepare them, all for training."""
    write_files(folder / "data", files)
    sources = {"docs": {"path": "data", **dict(source)}}
    return prepare(write_recipe(folder, **{"sources": sources, "split": {"validation": 0}} | keys))


def texts_by_path(folder):
    dataset = Dataset.open(folder / "out")
    return {row["path"]: text for row, text in zip(dataset.rows(), dataset.documents(), strict=True)}


def why_passed_over(summary, folder):
    return {path.removeprefix(f"{folder}/data/"): why for path, why in summary["passed_over_because"].items()}


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
