"""What a table's row asks for is obeyed or refused, and what is stored about it holds no secret or path."""

import errno
import functools
import json
import os
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmcore import Dataset
from lmcore.base.errors import InputError, LmcoreError
from lmcore.commands.init.drafting import write_starter
from lmcore.commands.inspection import describe_sample
from lmcore.dataset.samples import SampleReader

from support import prepare, write_clip, write_picture, write_recipe, write_rows

NAN = float("nan")
PICTURE = "<|vision_start|><|image_pad|>x1<|vision_end|>"


@pytest.fixture
def recipe(tmp_path):
    for number in range(2):
        write_picture(tmp_path / f"data/{number}.png", number)
    write_clip(tmp_path / "data/a.mp4", [np.zeros((32, 32, 3), np.uint8)] * 2)

    def write(rows=None, path="data/t.jsonl", **vision):
        if rows is not None:
            write_rows(tmp_path / path, rows)
        vision = {"path": path, "size": 32, **vision}
        return write_recipe(tmp_path, sources=None, split={"validation": 0}, vision=vision)

    return write


def stored(recipe, key):
    """That key of each sample, with the marks of turns shortened."""
    prepare(recipe)
    dataset = Dataset.open(recipe.parent / "out")
    reader = SampleReader(dataset.store, dataset.manifest, None, None)
    found = [getattr(describe_sample(reader.sample(n), dataset.tokenizer), key) for n in range(len(reader))]
    return [text.replace("<|im_start|>", "").replace("<|im_end|>", "|") for text in found]


def chat(content="Q", answer=(), **row):
    turns = [{"role": "user", "content": content}, {"role": "assistant", "content": "A", **dict(answer)}]
    return {"messages": turns, **row}


def clip_item(**keys):
    return chat([{"type": "video", "video": "a.mp4", **keys}])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (clip_item(video_start=1), "'video_start'"),
        (clip_item(video_end=1), "'video_end'"),
        (clip_item(fps=1), "'fps'.*vision.fps"),
        (clip_item(nframes=4), "'nframes'"),
        (clip_item(max_pixels=1024), "'max_pixels'"),
        (clip_item(crop=[0, 0, 9, 9]), "'crop'"),
        (chat([{"type": "image", "image": "0.png", "resized_height": 64}]), "'resized_height'"),
        (chat([{"type": "image_url", "image_url": {"url": "0.png", "detail": "low"}}]), "'detail'"),
        (chat([{"image": "0.png", "text": "Lost?"}]), "'text'"),
        (chat([{"type": "text", "text": "Q", "image": "1.png"}], image="0.png"), "'image'"),
        (chat(image="0.png", answer={"weight": 0.5}), "'weight'"),
        (chat(image="0.png", answer={"reasoning_content": "Hm"}), "'reasoning_content'"),
        (chat(image="0.png", answer={"function_call": {"name": "f"}}), "'function_call'"),
        (chat(image="0.png", answer={"images": ["1.png"]}), "'images'"),
        (chat(image="0.png", answer={"content": [{"text": "A", "train": False}]}), "'train'"),
        ({"image": "0.png", "messages": [{"role": "user", "content": "Q", "loss": True}]}, "'loss'"),
        (chat(image="0.png", tools=[{"name": "f"}]), "'tools'"),
        (chat(image="0.png", prompt="Another"), "its prompt is not in its messages"),
        (chat(image="0.png", text="Other"), "its text is not in its messages"),
        ({"video": "a.mp4", "fps": 1}, "'fps'"),
        ({"video": {"path": "a.mp4", "video_end": 1}}, "'video_end'"),
        ({"image": "0.png", "max_pixels": 1024}, "'max_pixels'"),
        ({"image": "0.png", "text": "A", "weight": 3}, "'weight'"),
        ({"image": "0.png", "images": ["1.png"]}, "'image', 'images' both"),
        ({"image": "0.png", "instruction": "One", "system": "Two"}, "'instruction', 'system' both"),
        (
            {"image": "0.png", "messages": {"role": ["user", "assistant"], "content": ["Q"]}},
            "different lengths",
        ),
    ],
)
def test_a_key_that_would_change_the_sample_is_refused(recipe, row, cause):
    with pytest.raises(InputError, match=f"t.jsonl, line 1: .*{cause}"):
        prepare(recipe([row]))


def test_keys_that_change_nothing_are_accepted(recipe, tmp_path):
    item = {"type": "image", "image": "0.png", "text": None, "fps": None, "max_pixels": NAN, "id": "i"}
    answer = {"content": [{"text": "A"}], "weight": None, "tool_calls": None, "name": "bot"}
    row = chat([item, {"type": "text", "text": "Q"}], answer, prompt="Q", tools="[]", fps=30, video_end=None)
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "data/t.parquet")
    assert stored(recipe(path="data/t.parquet"), "text") == [f"user\n{PICTURE}Q|\nassistant\nA|\n"]
    assert "name (in a message)" in prepare(recipe(path="data/t.parquet"))["unused_columns"]


def test_a_clip_may_start_at_0(recipe):
    assert stored(recipe([clip_item(video_start=0)]), "answer") == ["A|"]


def test_init_still_sees_media_in_a_table_with_a_refused_key(recipe, tmp_path):
    recipe([{"video": "a.mp4", "text": "A", "video_end": 1}])
    write_starter(str(tmp_path / "data/t.jsonl"), tmp_path / "new.yaml")
    assert "\nvision:" in (tmp_path / "new.yaml").read_text()


@pytest.mark.parametrize("flag", [{"weight": 0}, {"weight": 0.0}, {"loss": False}, {"train": False}])
def test_an_answer_with_weight_0_gets_no_loss(recipe, flag):
    first = chat(answer={"content": "wrong", **flag})["messages"]
    turns = [first[0] | flag, first[1], *chat("Again", {"weight": 1})["messages"]]
    path = recipe([{"image": "0.png", "messages": turns}, {"image": "0.png", "text": "wrong", **flag}])
    assert stored(path, "answer") == ["A|", ""]
    assert all("assistant\nwrong|" in text for text in stored(path, "text"))


def test_an_items_index_chooses_its_picture(recipe, tmp_path):
    prepare(recipe([chat([{"type": "image", "index": n} for n in (1, 0)], images=["0.png", "1.png"])]))
    dataset = Dataset.open(tmp_path / "out")
    visuals = SampleReader(dataset.store, dataset.manifest, None, None).sample(0).visuals
    assert [visual.pixels[0, 0, 0, 0] for visual in visuals] == [1, 0]


@pytest.mark.parametrize("name", ["t.jsonl", "t.csv", "t.parquet"])
def test_nan_is_no_value(recipe, tmp_path, name):
    row = {"image": "0.png", "video": NAN, "prompt": NAN, "text": NAN, "system": NAN, "messages": NAN}
    write_rows(tmp_path / "data/t.jsonl", [row])
    (tmp_path / "data/t.csv").write_text(",".join(row) + "\n0.png,nan,NaN,nan,nan,\n")
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "data/t.parquet")
    assert stored(recipe(path=f"data/{name}", instruction="S"), "text") == [
        f"system\nS|\nuser\n{PICTURE}|\nassistant\n"
    ]


def test_nan_among_captions_is_dropped_and_the_word_stays(recipe):
    rows = [{"image": "0.png", "text": ["one", NAN]}, {"image": "0.png", "text": "nan"}]
    assert stored(recipe([*rows, {"image": NAN, "text": NAN}]), "answer") == ["one|", "nan|"]


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"instruction": "Q", "text": "A"}, {"prompt": "instruction"}),
        ({"System": "Q", "text": "A"}, {"prompt": "system"}),
        ({"prompt": "Q", "instruction": "A"}, {"text": "instruction"}),
    ],
)
def test_a_column_has_one_role(recipe, row, columns):
    path = recipe([{"image": "0.png", **row}], columns=columns)
    assert stored(path, "text") == [f"user\n{PICTURE}Q|\nassistant\nA|\n"]


@pytest.mark.parametrize(
    "question",
    [
        "What does the <video> tag do?",
        "How do I use <video>",
        "<video> or <audio>?",
        "Fix:\n<video>\n</video>",
    ],
)
def test_a_tag_with_nothing_to_stand_for_is_text(recipe, question):
    rows = [
        chat(question),
        chat(question.replace("video", "image")),
        chat(question, image="0.png"),
        chat(f"<image>\n{question}", image="0.png"),
        {"image": "0.png", "prompt": question, "text": "A"},
    ]
    asked = [question, question.replace("video", "image"), *[PICTURE + question] * 3]
    assert stored(recipe(rows), "text") == [f"user\n{one}|\nassistant\nA|\n" for one in asked]


def test_a_question_about_a_clip_may_mention_the_tag(recipe):
    (text,) = stored(recipe([chat("<video>\nPut it in a <video> element", video="a.mp4")]), "text")
    assert text.endswith("<|vision_end|>Put it in a <video> element|\nassistant\nA|\n")


@pytest.mark.parametrize("question", ["<image>\nWhat?", "What?\n<video>", "<image>What?", "What? <image>"])
def test_a_row_that_lost_its_picture_is_still_refused(recipe, question):
    with pytest.raises(InputError, match="a place for one more"):
        prepare(recipe([chat(question, image=None)]))


def test_a_class_label_is_answered_with_its_name(recipe, tmp_path):
    features = {"label": {"_type": "ClassLabel", "names": ["cat", "dog"]}}
    table = pa.table({"image": ["0.png"] * 3, "label": [1, 0, -1]})
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, tmp_path / "data/t.parquet")
    assert stored(recipe(path="data/t.parquet", columns={"text": "label"}), "answer") == ["dog|", "cat|", ""]


def test_a_caption_that_another_replaces_is_listed(recipe, tmp_path):
    (tmp_path / "data/0.txt").write_text("one")
    (tmp_path / "data/0.png.txt").write_text("two")
    assert prepare(recipe(path="data"))["passed_over"] == [str(tmp_path / "data/0.txt")]


def test_an_unused_file_whose_name_is_not_utf8_is_listed_as_valid_text(recipe, tmp_path):
    (tmp_path / "data/0.txt").write_text("one")
    (tmp_path / "data" / os.fsdecode(b"caf\xe9.txt")).write_text("a note")
    assert prepare(recipe(path="data"))["passed_over"] == [f"{tmp_path}/data/caf\\xe9.txt"]


@pytest.mark.parametrize("call", ["stat", "lstat"])
@pytest.mark.parametrize("number", [errno.EIO, errno.EACCES])
def test_a_file_that_cannot_be_read_now_is_not_skipped(recipe, monkeypatch, call, number):
    real = getattr(os, call)

    def failing(path, **options):
        if str(path).endswith("1.png"):
            raise OSError(number, os.strerror(number), path)
        return real(path, **options)

    path = recipe([{"image": "0.png"}, {"image": "1.png"}])
    monkeypatch.setattr(os, call, failing)
    with pytest.raises(OSError if number == errno.EIO else InputError, match=os.strerror(number)):
        prepare(path, "bad_records=skip")


def everything_in(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_bad_records_hold_no_folder_or_secret(recipe, tmp_path):
    (tmp_path / "data/cut.png").write_bytes(b"")
    url = "https://me:hunter2@example.invalid/a.png?sig=hunter2"
    names = [
        "0.png",
        "gone.png",
        "../out.png",
        "/no/such.png",
        "cut.png",
        "0.png/x",
        "x" * 300,
        ".",
        url,
        [[url]],
    ]
    path = recipe([{"image": name} for name in names], root="data")
    assert prepare(path, "bad_records=skip")["vision"]["dropped"] == {"bad_record": 9}
    bad = (tmp_path / "out/dataset/bad_records.jsonl").read_text()
    assert str(tmp_path) not in bad and "/no/" not in bad
    assert b"hunter2" not in everything_in(tmp_path / "out")

    moved = shutil.copytree(tmp_path / "data", tmp_path / "moved/data").parent
    prepare(shutil.copy(path, moved), "bad_records=skip")
    assert (moved / "out/dataset/bad_records.jsonl").read_text() == bad


@pytest.fixture
def site(recipe, tmp_path):
    """The URL of a table on a server that has the folder `data`, and refuses busy.png."""

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            return self.send_error(403) if "busy" in self.path else super().send_head()

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path / "data"))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield f"http://me:hunter2@127.0.0.1:{server.server_port}/t.jsonl?sig=hunter2/x"
    server.shutdown()
    server.server_close()


def test_a_table_on_the_web_stores_no_password(recipe, site, tmp_path):
    recipe([{"image": "0.png"}, {"image": "gone.png"}])
    summary = prepare(recipe(path=site), "bad_records=skip")
    assert (summary["vision"]["kept"], summary["vision"]["dropped"]) == (1, {"bad_record": 1})
    assert b"hunter2" not in everything_in(tmp_path / "out") + json.dumps(summary).encode()


def test_a_file_that_a_server_refuses_is_not_skipped(recipe, site):
    recipe([{"image": "0.png"}, {"image": "busy.png"}])
    with pytest.raises((LmcoreError, OSError), match="403"):
        prepare(recipe(path=site.partition("?")[0]), "bad_records=skip")
