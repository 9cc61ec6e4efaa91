"""Training on chats, and talking to the result."""

import pytest
import torch
import transformers

from lmcore import Dataset
from lmcore.base.errors import InputError
from lmcore.commands.trace import trace
from lmcore.evaluation.held_out import HeldOut
from lmcore.evaluation.near_copies import without_near_copies
from lmcore.models.chatting import Conversation
from lmcore.models.generate import Sampler
from lmcore.recipe import load_recipe
from lmcore.runs.settings import TrainSettings
from lmcore.training.attention import use_own_attention
from lmcore.training.data import TokenBatches
from lmcore.training.loss import NextTokenLoss
from lmcore.training.order import Order

from support import TINY_MODEL, prepare, sentences, train_recipe, write_jsonl, write_recipe, write_rows

FACTS = {"Colour of a plum?": "It is purple.", "Legs of a crab?": "Ten of them.", "Taste of salt?": "Salty."}


def recipe_for(folder, with_text=False, **keys):
    rows = [{"prompt": f"{n}. {q}", "completion": a} for n in range(20) for q, a in FACTS.items()]
    write_rows(folder / "chats.jsonl", rows)
    sources = {"talk": {"path": "chats.jsonl", "kind": "chat"}}
    if with_text:
        write_jsonl(folder / "text.jsonl", sentences(200))
        sources = {"talk": sources["talk"] | {"weight": 0.25}, "text": {"path": "text.jsonl"}}
    settings = {
        "sources": sources,
        "tokenizer": {"type": "bpe", "vocab_size": 320},
        "split": {"validation": 0.15},
        "model": {"type": "qwen3", **TINY_MODEL},
        "optimizer": {"type": "adamw", "lr": 1e-2},
        "train": {"steps": 150, "batch_size": 8, "seq_length": 32},
    }
    path = write_recipe(folder, **settings | keys)
    prepare(path)
    return load_recipe(path)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    recipe = recipe_for(tmp_path_factory.mktemp("chat"))
    return recipe, train_recipe(recipe)


def test_the_model_answers_and_stops(trained):
    recipe, result = trained
    pieces = []
    assert Conversation(Sampler(recipe.output)).answer("3. Legs of a crab?", pieces.append) == "Ten of them."
    assert len(pieces) > 1
    with pytest.raises(InputError, match="not valid UTF-8"):
        Conversation(Sampler(recipe.output)).answer("caf\udce9")
    pipeline = transformers.pipeline("text-generation", result["model"], do_sample=False, max_new_tokens=40)
    (reply,) = pipeline([{"role": "user", "content": "3. Colour of a plum?"}])
    assert reply["generated_text"][-1]["content"] == "It is purple."


def test_the_chat_command_answers_each_question(trained, lmcore):
    output = trained[0].output
    assert lmcore("chat", output, "--prompt", "3. Taste of salt?").stdout == "Salty.\n"
    printed = lmcore("chat", output, "--prompt", "3. Taste of salt?", "--json")
    assert (printed["text"], len(printed["messages"])) == ("Salty.", 2)


def test_held_out_answers_are_scored_and_a_worse_model_is_not_promoted(trained):
    recipe, result = trained
    assert result["evaluation"]["after"]["bits_per_byte"] < 0.5
    worse = train_recipe(load_recipe(recipe.file, overrides=["train.steps=2"]))
    assert worse["evaluation"]["after"]["bits_per_byte"] > 1
    assert Sampler(recipe.output).folder == Sampler(result["model"]).folder


def test_trace_names_the_lines_of_a_step(trained):
    recipe, result = trained
    documents = trace(recipe.output, 1, result["id"]).documents
    assert len(documents) == 8
    assert all(one.text == list(FACTS.values())[(one.line - 1) % 3] for one in documents)


def tiny_model(dataset, kind="qwen3", **config):
    sizes = {
        **TINY_MODEL,
        "num_key_value_heads": 2,
        "intermediate_size": 32,
        "vocab_size": dataset.tokenizer.vocab_size,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes, initializer_range=0.5, **config)
    return transformers.AutoModelForCausalLM.from_config(config)


def loss_one_by_one(model, reader, numbers):
    """Return the summed loss of some samples, as transformers works it out."""
    total = 0
    for ids, is_answer in (reader.sample(number).encoded for number in numbers):
        inputs = torch.from_numpy(ids)[None]
        labels = inputs.masked_fill(~torch.from_numpy(is_answer), -100)
        total += model(inputs, labels=labels).loss.item() * is_answer.sum()
    return total


@pytest.mark.parametrize(("kind", "config"), [("qwen3", {}), ("mistral", {"sliding_window": 5})])
def test_packed_samples_have_the_loss_that_they_have_alone(trained, kind, config):
    dataset, settings = Dataset.open(trained[0].output), TrainSettings()
    batches, model = TokenBatches(dataset, settings), tiny_model(dataset, kind, **config)
    expected = loss_one_by_one(model, batches.order.chats["talk"], range(8))
    (batch,) = batches.training(0, 8)
    use_own_attention(model)
    assert NextTokenLoss(model, settings, batch)(batch).item() == pytest.approx(expected, 1e-5)


def test_a_weight_is_a_share_of_the_tokens(tmp_path):
    recipe = recipe_for(tmp_path, with_text=True)
    order = Order(Dataset.open(recipe.output), recipe.train)
    _, windows, chats = order.deal(0, 2000)
    tokens = sum(len(order.chats["talk"].sample(number).encoded.ids) for number in chats["talk"])
    assert tokens / (tokens + len(windows) * 32) == pytest.approx(0.25, abs=0.01)
    result = train_recipe(load_recipe(recipe.file, overrides=["train.steps=3"]))
    assert set(result["evaluation"]["after"]["sets"]) == {"talk", "text"}


def test_transformers_trainer_takes_the_examples(tmp_path):
    dataset = Dataset.open(recipe_for(tmp_path, with_text=True).output)
    examples, model = dataset.examples(128), tiny_model(dataset, use_cache=False)
    row = {name: tensor[None] for name, tensor in examples[-1 - len(examples.rows) // 2].items()}
    numbers = examples.rows[-1 - len(examples.rows) // 2]
    packed = model(**row).loss.item() * (row["labels"] != -100).sum().item()
    assert len(numbers) > 1
    assert packed == pytest.approx(loss_one_by_one(model, examples.chats, numbers), 1e-5)
    arguments = transformers.TrainingArguments(
        tmp_path / "trainer", num_train_epochs=1, use_cpu=True, report_to=[]
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=examples)
    assert trainer.train().global_step == -(-len(examples) // 8)


def test_a_vision_model_is_saved_with_the_template_of_its_chats(tmp_path):
    recipe = recipe_for(tmp_path, model={"type": "qwen3_vl"}, train={"steps": 1}, promote="always")
    saved = transformers.AutoTokenizer.from_pretrained(train_recipe(recipe)["model"])
    text = saved.apply_chat_template(
        [{"role": "user", "content": "Hi"}], tools=[{"name": "f"}], tokenize=False
    )
    assert text == '<|im_start|>tools\n{"name": "f"}<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n'
    with_picture = [{"role": "user", "content": [{"type": "image"}]}]
    assert "<|image_pad|>" in saved.apply_chat_template(with_picture, tokenize=False)


def test_answers_that_a_rival_saw_near_copies_of_are_not_scored(tmp_path):
    texts = [" ".join(f"w{n}x{word}" for word in range(60)) for n in range(30)]
    rows = [{"prompt": f"Q{n}{twin}", "completion": text} for n, text in enumerate(texts) for twin in "ab"]
    write_rows(tmp_path / "twins.jsonl", rows)
    keys = {"sources": {"talk": {"path": "twins.jsonl", "kind": "chat"}}, "split": {"validation": 0.3}}
    versions = [
        Dataset.open(recipe_for(tmp_path, clean={"dedup": how}, **keys).output) for how in ("near", "exact")
    ]
    sets = HeldOut(versions[1], [], 10**6).validation()
    assert len(without_near_copies(sets, versions)["talk"]) < len(sets["talk"])
