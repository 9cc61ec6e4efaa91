"""Vectors from files and from Python. The judge is a plain transformers forward pass over one item."""

import json
import shutil
import signal
import subprocess
import tarfile

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor
from transformers.video_utils import VideoMetadata

import lmcore
from lmcore.commands.embed import files as embedding
from lmcore.errors import InputError
from lmcore.models.embedding import EmbeddingModel
from lmcore.retrieval.items import Item
from lmcore.retrieval.settings import EmbeddingSettings
from lmcore.vision import VisionEncoder
from lmcore.vision.geometry import image_shape, plan_clip

from random_models import write_model
from support import (
    LMCORE,
    TINY_MODEL,
    sentences,
    wait_for,
    write_clip,
    write_files,
    write_jsonl,
    write_picture,
    write_recipe,
    write_rows,
)

TEXTS = ["a", "Document 7", "Document " * 9, "12 34", "0", "Document 0123456789", "7 7 7"]


@pytest.fixture(scope="module")
def text_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("text"), max_position_embeddings=128)


@pytest.fixture(scope="module")
def qwen(shared, tmp_path_factory):
    """Qwen3-VL-Embedding's architecture and tokenizer, with small random weights and no head."""
    folder = tmp_path_factory.mktemp("qwen")
    shutil.copytree(shared / "tokenizers/qwen3-vl", folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= TINY_MODEL | {
        "num_key_value_heads": 1,
        "intermediate_size": 32,
        "initializer_range": 0.2,
    }
    small = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    config["vision_config"] |= small | {"deepstack_visual_indexes": [0], "initializer_range": 0.2}
    torch.manual_seed(0)
    model = transformers.Qwen3VLForConditionalGeneration(transformers.Qwen3VLConfig(**config))
    model.save_pretrained(
        folder, state_dict={k: v for k, v in model.state_dict().items() if "lm_head" not in k}
    )
    return folder


@torch.no_grad()
def last_state(model, **inputs):
    return F.normalize(model(**inputs).last_hidden_state[0, -1], dim=0).numpy()


def read(path):
    table = pq.read_table(path)
    places = list(zip(table["path"].to_pylist(), table["line"].to_pylist(), strict=True))
    return places, np.stack(table["embedding"].to_numpy())


@pytest.mark.parametrize(
    ("model_type", "sizes", "packs"),
    [
        ("llama", {}, True),
        ("gpt2", {}, True),
        ("mistral", {"sliding_window": 4, "num_key_value_heads": 1}, True),
        ("bloom", {}, False),
        ("mamba", {}, False),
    ],
)
def test_vectors_equal_a_plain_forward_pass_in_any_batch(tmp_path, model_type, sizes, packs):
    folder = write_model(tmp_path, model_type, **sizes)
    model, tokenizer = transformers.AutoModel.from_pretrained(folder), lmcore.load_tokenizer(folder)
    expected = np.stack([last_state(model, input_ids=tokenizer.encode_tensor(text)) for text in TEXTS])
    embedder = lmcore.Embedder(folder)
    assert embedder._model.states.packs == packs
    prompts = embedder._model.prompter.encode([Item("0" * 50), *[Item("0")] * 50])
    assert len(next(embedder._model.states.batches(prompts, 100))) == (51 if packs else 2)
    for tokens in (1, 30, 2048):
        embedder._model.batch_tokens = tokens
        np.testing.assert_allclose(embedder.embed(TEXTS), expected, atol=1e-5)
    cut = expected[:, :5] / np.linalg.norm(expected[:, :5], axis=1, keepdims=True)
    np.testing.assert_allclose(embedder.embed(TEXTS, dimensions=5), cut, atol=1e-5)


def test_qwen3_vl_embeddings_conventions_are_the_default(qwen, tmp_path):
    class Processor(transformers.Qwen3VLProcessor):
        def check_argument_for_proper_class(self, *_):
            """It would ask for torchvision."""

    processor = Processor(
        transformers.AutoImageProcessor.from_pretrained(
            qwen, size={"shortest_edge": 4096, "longest_edge": 1843200}
        ),
        transformers.AutoTokenizer.from_pretrained(qwen),
        Qwen3VLVideoProcessor.from_pretrained(qwen),
        json.loads((qwen / "chat_template.json").read_text())["chat_template"],
    )
    model, rng = transformers.Qwen3VLModel.from_pretrained(qwen), np.random.default_rng(0)
    pictures = [
        Image.fromarray(rng.integers(256, size=(*size, 3), dtype=np.uint8)) for size in ((20, 30), (130, 70))
    ]
    for number, picture in enumerate(pictures):
        picture.save(tmp_path / f"{number}.png")
    write_clip(tmp_path / "a.mp4", [np.full((384, 352, 3), 4 * n, np.uint8) for n in range(55)], rate=10)
    clip = (
        VisionEncoder(qwen, groups=2).video(tmp_path / "a.mp4").visuals[0].pixels
    )  # 5.5 seconds give 4 frames
    frames = torch.from_numpy(clip).permute(0, 3, 1, 2).float() / 127.5 - 1
    as_they_are = dict.fromkeys(
        ["do_sample_frames", "do_resize", "do_rescale", "do_normalize", "do_convert_rgb"], False
    )
    video = {"videos": [frames], "video_metadata": [VideoMetadata(55, 10, frames_indices=[0, 18, 36, 54])]}

    def expected(instruction, text="", images=(), has_clip=False):
        content = (
            [{"type": "video"}] * has_clip
            + [{"type": "image"}] * len(images)
            + [{"type": "text", "text": text}]
        )
        messages = [{"role": "system", "content": instruction}, {"role": "user", "content": content}]
        prompt = processor.apply_chat_template(messages, add_generation_prompt=True) + "<|endoftext|>"
        media = (video | {"videos_kwargs": as_they_are}) if has_clip else {}
        if has_clip:
            media["videos_kwargs"] = as_they_are | {"video_metadata": media.pop("video_metadata")}
        return last_state(
            model, **processor(text=[prompt], images=list(images) or None, return_tensors="pt", **media)
        )

    rows = [{"text": "\n\nA dog"}, {"image": "0.png"}, {"text": "both", "image": ["1.png", "0.png"]}]
    write_rows(tmp_path / "a.jsonl", [*rows, {"text": "all", "image": "0.png", "video": "a.mp4"}])
    items = [("\n\nA dog",), ("", pictures[:1]), ("both", pictures[::-1]), ("all", pictures[:1], True)]
    for given, system in (
        (None, "Represent the user's input."),
        (" Find it ", "Find it."),
        ("找到它。", "找到它。"),
    ):
        lmcore.embed(qwen, tmp_path / "a.jsonl", tmp_path / "v.parquet", instruction=given)
        np.testing.assert_allclose(
            read(tmp_path / "v.parquet")[1], [expected(system, *item) for item in items], atol=2e-5
        )

    embedder = lmcore.Embedder(qwen)
    np.testing.assert_allclose(
        embedder.embed([{"image": pictures[0]}])[0],
        expected("Represent the user's input.", *items[1]),
        atol=2e-5,
    )
    (spelt,), (plain,) = (
        embedder._model.prompter.encode([embedder._read(0, text)])
        for text in ("<|image_pad|><|im_end|>", "a")
    )
    assert spelt.ids[spelt.ids >= 151643].tolist() == plain.ids[plain.ids >= 151643].tolist()


def test_qwen3_vl_embeddings_limits():
    settings = EmbeddingSettings().encoder
    assert image_shape(3000, 4000, settings)[1:3] == (1152, 1536)
    for frames, size, expected in (
        (18000, (1080, 1920), (64, 352, 640)),
        (100, (1080, 1920), (4, 640, 1152)),
        (300, (90, 160), (10, 288, 512)),
    ):
        chosen, shape = plan_clip(frames, 30, *size, settings, 0)
        assert (len(chosen), shape.height, shape.width) == expected


def test_a_model_that_was_trained_to_answer_is_embedded_as_it_was_trained(tmp_path):
    for number in range(4):
        write_picture(tmp_path / f"pictures/{number}.png", number).with_suffix(".txt").write_text("dark")
    vision = {"size": 32, "instruction": "Look"}
    train = {"steps": 1, "batch_size": 2, "seq_length": 8, "device": "cpu"}
    recipe = write_recipe(
        tmp_path,
        sources={},
        vision=vision | {"path": "pictures"},
        model=TINY_MODEL,
        train=train,
        promote="always",
    )
    folder = lmcore.run(recipe)["training"]["model"]
    sample = VisionEncoder(folder, **vision).image(tmp_path / "pictures/1.png")
    expected = last_state(transformers.Qwen3VLModel.from_pretrained(folder), **sample.model_inputs())
    np.testing.assert_allclose(
        lmcore.Embedder(tmp_path / "out").embed([{"image": tmp_path / "pictures/1.png"}])[0],
        expected,
        atol=1e-5,
    )


def test_a_folder_of_all_kinds_comes_out_in_order(qwen, tmp_path):
    data = tmp_path / "data"
    for number, name in enumerate(["a.png", "c.png", "in/0.png"]):
        write_picture(data / name, number)
    write_files(
        data,
        {
            "b.md": "notes",
            "c.txt": "its caption",
            "d.csv": "id,text\n7,one\n8, \n9,two\n",
            "f.png": b"broken",
        },
    )
    with tarfile.open(data / "e.tar", "w") as archive:
        archive.add(data / "in/0.png", "0.png")
    shutil.rmtree(data / "in")
    with pytest.raises(InputError, match=r"f\.png, line 1: it is not a picture.*bad_records=skip"):
        lmcore.embed(qwen, data, data / "v.parquet")
    result = lmcore.embed(qwen, data, data / "v.parquet", bad_records="skip", keep="id")
    assert (result["read"], result["embedded"], result["dropped"]) == (8, 6, {"empty": 1, "bad_record": 1})
    places, vectors = read(data / "v.parquet")
    assert places == [("a.png", 1), ("b.md", 1), ("c.png", 1), ("d.csv", 2), ("d.csv", 4), ("e.tar/0.png", 1)]
    assert pq.read_table(data / "v.parquet")["id"].to_pylist() == [None, None, None, "7", "9", None]
    items = [
        {"image": data / "a.png"},
        "notes",
        {"image": data / "c.png", "text": "its caption"},
        "one",
        "two",
    ]
    np.testing.assert_allclose(vectors[:5], lmcore.Embedder(qwen).embed(items), atol=1e-5)
    assert lmcore.embed(qwen, data, data / "v.parquet", bad_records="skip", keep="id") == result | {
        "already_finished": True
    }

    write_rows(data / "table.jsonl", [{"photo": "a.png", "text": "x"}])
    result = lmcore.embed(
        qwen, data, data / "v.parquet", fields="photo", exclude=["*.csv", "*.tar", "*.md", "*.txt"]
    )
    assert read(data / "v.parquet")[0] == [("table.jsonl", 1)]
    assert result["passed_over_because"][str(data / "c.png")] == "in no row"
    np.testing.assert_allclose(read(data / "v.parquet")[1][0], vectors[0], atol=1e-5)


def test_pictures_alone_and_the_columns_that_are_not_used(qwen, tmp_path):
    (data := tmp_path / "data").mkdir()
    picture = Image.new("P", (64, 64))
    picture.save(data / "a.png", transparency=0)
    write_files(
        data, {"metadata.csv": "file_name,text,caption\na.png,dark,unused\n,words,\n", "notes.md": "words"}
    )
    result = lmcore.embed(qwen, data, tmp_path / "v.parquet")
    assert (result["embedded"], result["unused_columns"]) == (3, ["caption"])
    assert lmcore.embed(qwen, data, tmp_path / "v.parquet", fields="image")["dropped"] == {"empty": 2}
    embedder = lmcore.Embedder(qwen)
    np.testing.assert_allclose(
        read(tmp_path / "v.parquet")[1], embedder.embed([{"image": Image.open(data / "a.png")}]), atol=1e-5
    )
    with pytest.raises(InputError, match="Item 0: it has 'txt'"):
        embedder.embed([{"image": picture, "txt": "dark"}])


def test_it_carries_on_only_while_nothing_has_changed(text_model, tmp_path, monkeypatch):
    monkeypatch.setattr(embedding, "PART_TOKENS", (500, 500))
    path = write_jsonl(tmp_path / "a.jsonl", ["", *sentences(100), "Document " * 100])
    whole = lmcore.embed(text_model, path, tmp_path / "whole.parquet")
    assert (whole["embedded"], whole["cut"]) == (101, 1)
    vectors, calls = EmbeddingModel.vectors, []

    def failing_once(model, prompts, *others):
        calls.append(len(prompts))
        if len(calls) == 4:
            raise KeyboardInterrupt
        return vectors(model, prompts, *others)

    monkeypatch.setattr(EmbeddingModel, "vectors", failing_once)
    for edits in (False, True):
        calls.clear()
        with pytest.raises(KeyboardInterrupt):
            lmcore.embed(text_model, path, to := tmp_path / f"{edits}.parquet")
        assert not to.exists()
        if edits:
            path.write_text(path.read_text())
        result = lmcore.embed(text_model, path, to)
        assert result == whole | {"path": str(to), "resumed_from": None if edits else sum(calls[:3]) + 1}
        assert sum(calls[4:]) == 101 - (0 if edits else sum(calls[:3]))
        assert pq.read_table(to).equals(pq.read_table(tmp_path / "whole.parquet"))
    assert not list(tmp_path.glob("*.unfinished"))


def test_the_command_carries_on_after_a_kill(text_model, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", sentences(25_000), "body")
    arguments = [
        LMCORE,
        "embed",
        text_model,
        "a.jsonl",
        "--to",
        "v.parquet",
        "--field",
        "body",
        "--dimensions",
        "4",
        "--json",
    ]
    with subprocess.Popen(arguments, cwd=tmp_path) as command:
        wait_for(lambda: (tmp_path / "v.parquet.unfinished/00000001.arrow").exists())
        command.send_signal(signal.SIGKILL)
    result = json.loads(subprocess.run(arguments, cwd=tmp_path, capture_output=True, check=True).stdout)
    places, vectors = read(tmp_path / "v.parquet")
    assert result["resumed_from"] and places == [("a.jsonl", line) for line in range(1, 25_001)]
    np.testing.assert_allclose(
        vectors[::997], lmcore.Embedder(text_model).embed(sentences(25_000)[::997], dimensions=4), atol=1e-5
    )


@pytest.mark.parametrize(
    ("path", "keys", "message"),
    [
        ("a.jsonl", {}, "line 2: there is no field .* Fields found: 'body'. Name the right one with --field"),
        ("b.jsonl", {}, "reads only text. Name its text with --field"),
        ("a.png", {}, "reads only text"),
        ("b.jsonl", {"fields": "text", "dimensions": 33}, "1 to 32 dimensions"),
        ("b.jsonl", {"fields": "text", "keep": "id"}, "no record has the field 'id'"),
        ("b.jsonl", {"fields": ["text", "bdoy"]}, "no record has the field 'bdoy'"),
        ("b.jsonl", {"to": "mine.parquet"}, "did not write it"),
        ("b.jsonl", {"to": "v.npy"}, "Parquet file"),
        ("empty.txt", {}, "nothing to embed"),
    ],
)
def test_mistakes_are_named(text_model, tmp_path, path, keys, message):
    write_rows(tmp_path / "a.jsonl", [{"text": "1"}, {"body": "2"}])
    write_rows(tmp_path / "b.jsonl", [{"text": "1", "image": write_picture(tmp_path / "a.png", 1).name}])
    write_files(tmp_path, {"mine.parquet": "precious", "empty.txt": " \n"})
    before = sorted(tmp_path.iterdir())
    with pytest.raises(InputError, match=message):
        lmcore.embed(text_model, tmp_path / path, **keys | {"to": tmp_path / keys.get("to", "v.parquet")})
    assert sorted(tmp_path.iterdir()) == before


def test_a_model_whose_vector_is_not_its_last_token_is_refused(tmp_path):
    with pytest.raises(InputError, match="as BERT does"):
        lmcore.Embedder(write_model(tmp_path / "bert", "bert", transformers.AutoModel))
    modules = [{"path": "pool", "type": "sentence_transformers.models.Pooling"}]
    files = {"modules.json": json.dumps(modules), "pool/config.json": '{"pooling_mode_mean_tokens": true}'}
    write_files(write_model(tmp_path / "mean"), files)
    with pytest.raises(InputError, match="not its last token's state"):
        lmcore.Embedder(tmp_path / "mean")
