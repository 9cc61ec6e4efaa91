"""Helpers that tests share."""

import base64
import json
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import pyarrow.parquet as pq
from PIL import Image

from lmcore.cleaning.leaks import write_index
from lmcore.cleaning.merging import write_merge
from lmcore.cleaning.parts import filter_part, sign_part
from lmcore.dataset import vocabulary
from lmcore.documents.loading import load_unit
from lmcore.preparation.build import Build
from lmcore.preparation.samples import write_samples
from lmcore.preparation.shards import write_shard
from lmcore.preparation.tables import load_table
from lmcore.recipe import load_recipe
from lmcore.sources.fingerprints import fingerprint_files
from lmcore.storage.integrity import sum_files
from lmcore.training import launch
from lmcore.vision.media import write_media

LMCORE = str(Path(sys.executable).with_name("lmcore"))

TINY_MODEL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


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


def prepare(recipe_file, *overrides, rebuild_vocab=False):
    """The prepare flow's steps, without Prefect."""
    recipe = load_recipe(recipe_file, overrides=overrides)
    with Build.start(recipe, rebuild_vocab) as build, ThreadPoolExecutor(recipe.worker_count) as pool:

        def run(work, jobs, take):
            for job, result in zip(jobs, pool.map(work, jobs), strict=True):
                take(job, result)

        text, vision = build.text, build.vision
        run(sum_files, build.checksum_jobs(), build.integrity.add)
        run(fingerprint_files, build.fingerprint_jobs(), build.fingerprints.add)
        run(load_table, vision.table_jobs(), vision.add_table)
        run(fingerprint_files, vision.media_fingerprint_jobs(), build.fingerprints.add)
        build.fingerprints.save()
        run(load_unit, text.load_jobs(), text.add_loaded)
        run(write_index, build.cleaning.index_jobs(), build.cleaning.add_index)
        run(filter_part, build.cleaning.filter_jobs(text.parts), build.cleaning.add_filtered)
        run(sign_part, build.cleaning.sign_jobs(text.parts), build.cleaning.add_signed)
        run(write_media, vision.media_jobs(), vision.add_media)
        run(write_merge, build.cleaning.merge_jobs(text.parts, vision.selections), build.cleaning.add_merged)
        text.settle_selections()
        run(vocabulary.build, build.vocabulary_jobs(), build.add_vocabulary)
        run(write_shard, build.shard_jobs(), text.add_shard)
        run(write_samples, build.sample_jobs(), vision.add_samples)
        return build.publish() | {"export": build.export()}


def train_recipe(recipe, *listener):
    """Train, and return what --json would print under `training`."""
    return launch.train_recipe(recipe, *listener).model_dump()


def sentences(count, start=0):
    return [f"Document {n} says that {n} and {n + 1} make {2 * n + 1}." for n in range(start, start + count)]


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
