import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from lmcore import Dataset
from lmcore.base.errors import InputError
from lmcore.chat.turns import IGNORED
from lmcore.commands.trace import trace
from lmcore.recipe import load_recipe
from lmcore.runs.choosing import next_run
from lmcore.storage.opening import open_store
from lmcore.training.assembling import build_trainer
from lmcore.training.data import TokenBatch
from lmcore.training.loop import prefetched
from lmcore.training.process_group import ProcessGroup

from support import TINY_MODEL, prepare, sentences, train_recipe, write_jsonl, write_picture, write_recipe


@pytest.fixture
def recipe(tmp_path):
    write_jsonl(tmp_path / "a/1.jsonl", sentences(60))
    write_jsonl(tmp_path / "b/1.jsonl", [f"床前明月光 {n}" for n in range(60)])
    train = {"steps": 3, "seq_length": 64, "batch_size": 4, "device": "cpu"}
    sources = {"a": {"path": "a", "weight": 1}, "b": {"path": "b", "weight": 1}}
    file = write_recipe(
        tmp_path,
        sources=sources,
        tokenizer={"type": "char"},
        model=TINY_MODEL,
        train=train,
        split={"validation": 0.2},
    )

    def load(*overrides):
        prepare(file, *overrides)
        return load_recipe(file, overrides=overrides)

    return load


def trainer_for(recipe):
    run = next_run(open_store(recipe.output), Dataset.open(recipe.output).id, {})
    return build_trainer(recipe, run, ProcessGroup(torch.device("cpu")), print)[0]


@pytest.mark.parametrize("kind", ["qwen3", "llama", "gpt2", "qwen3_vl"])
def test_changing_a_packed_document_leaves_its_neighbours_logits(recipe, kind):
    trainer = trainer_for(recipe(f"model.type={kind}"))
    inputs = trainer.micro_batches(1)[0].inputs
    first_document = (inputs["position_ids"].reshape(-1, 4, 64)[0] == 0).cumsum(1) == 1
    changed = inputs | {"input_ids": inputs["input_ids"].masked_fill(first_document, 5)}
    before, after = (
        trainer.model.eval()(**arguments, use_cache=False).logits for arguments in (inputs, changed)
    )
    assert not first_document.all()
    assert torch.equal(before[~first_document], after[~first_document])
    assert not torch.equal(before[first_document], after[first_document])


def test_a_model_that_sees_later_tokens_of_its_own_document_is_refused(recipe):
    with pytest.raises(InputError, match="see later ones"):
        train_recipe(recipe("model.type=bert", "model.is_decoder=false"))


@pytest.mark.parametrize("kind", ["bloom", "mamba"])
def test_a_model_that_leaks_is_refused_unless_allowed(recipe, kind):
    with pytest.raises(InputError, match="isolate_documents: false"):
        train_recipe(recipe(f"model.type={kind}"))
    assert (
        train_recipe(recipe(f"model.type={kind}", "train.isolate_documents=false", "train.steps=1"))["loss"]
        > 0
    )


def test_micro_batches_of_1_and_9_tokens_give_the_joint_gradient(recipe):
    trainer = trainer_for(recipe("train.batch_size=2"))
    ((inputs, targets, _),) = trainer.micro_batches(1)
    targets[0, 1:], targets[1, 9:] = IGNORED, IGNORED
    trainer.backward(
        [
            TokenBatch({name: rows[n : n + 1] for name, rows in inputs.items()}, targets[n : n + 1])
            for n in (0, 1)
        ],
        10,
    )
    logits = trainer.model(**inputs, use_cache=False).logits
    joint = torch.autograd.grad(
        torch.nn.functional.cross_entropy(logits.mT, targets), list(trainer.model.parameters())
    )
    torch.testing.assert_close(tuple(parameter.grad for parameter in trainer.model.parameters()), joint)


def test_metrics_for_each_source_a_plot_and_tensorboard(recipe, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = train_recipe(recipe("train.tensorboard=true", "train.precision=bfloat16"))
    last = json.loads(Path(result["path"], "metrics.jsonl").read_text().splitlines()[-1])
    assert {"loss", "lr", "grad_norm", "tokens_per_second"} <= last.keys()
    dataset = Dataset.open(tmp_path / "out")
    for source, figures in last["validation"].items():
        texts = list(dataset.documents("validation", source))
        tokens_a_byte = sum(len(text) + 1 for text in texts) / len("".join(texts).encode())
        assert figures["bits_per_byte"] == pytest.approx(figures["loss"] / math.log(2) * tokens_a_byte)
        assert result["epochs"][source] == pytest.approx(
            3 * 4 * 64 / 2 / dataset.manifest.token_count("train", source), abs=1e-3
        )
    assert list(last["validation"]) == ["a", "b"]
    assert Path(result["path"], "metrics.png").read_bytes().startswith(b"\x89PNG")
    board = EventAccumulator(f"{result['path']}/tensorboard").Reload()
    assert [event.step for event in board.Scalars("loss")] == [1, 2, 3]


def test_trace_names_the_lines_that_are_really_in_the_batch(recipe, tmp_path):
    settings = recipe("train.steps=30", "train.seed=4")
    train_recipe(settings)
    trainer = trainer_for(settings)
    for step in (1, 30):
        ((inputs, targets, _),) = trainer.micro_batches(step)
        documents = trace(str(tmp_path / "out"), step).documents
        for sequence, ids in enumerate(torch.cat([inputs["input_ids"], targets[:, -1:]], 1)):
            parts = [document for document in documents if document.sequence == sequence]
            assert "".join(part.text for part in parts) == trainer.batches.dataset.tokenizer.decode(
                ids, False
            )
            for part in parts:
                line = (tmp_path / part.source / part.path).read_text().splitlines()[part.line - 1]
                assert part.text.removesuffix("<|endoftext|>") in line
    with pytest.raises(InputError, match="steps 1 to 30"):
        trace(str(tmp_path / "out"), 31)


def test_distilgpt2_fine_tunes_with_lora(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(40))
    train = {
        "steps": 4,
        "seq_length": 32,
        "batch_size": 2,
        "lora": {"rank": 4},
        "gradient_checkpointing": True,
    }
    keys = {"model": {"path": "distilbert/distilgpt2"}, "tokenizer": None, "optimizer": {"lr": 3e-3}}
    file = write_recipe(tmp_path, train=train, split={"validation": 0.1}, **keys)
    prepare(file)
    with pytest.raises(InputError, match="at most 1024"):
        train_recipe(load_recipe(file, overrides=["train.seq_length=2048"]))
    result = train_recipe(load_recipe(file))
    before = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").state_dict()
    after = transformers.AutoModelForCausalLM.from_pretrained(result["model"]).state_dict()
    changed = {name.split(".", 3)[-1] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"attn.c_attn.weight", "attn.c_proj.weight", "mlp.c_fc.weight", "mlp.c_proj.weight"}
    assert max(path.stat().st_size for path in Path(result["path"], "checkpoints").iterdir()) < 10e6
    assert Path(result["model"], "adapter/adapter_model.safetensors").exists()


@pytest.mark.parametrize(
    "how", [["train.lora=true"], ["train.gradient_checkpointing=true", "train.processes=2"]]
)
def test_qwen3_vl_fine_tunes_with_its_vision_tower_frozen(recipe, tmp_path, how):
    for number in range(9):
        write_picture(tmp_path / f"pictures/{number}.png", number).with_suffix(".txt").write_text("a picture")
    vision = ["vision.path=pictures", "vision.size=32"]
    base = train_recipe(recipe(*vision))["model"]
    tuned = train_recipe(
        recipe(*vision, f"model.path={base}", "train.freeze=vision", "optimizer.lr=0.01", *how)
    )["model"]
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (base, tuned))
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed and all("language_model" in name for name in changed)
    with pytest.raises(InputError, match="no module 'tower'"):
        trainer_for(recipe(*vision, "train.freeze=tower"))


def test_prefetching_keeps_the_order():
    def make(step):
        return [TokenBatch({}, torch.zeros(1, step, dtype=torch.long))]

    assert [targets for _, targets in prefetched(make, range(3, 7), torch.device("meta"))] == [3, 4, 5, 6]


def test_400_steps_on_shakespeare_beat_nanogpts_2000(tmp_path, shared):
    file = Path(__file__).parents[2] / "recipes/shakespeare.yaml"
    overrides = [f"sources.plays.path={shared}/data/shakespeare", f"output={tmp_path}/out", "train.steps=400"]
    assert prepare(file, *overrides)["tokens"]["validation"] == pytest.approx(111_540, abs=50)
    result = train_recipe(load_recipe(file, overrides=overrides))
    assert result["parameters"] <= 850_000
    assert result["validation_loss"] < 1.88


def test_a_range_of_layers_is_numbers_not_digits(recipe):
    model = trainer_for(recipe("model.num_hidden_layers=13", "train.freeze=layers.[2-11]")).model
    assert [n for n, layer in enumerate(model.model.layers) if layer.mlp.up_proj.weight.requires_grad] == [
        0,
        1,
        12,
    ]


def test_a_mixture_of_experts_gets_its_balancing_loss(recipe):
    losses = []
    for weight in (0.0, 1.0):
        trainer = trainer_for(recipe("model.type=qwen3_moe", f"model.router_aux_loss_coef={weight}"))
        losses.append(trainer.backward(trainer.micro_batches(1), 4 * 64))
    assert losses[1] > losses[0] + 0.9
