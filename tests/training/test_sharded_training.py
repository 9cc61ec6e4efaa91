"""`train.sharding: full`, in real processes that meet on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lmcore.base.errors import InputError
from lmcore.recipe import load_recipe
from lmcore.runs.events import NoteEvent
from lmcore.runs.freeing import free
from lmcore.runs.run import all_runs
from lmcore.storage.opening import open_store

from support import prepare, sentences, train_recipe, write_jsonl, write_recipe, write_rows

SHARDED = "train.sharding=full"


@pytest.fixture
def train(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(40))
    # A held-out text that training only makes less likely, so that the best step is not the last.
    write_jsonl(tmp_path / "held/a.jsonl", ["z" * 160])
    settings = {"steps": 9, "seq_length": 24, "batch_size": 5, "micro_batch_size": 1, "device": "cpu"}
    recipe = write_recipe(
        tmp_path,
        sources={"docs": {"path": "data"}, "held": {"path": "held", "split": "validation"}},
        split={"validation": 0},
        model={"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2},
        train=settings | {"checkpoint_every": 2, "keep_checkpoints": 4, "eval_every": 3},
        optimizer={"lr": 0.01},
        promote="never",
    )

    def train(*overrides, output="out"):
        overrides, events = [*overrides, f"output={output}"], []
        prepare(recipe, *overrides)
        result = train_recipe(load_recipe(recipe, overrides=overrides), events.append)
        return result | {"notes": [event.text for event in events if isinstance(event, NoteEvent)]}

    return train


def rewind(result, step):
    """Leave a run as a kill after that step's checkpoint would have."""
    shutil.rmtree(Path(result["path"], "model"))
    for path in Path(result["path"], "checkpoints").iterdir():
        if int(path.name[5:13]) > step:
            path.unlink()


def assert_same_run(ours, theirs, file="model.safetensors", tolerance=1e-4):
    def metrics(result):
        rows = map(json.loads, Path(result["path"], "metrics.jsonl").read_text().splitlines())
        return [row.get(key, 0) for row in rows for key in ("loss", "grad_norm", "validation_loss")]

    assert metrics(ours) == pytest.approx(metrics(theirs), abs=tolerance)
    for folder in {"model", Path(theirs["model"]).name}:
        weights = (load_file(Path(result["path"], folder, file)) for result in (ours, theirs))
        torch.testing.assert_close(*weights, rtol=0, atol=2 * tolerance)


def test_muon_in_three_processes_matches_one_and_resumes_on_any_number(train):
    # Three divides neither the batch, the validation batches, nor the rows of any weight.
    muon = "optimizer.type=muon"
    one, three = train(muon, output="one"), train(muon, SHARDED, "train.processes=3")
    assert (three["id"], Path(three["model"]).name) == (one["id"], "best")
    assert_same_run(three, one)
    folder = Path(three["path"], "checkpoints")
    assert sorted({int(path.name[5:13]) for path in folder.iterdir()}) == [3, 4, 6, 8, 9]
    whole = Path(one["path"], "checkpoints/step-00000009.pt").stat().st_size
    sizes = [path.stat().st_size for path in folder.glob("step-00000009.*")]
    assert len(sizes) == 4
    assert max(sizes) < 0.45 * whole

    rewind(three, 6)
    part = folder / "step-00000006.part-2-of-3.pt"
    content = bytearray(part.read_bytes())
    content[len(content) // 2] ^= 1
    part.write_bytes(content)
    two = train(muon, SHARDED, "train.processes=2")
    assert two["resumed_from"] == 4
    assert "The checkpoint of step 6 is damaged, so it is passed over." in two["notes"]
    assert_same_run(two, one)

    rewind(two, 8)
    alone = train(muon)
    assert alone["resumed_from"] == 8
    assert_same_run(alone, one)
    (run,) = all_runs(open_store(Path(alone["path"]).parents[1]))
    free(run)
    assert not list(folder.glob("*"))


def test_chats_and_experts_in_bfloat16_resume_bit_for_bit(train, tmp_path):
    # With chats among the text, the two processes have different numbers of micro-batches.
    turns = [{"role": "user", "content": "Document"}, {"role": "assistant", "content": "says that"}]
    write_rows(tmp_path / "chats.jsonl", [{"messages": turns * (1 + n % 3)} for n in range(40)])
    settings = [
        "sources.chats={path: chats.jsonl, kind: chat}",
        "optimizer.type=muon",
        "train.precision=bfloat16",
    ]
    settings += ["model={type: qwen3_moe, hidden_size: 32, num_hidden_layers: 2, attention_dropout: 0.1}"]
    settings += [SHARDED, "train.processes=2", "train.micro_batch_size=2"]
    first = train(*settings)
    shutil.copytree(first["path"], tmp_path / "unbroken")
    rewind(first, 6)
    resumed = train(*settings)
    assert resumed["resumed_from"] == 6
    assert_same_run(resumed, first | {"path": tmp_path / "unbroken"}, tolerance=0)


def test_two_nodes_resume_a_whole_checkpoint_of_lora_with_the_documented_command(train, tmp_path):
    lora = "train.lora={rank: 3}"
    one, interrupted = train(lora, output="one"), train(lora)
    rewind(interrupted, 4)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    manual = (Path(__file__).parents[2] / "docs/gpus.md").read_text()
    command = manual[manual.index("torchrun --nnodes") :].partition("```")[0].replace("\\\n", "")
    for old, new in {"node 8": "node 1", "FIRST_MACHINE": "127.0.0.1", "29500": str(port)}.items():
        command = command.replace(old, new)
    nodes = [
        subprocess.Popen(
            [*command.replace("rank 0", f"rank {rank}").split(), lora, SHARDED],
            cwd=tmp_path,
            env=os.environ
            | {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "GLOO_SOCKET_IFNAME": "lo"},
            stdout=subprocess.PIPE,
        )
        for rank in (0, 1)
    ]
    first, second = (node.communicate(timeout=300)[0] for node in nodes)
    assert ([node.returncode for node in nodes], second) == ([0, 0], b"")
    events = [json.loads(line) for line in first.splitlines()]
    assert [event["resumed_from"] for event in events if event["event"] == "start"] == [4]
    assert Path(interrupted["path"], "checkpoints/step-00000009.part-2-of-2.pt").exists()
    assert_same_run(interrupted, one)
    assert_same_run(interrupted, one, "adapter/adapter_model.safetensors")


@pytest.mark.parametrize(
    "override", ["optimizer.type=adafactor", "sources.docs.kind=pairs", "vision.path=pictures"]
)
def test_what_cannot_be_sharded_is_refused_when_the_recipe_is_read(tmp_path, override):
    with pytest.raises(InputError, match=r"train\.sharding is for text and chats"):
        load_recipe(write_recipe(tmp_path), overrides=[SHARDED, override])
