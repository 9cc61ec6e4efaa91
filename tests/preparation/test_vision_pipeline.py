import base64
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from PIL import Image

from lmcore import Dataset
from lmcore.base.errors import InputError
from lmcore.commands.init.drafting import write_starter
from lmcore.commands.inspection import inspect_samples
from lmcore.export.writing import export_once
from lmcore.models.generate import Sampler
from lmcore.recipe import load_recipe
from lmcore.training.order import Order
from lmcore.vision import VisionEncoder, media

from support import (
    TINY_MODEL,
    plan,
    prepare,
    sentences,
    train_recipe,
    write_clip,
    write_jsonl,
    write_picture,
    write_recipe,
    write_rows,
)

PICTURE = "<|vision_start|><|image_pad|>x1<|vision_end|>"
SYSTEM = "<|im_start|>system\nRepresent the user's input.<|im_end|>\n"


def chat(*turns):
    roles = ("user", "assistant")
    return "".join(f"<|im_start|>{roles[n % 2]}\n{turn}<|im_end|>\n" for n, turn in enumerate(turns))


@pytest.fixture
def project(tmp_path):
    for number in range(3):
        write_picture(tmp_path / f"data/{number}.png", number)

    def make(rows=None, path="data/table.jsonl", keys=(), **vision):
        if rows is not None:
            write_rows(tmp_path / path, rows)
        usual = {
            "sources": None,
            "split": {"validation": 0},
            "model": TINY_MODEL,
            "train": {"steps": 2, "batch_size": 3},
        }
        return write_recipe(tmp_path, vision={"path": path, "size": 32, **vision}, **usual | dict(keys))

    return make


@pytest.fixture
def decoded(monkeypatch):
    names, decode = [], media._decode
    monkeypatch.setattr(
        media,
        "_decode",
        lambda store, item, settings: names.append(item.name) or decode(store, item, settings),
    )
    return names


def samples(folder):
    found = map(dict, inspect_samples(Dataset.open(folder / "out"), 100, folder / "sheet.png"))
    return sorted(found, key=lambda sample: (sample["path"], sample["line"], sample["text"]))


def test_a_table_with_other_column_names(project, tmp_path):
    (tmp_path / "data/t.csv").write_text(
        "File;Q;A;instruction\n0.png;;zero;\n.\\1.png;What?;007;Be brief.\n2.png;;;\n"
    )
    summary = prepare(project(path="data/t.csv", columns={"image": "file", "prompt": "q", "text": "a"}))
    assert summary["vision"] == {
        "samples": 3,
        "train": 3,
        "validation": 0,
        "read": 3,
        "kept": 3,
        "dropped": {},
    }
    assert [(sample["line"], sample["text"], sample["answer"]) for sample in samples(tmp_path)] == [
        (2, SYSTEM + chat(PICTURE, "zero"), "zero<|im_end|>"),
        (3, "<|im_start|>system\nBe brief.<|im_end|>\n" + chat(PICTURE + "What?", "007"), "007<|im_end|>"),
        (4, SYSTEM + chat(PICTURE) + "<|im_start|>assistant\n", ""),
    ]
    assert Image.open(tmp_path / "sheet.png").width > 600


def test_bytes_in_parquet_give_the_same_batch_as_the_encoder(project, tmp_path):
    rows = [{"image": {"bytes": (tmp_path / "data/1.png").read_bytes(), "path": "gone.png"}, "text": "one"}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "t.parquet")
    prepare(project(path="t.parquet", size=64))
    dataset = Dataset.open(tmp_path / "out")
    (batch,) = dataset.vision_batches()
    sample = VisionEncoder(dataset.tokenizer, size=64).image(tmp_path / "data/1.png", answer="one")
    torch.testing.assert_close(batch, sample.model_inputs() | {"labels": sample.labels[None]}, rtol=0, atol=0)


def test_conversations_in_both_styles(project, tmp_path):
    def text(said):
        return {"type": "text", "text": said}

    said = ["<image>\nFirst?", "One.", "And\n<image>", "Two <image>."]
    llava = [{"from": ("human", "gpt")[n % 2], "value": value} for n, value in enumerate(said)]
    contents = [
        [{"type": "image"}, text("First?")],
        "One.",
        [text("And"), {"type": "image", "image": "2.png"}],
        [text(said[3])],
    ]
    messages = [
        {"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)
    ]
    prepare(
        project(
            [
                {"image": ["1.png", "2.png"], "conversations": llava},
                {"images": ["1.png"], "messages": messages},
            ]
        )
    )
    expected = (
        chat(PICTURE + "First?", "One.", "And" + PICTURE, said[3]),
        "One.<|im_end|>Two <image>.<|im_end|>",
    )
    assert [(sample["text"], sample["answer"]) for sample in samples(tmp_path)] == [expected] * 2
    (batch,) = Dataset.open(tmp_path / "out").vision_batches(seed=None)
    assert ((batch["pixel_values"][::4, 0] + 1) * 127.5).round().tolist() == [1, 2, 1, 2]


def test_a_folder_with_captions_or_a_metadata_table(project, tmp_path):
    (tmp_path / "data/0.txt").write_text("zéro\r\n", encoding="utf-16")
    (tmp_path / "data/notes.txt").write_text("not a caption")
    summary = prepare(project(path="data"))
    assert [(s["path"], s["answer"]) for s in samples(tmp_path)] == [
        ("0.png", "zéro<|im_end|>"),
        ("1.png", ""),
        ("2.png", ""),
    ]
    assert summary["passed_over"] == [str(tmp_path / "data/notes.txt")]

    (tmp_path / "data/metadata.csv").write_text("file_name,caption\n1.png,one\n")
    write_starter(str(tmp_path / "data"), tmp_path / "recipe.yaml", overwrite=True)
    summary = prepare(tmp_path / "recipe.yaml", "output=out", "split.validation=0")
    assert [sample["answer"] for sample in samples(tmp_path)] == ["zéro<|im_end|>", "one<|im_end|>"]
    assert str(tmp_path / "data/2.png") in summary["passed_over"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"image": "../secret.png"}, "leads outside"),
        ({"image": "link.png"}, "leads outside"),
        ({"image": "ABSOLUTE"}, "leads outside"),
        ({"image": "http://127.0.0.1:9/a.png"}, "is a URL"),
        ({"image": "gone.png"}, "there is no file"),
        ({"image": "cut.png"}, "damaged"),
        ({"video": "table.jsonl"}, "not a video"),
        ({"image": "1.png", "text": "long " * 50}, "max_length is 200"),
        ({"image": "", "prompt": "What?", "text": "A"}, "no image or video"),
        ({"file": "1.png", "messages": [{"role": "user", "content": "What?"}]}, "seems to be in 'file'"),
        (
            {"image": "1.png", "messages": [{"role": "user", "content": "Q"}, {"role": "assistant"}]},
            "has no text",
        ),
        ({"picture": "1.png"}, "Fields found: 'picture'"),
        (
            {"image": "1.png", "conversations": [{"from": "human", "value": "<image><image>"}]},
            "one more image",
        ),
    ],
)
def test_a_bad_sample_follows_bad_records(project, tmp_path, row, expected):
    secret = write_picture(tmp_path / "secret.png", 9)
    (tmp_path / "data/link.png").symlink_to(secret)
    (tmp_path / "data/cut.png").write_bytes(secret.read_bytes()[:60])
    row = json.loads(json.dumps(row).replace("ABSOLUTE", str(secret)))
    recipe = project([{"image": "0.png", "text": "fine"}, row], max_length=200)
    assert prepare(recipe, "bad_records=skip")["vision"]["dropped"] == {"bad_record": 1}
    entry = json.loads((tmp_path / "out/dataset/bad_records.jsonl").read_text())
    assert (entry["path"], entry["line"], expected in entry["reason"]) == ("table.jsonl", 2, True)
    with pytest.raises(InputError, match=f"table.jsonl, line 2.*{expected}"):
        prepare(recipe)


def test_a_root_lets_paths_reach_it(project, tmp_path):
    write_picture(tmp_path / "pictures/a.png", 9)
    assert (
        prepare(project([{"image": "a.png"}, {"image": "../pictures/a.png"}], root="pictures"))["vision"][
            "samples"
        ]
        == 2
    )


def test_media_are_decoded_once_and_only_when_they_or_their_settings_change(project, tmp_path, decoded):
    shutil.copy(tmp_path / "data/0.png", tmp_path / "data/copy.png")
    rows = [{"image": ("0.png", "copy.png")[n % 2], "prompt": f"Q{n}", "text": "A"} for n in range(10)]
    assert prepare(project(rows))["files"] == {"processed": 3, "reused": 0}
    assert (decoded, pq.read_table(tmp_path / "out/dataset/media").num_rows) == (["0.png"], 1)
    assert prepare(project())["files"] == {"processed": 0, "reused": 3}
    prepare(
        project([*rows, {"image": "0.png", "text": "new"}], instruction="Other", fps=1), rebuild_vocab=True
    )
    assert decoded == ["0.png"]
    prepare(project(size=64))
    write_picture(tmp_path / "data/copy.png", 7)
    prepare(project(size=64))
    assert sorted(decoded) == ["0.png"] * 3 + ["copy.png"]


def test_all_questions_about_a_picture_share_a_split(project, tmp_path):
    for number in range(40):
        write_picture(tmp_path / f"data/{number}.png", number % 20)
    prepare(project([{"image": f"{n}.png", "text": f"{n}"} for n in range(40)]), "split.validation=0.5")
    dataset = Dataset.open(tmp_path / "out")
    train, held = (
        {b["pixel_values"][0, 0].item() for b in dataset.vision_batches(1, split)}
        for split in ("train", "validation")
    )
    assert train and held and len(train) + len(held) == 20


def test_training_without_answers_lists_the_columns(project):
    recipe = project([{"image": "0.png", "caption": "zero"}])
    prepare(recipe)
    with pytest.raises(InputError, match="Columns found: 'image', 'caption'"):
        train_recipe(load_recipe(recipe))


@pytest.mark.parametrize("timestamps", [True, False])
def test_pictures_clips_and_text_train_together_and_fine_tune(project, tmp_path, timestamps):
    write_clip(tmp_path / "data/a.mp4", [np.full((64, 64, 3), 40 * n, np.uint8) for n in range(5)])
    write_jsonl(tmp_path / "text/a.jsonl", sentences(20))
    rows = [
        {"image": "0.png", "text": "zero"},
        {"video": "a.mp4", "prompt": "What?", "text": "grey"},
        {"image": "1.png"},
    ]
    recipe = project(rows, keys={"sources": {"docs": {"path": "text"}}}, timestamps=timestamps, size=64)
    prepare(recipe)
    first = train_recipe(load_recipe(recipe, overrides=["train.steps=6", "optimizer.lr=0.01"]))
    model = transformers.Qwen3VLForConditionalGeneration.from_pretrained(tmp_path / "out/model")
    dataset = Dataset.open(tmp_path / "out")
    (batch,) = dataset.vision_batches()
    assert model(**batch).loss.isfinite()

    # Generating with a cache must use the positions that training did.
    sampler = Sampler(tmp_path / "out", max_tokens=3)
    inputs = (
        VisionEncoder(dataset.tokenizer, size=64, timestamps=timestamps)
        .video(tmp_path / "data/a.mp4")
        .model_inputs()
    )
    calls = []
    sampler.model.model.register_forward_pre_hook(
        lambda _, a, k: calls.append(k["position_ids"][-3:, 0]), with_kwargs=True
    )
    sampler.answer(video=tmp_path / "data/a.mp4")
    last = inputs["position_ids"].max().item()
    assert torch.equal(calls[0], inputs["position_ids"][:, 0])
    assert calls[1].flatten().tolist() == [last + 1] * 3

    assert train_recipe(load_recipe(recipe, overrides=[f"model.path={first['model']}"]))[
        "peak_lr"
    ] == pytest.approx(1e-5)


@pytest.mark.parametrize("vocabulary", ["char", "qwen"])
def test_the_saved_template_and_processor_reproduce_the_inputs(project, tmp_path, request, vocabulary):
    path = request.getfixturevalue("shared") / "tokenizers/qwen3-vl" if vocabulary == "qwen" else None
    keys = {"tokenizer": {"type": "pretrained", "path": path}} if path else {}
    recipe = project(
        [{"image": "1.png", "prompt": "What?", "text": "one"}], keys=keys, size=None, max_pixels=4096
    )
    prepare(recipe)
    train_recipe(load_recipe(recipe))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out/model")
    images = transformers.AutoImageProcessor.from_pretrained(tmp_path / "out/model")(
        Image.open(tmp_path / "data/1.png")
    )
    content = [{"type": "image"}, {"type": "text", "text": "What?"}]
    messages = [{"role": "user", "content": content}, {"role": "assistant", "content": "one"}]
    text = tokenizer.apply_chat_template(messages, tokenize=False).replace(
        "<|image_pad|>", "<|image_pad|>" * 4
    )
    (batch,) = Dataset.open(tmp_path / "out").vision_batches()
    assert tokenizer(text)["input_ids"] == batch["input_ids"][0].tolist()
    assert np.allclose(images["pixel_values"], batch["pixel_values"], atol=1e-6)
    if not path:
        assert tokenizer.apply_chat_template(
            [{"role": "user", "content": content[:1]}], tokenize=False
        ).startswith(SYSTEM)


def test_a_marked_prompt_a_system_column_and_a_data_url(project, tmp_path):
    url = "data:image/png;base64," + base64.b64encode((tmp_path / "data/1.png").read_bytes()).decode()
    summary = prepare(
        project([{"image": url, "prompt": "Look:\n<image>", "text": "A", "system": "S", "topic": "x"}])
    )
    assert samples(tmp_path)[0]["text"] == "<|im_start|>system\nS<|im_end|>\n" + chat("Look:" + PICTURE, "A")
    assert summary["unused_columns"] == ["topic"]


@pytest.fixture
def mixed(tmp_path):
    rows = [{"image": write_picture(tmp_path / f"{n}.png", n).name, "text": "a colour"} for n in range(3)]
    write_rows(tmp_path / "table.jsonl", rows)
    write_jsonl(tmp_path / "data/a.jsonl", sentences(500))
    keys = {"split": {"validation": 0}, "train": {"seq_length": 32}}
    return write_recipe(tmp_path, vision={"path": "table.jsonl", "size": 32}, **keys)


def test_a_sources_weight_leaves_the_rest_of_the_tokens_to_vision(mixed, tmp_path):
    prepare(mixed, "sources.docs.weight=0.3")
    dataset = Dataset.open(tmp_path / "out")
    samples, windows, _ = Order(dataset, load_recipe(mixed).train).deal(0, 10_000)
    (file,) = dataset.manifest.samples
    text, vision = 32 * len(windows), len(samples) * file.tokens / file.rows
    assert text / (text + vision) == pytest.approx(0.3, abs=0.001)


def test_weights_that_leave_nothing_divide_only_the_text(mixed, tmp_path):
    weights = {"a": 0.7, "b": 0.2, "c": 0.1}
    for name in weights:
        shutil.copytree(tmp_path / "data", tmp_path / name)
    sources = [f"sources.{name}={{path: {name}, weight: {weight}}}" for name, weight in weights.items()]
    prepare(mixed, "sources.docs.path=data", "sources.docs.weight=0", *sources)
    order = Order(Dataset.open(tmp_path / "out"), load_recipe(mixed).train)
    assert len(order.deal(0, order.per_epoch)[0]) == 3


def test_a_plan_counts_the_pictures_that_a_new_size_redoes(mixed):
    prepare(mixed)
    planned = plan(load_recipe(mixed, overrides=["vision.size=64"]))
    assert planned["stages"]["decode media"] == 3
    assert planned["files"] == prepare(mixed, "vision.size=64")["files"]


def test_a_dataset_with_no_text_is_not_exported_as_nothing(mixed, tmp_path):
    prepare(mixed, "sources.docs=null")
    with pytest.raises(InputError, match="text only"):
        export_once(Dataset.open(tmp_path / "out"), tmp_path / "export", "bin")
    with pytest.raises(InputError, match="text only"):
        load_recipe(mixed, overrides=["sources.docs=null", "export={format: bin, path: export}"])
    assert not (tmp_path / "export").exists()


def test_init_says_when_no_picture_has_a_caption(tmp_path):
    write_picture(tmp_path / "data/a.png", 1)
    assert not write_starter(str(tmp_path / "data"), tmp_path / "one.yaml").trainable
    (tmp_path / "data/a.txt").write_text("a colour")
    assert write_starter(str(tmp_path / "data"), tmp_path / "two.yaml").trainable
