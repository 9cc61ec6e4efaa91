"""Record what this lmcore stores, for later releases to open: python tests/released/make.py NAME.tar.gz

The archive holds inputs, recipes, their outputs and `expected.json`. Run it once for each release that changes a
stored format, and never make an existing archive again.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

import s3fs
from moto.server import ThreadedMotoServer

sys.path.insert(0, str(Path(__file__).parents[1]))

from lmcore import Dataset
from lmcore.commands.demo.drawing import draw_table
from lmcore.dataset import versions
from lmcore.models.generate import Sampler
from lmcore.recipe import load_recipe
from lmcore.storage.opening import open_store
from lmcore.training.launch import train_recipe

from support import prepare, sentences, write_jsonl, write_recipe

MODEL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TRAIN = {"steps": 8, "seq_length": 16, "batch_size": 2, "checkpoint_every": 4, "keep_checkpoints": 1}


def interrupt(event):
    if event.event == "step" and event.step == 5:
        raise KeyboardInterrupt


def describe(output, version=None):
    dataset = Dataset.open(output, version)
    return {"id": dataset.id, "documents": list(dataset.documents())}


def make_text(folder, name, output):
    """A pinned version with a finished run, and a newer version with an interrupted one."""
    write_jsonl(folder / "data/a.jsonl", [*sentences(60), "", sentences(1)[0]])
    (folder / "data/b.txt").unlink(missing_ok=True)
    keys = {"split": {"validation": 0.2}, "clean": {"dedup": "exact"}, "model": MODEL, "train": TRAIN}
    recipe = write_recipe(folder, name, output=output, **keys)
    output = load_recipe(recipe).output
    pinned = prepare(recipe)["id"]
    versions.set_pin(open_store(output), None, True)
    finished = train_recipe(load_recipe(recipe))
    (folder / "data/b.txt").write_text("A file that came a day later.\n")
    prepare(recipe)
    with suppress(KeyboardInterrupt):
        train_recipe(load_recipe(recipe), interrupt)
    return {
        "pinned": describe(output, pinned),
        "current": describe(output),
        "finished": finished["id"],
        "completion": Sampler(output, 8, 0).complete("Doc"),
    }


def make_vision(folder):
    draw_table(folder / "shapes.jsonl", pictures=8, clips=2)
    vision = {"path": "shapes.jsonl", "size": 32, "groups": 1}
    recipe = write_recipe(
        folder, "vision", output="vision", sources={}, vision=vision, split={"validation": 0.3}
    )
    id = prepare(recipe)["id"]
    (batch,) = Dataset.open(folder / "vision").vision_batches(16, seed=None)
    return {"id": id, "input_ids": batch["input_ids"].tolist(), "pixels": batch["pixel_values"].sum().item()}


def make_bucket(folder):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        AWS_ACCESS_KEY_ID="dummy-key-id",
        AWS_SECRET_ACCESS_KEY="dummy-secret-key",
        AWS_EC2_METADATA_DISABLED="true",
    )
    s3 = s3fs.S3FileSystem(use_listings_cache=False)
    s3.call_s3("create_bucket", Bucket="released")
    expected = make_text(folder, "bucket", "s3://released/out")
    s3.get("released/out", str(folder / "bucket"), recursive=True)
    server.stop()
    return expected


def loss_when_resumed(folder):
    shutil.copytree(folder / "text", folder / "copy", symlinks=True)
    result = train_recipe(load_recipe(folder / "text.yaml", overrides=["output=copy"]))
    shutil.rmtree(folder / "copy")
    return {"id": result["id"], "validation_loss": result["validation_loss"]}


def anonymous(member):
    """Leave out what names the machine: locks, the cache's list of input files, and the owners of files."""
    if member.name.endswith((".locks", "fingerprints.json")):
        return None
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def main(archive):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        expected = {"text": make_text(folder, "text", "text"), "vision": make_vision(folder)}
        expected |= {"bucket": make_bucket(folder), "resumed": loss_when_resumed(folder)}
        (folder / "expected.json").write_text(json.dumps(expected))
        with tarfile.open(archive, "x:gz") as tar:
            tar.add(folder, ".", filter=anonymous)


if __name__ == "__main__":
    main(sys.argv[1])
