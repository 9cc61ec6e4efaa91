"""Text that is not cached: it comes from the input files during a build, and from the shards after it."""

import json
import random
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from lmcore import Dataset
from lmcore.commands.find import find
from lmcore.documents import loading
from lmcore.documents.loading import Loader
from lmcore.errors import DamagedError
from lmcore.export.text import text_pieces
from lmcore.preparation import documents, one_pass
from lmcore.preparation.token_shards import TokenizeJob
from lmcore.report.browsing import Browser, Query
from lmcore.storage.opening import open_store
from lmcore.tokenizer.bpe import train_bpe
from lmcore.tokenizer.chars import char_tokenizer
from lmcore.tokenizer.decoding import DocumentDecoder
from lmcore.tokenizer.encoder import DocumentEncoder
from lmcore.tokenizer.tokenizer import Tokenizer

from support import examples_of, prepare, record_jobs, rows_of, sentences, write_jsonl, write_recipe

AWKWARD = [
    "Cafe\u0301, which NFC changes",
    " A space in front, and one \u2581 of SentencePiece's",
    "It spells <|endoftext|> and <0x41>",
    "Line one\r\nline two\x00 床前明月光",
    "  \n",
]


def byte_level(normalizer=None, add_prefix_space=False, added=()):
    backend = train_bpe([text.encode() for text in sentences(20)], 300).backend
    backend.normalizer = normalizer
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    backend.add_tokens(list(added))
    return Tokenizer(backend, "<|endoftext|>")


def sentencepiece():
    backend = char_tokenizer(list("\u2581abcdefghijklmnopqrstuvwxyz")).backend
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return Tokenizer(backend, "<|endoftext|>")


def with_begin_token():
    backend = byte_level().backend
    backend.post_processor = tokenizers.processors.TemplateProcessing("B $A", special_tokens=[("B", 66)])
    return Tokenizer(backend, "<|endoftext|>")


def word_piece():
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece({"[UNK]": 0, "[SEP]": 1, "a": 2, "##a": 5}))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.add_special_tokens(["[UNK]", "[SEP]"])
    return Tokenizer(backend, "[SEP]")


TOKENIZERS = {
    "bytes": byte_level,
    "characters": lambda: char_tokenizer(list("abc é")),
    "NFC": lambda: byte_level(tokenizers.normalizers.NFC()),
    "lower case": lambda: byte_level(tokenizers.normalizers.Lowercase()),
    "a space before": lambda: byte_level(add_prefix_space=True),
    "added tokens": lambda: byte_level(added=["<think>", "床前", "  "]),
    "a token that strips": lambda: byte_level(added=[tokenizers.AddedToken("<think>", lstrip=True)]),
    "a token that is also a byte": lambda: byte_level(added=["é"]),
    "SentencePiece": sentencepiece,
    "a line break at the end": lambda: Tokenizer(byte_level().backend, "Ċ"),
    "a begin token": with_begin_token,
    "WordPiece": word_piece,
}


def saved(tokenizer, folder):
    folder.mkdir()
    for name, content in tokenizer.files().items():
        (folder / name).write_bytes(content)
    return {"type": "pretrained", "path": folder}


def all_documents(output):
    browser = Browser(open_store(output), Dataset.open(output))
    page = browser.page(Query(show="all"), 0, 10_000)
    return [browser.document(*document.place).text for document in page.documents]


def cached_text(output):
    tables = map(pq.read_table, (output / "cache/documents").glob("*.parquet"))
    return [text for table in tables for text in table["text"].to_pylist() if text and text.strip()]


@pytest.fixture
def readings(monkeypatch):
    """A list that gets a unit's label each time that its files are parsed."""
    labels, batches = [], Loader.batches
    monkeypatch.setattr(Loader, "batches", lambda loader: labels.append(loader.unit.label) or batches(loader))
    return labels


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_document_is_called_exact_only_if_it_decodes_to_itself(name):
    tokenizer = TOKENIZERS[name]()
    encoder, decoder = DocumentEncoder(tokenizer), DocumentDecoder(tokenizer)
    pieces = st.sampled_from([*"aA é\u0301\u2581\n床前\u9fa0\x00", "<think>", "<|endoftext|>", "<0x41>"])

    @settings(max_examples=40, derandomize=True, deadline=None)
    @given(st.lists(st.lists(pieces, min_size=1).map("".join), max_size=8))
    def check(texts):
        text = pa.array(["a", *texts], pa.large_string())
        ids = encoder.encode(text)
        decoded = decoder.decode(ids).to_pylist()
        same = [one == original.encode() for one, original in zip(decoded, text.to_pylist(), strict=True)]
        assert decoder.is_exact(text, ids).tolist() == same
        assert same[0]

    check()


@pytest.mark.parametrize("name", ["bytes", "NFC", "lower case", "SentencePiece"])
def test_every_document_can_be_shown_exported_and_found_once_its_file_is_gone(tmp_path, name):
    texts = [*AWKWARD, *sentences(30), *sentences(5)]
    write_jsonl(tmp_path / "data/a.jsonl", texts)
    tokenizer = saved(TOKENIZERS[name](), tmp_path / "tokenizer")
    clean = {"dedup": "exact"}
    prepare(write_recipe(tmp_path, tokenizer=tokenizer, clean=clean, split={"validation": 0.3}))
    shutil.rmtree(tmp_path / "data")
    output = tmp_path / "out"
    assert cached_text(output) == []
    assert all_documents(output) == texts

    with (tmp_path / "export.jsonl").open("wb") as file:
        for piece in text_pieces(Dataset.open(output), "jsonl"):
            piece.write(file)
    exported = [json.loads(line) for line in (tmp_path / "export.jsonl").read_bytes().splitlines()]
    assert {row["line"]: row["text"] for row in exported} == {
        line: text for line, text in enumerate(texts[:35], 1) if text.strip()
    }
    found = find(str(output), "document 4 says")
    assert [(one.line, one.fate == "duplicate") for one in found.documents] == [(10, False), (40, True)]
    assert [
        (one["line"], one["text"], one["kept"]["line"]) for one in examples_of(tmp_path, "duplicate")
    ] == [(36 + n, text, 6 + n) for n, text in enumerate(sentences(5))]
    assert not [file for file in found.other_files if file.endswith(".parquet")]


def test_a_damaged_shard_never_gives_another_text(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(3))
    prepare(write_recipe(tmp_path, split={"validation": 0}))
    (shard,) = (tmp_path / "out/cache/tokens").glob("*.parquet")
    table = pq.read_table(shard)
    pq.write_table(table.set_column(0, "input_ids", table["input_ids"].take([1, 2, 0])), shard)
    with pytest.raises(DamagedError, match="lmcore prepare"):
        all_documents(tmp_path / "out")
    prepare(write_recipe(tmp_path, split={"validation": 0}))
    assert all_documents(tmp_path / "out") == sentences(3)


@pytest.mark.parametrize("split", [{"validation": 0.2}, {"validation": 0.2, "by": "tail"}])
def test_the_dataset_is_the_same_however_the_text_is_reached(tmp_path, monkeypatch, readings, split):
    monkeypatch.setattr(loading, "PART_BYTES", 20_000)
    monkeypatch.setattr(loading, "BATCH_ROWS", 100)
    write_jsonl(tmp_path / "data/a.jsonl", [*sentences(1200), "", "  "])
    (tmp_path / "b.txt").write_text('A manual.\npassword = "hunter2-Xy91-qq"\n' * 50)
    sources = {"a": {"path": "data"}, "b": {"path": "b.txt"}}
    keys = {"sources": sources, "split": split, "tokenizer": saved(byte_level(), tmp_path / "tokenizer")}

    def build(name):
        readings.clear()
        summary = prepare(write_recipe(tmp_path, output=name, **keys))
        return summary["id"], rows_of(tmp_path / name), all_documents(tmp_path / name)

    again = build("again")
    assert len(readings) > 2
    monkeypatch.setattr(one_pass, "MIN_UNIT_BYTES", 0)
    at_once = build("at_once")
    assert (len(readings) == 2) == (split.get("by") != "tail")
    monkeypatch.setattr(documents, "is_quick_to_read", lambda unit: False)
    assert again == at_once == build("cached")
    assert "hunter2" not in "".join(again[2])


def test_a_shard_made_while_loading_is_not_used_if_another_source_holds_its_text_out(tmp_path, monkeypatch):
    monkeypatch.setattr(one_pass, "MIN_UNIT_BYTES", 0)
    write_jsonl(tmp_path / "train.jsonl", sentences(10))
    write_jsonl(tmp_path / "test.jsonl", sentences(2))
    sources = {
        "a": {"path": "train.jsonl", "split": "train"},
        "b": {"path": "test.jsonl", "split": "validation"},
    }
    tokenized = record_jobs(monkeypatch, TokenizeJob)
    prepare(write_recipe(tmp_path, sources=sources, tokenizer=saved(byte_level(), tmp_path / "tokenizer")))
    assert list(Dataset.open(tmp_path / "out").documents("train")) == sentences(10)[2:]
    assert sorted(tokenized) == ["a: train.jsonl", "a: train.jsonl", "b: test.jsonl"]
    assert len(list((tmp_path / "out/cache/tokens").glob("*.json"))) == 2


@pytest.mark.parametrize(
    ("edited", "published"),
    [(["The new text."], ["The new text."]), (["The old text.", "More."], ["The old text."])],
)
def test_a_file_that_changes_between_the_stages_is_read_afresh_unless_it_has_only_grown(
    tmp_path, monkeypatch, edited, published
):
    monkeypatch.setattr("lmcore.preparation.build.RETRY_PAUSES_SECONDS", (0, 0))
    file = write_jsonl(tmp_path / "data/a.jsonl", ["The old text."])
    run, edits = TokenizeJob.run, [edited]

    def edit_and_run(job, store):
        if edits:
            write_jsonl(file, edits.pop())
        return run(job, store)

    monkeypatch.setattr(TokenizeJob, "run", edit_and_run)
    prepare(write_recipe(tmp_path, split={"validation": 0}))
    assert list(Dataset.open(tmp_path / "out").documents()) == published


def test_find_names_a_shard_that_was_never_published(tmp_path, monkeypatch):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(3))
    recipe = write_recipe(tmp_path, split={"validation": 0})
    prepare(recipe)
    before = set((tmp_path / "out/cache/tokens").glob("*.parquet"))
    write_jsonl(tmp_path / "data/b.jsonl", ["The code of the safe is 4471."])
    monkeypatch.setattr("lmcore.commands.prepare.publish_dataset", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        prepare(recipe)
    (new,) = set((tmp_path / "out/cache/tokens").glob("*.parquet")) - before
    found = find(str(tmp_path / "out"), "safe is 4471")
    assert (found.documents, found.other_files) == ([], [str(new)])


def test_text_is_cached_once_near_copies_have_to_be_compared(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(3))
    recipe = write_recipe(tmp_path, split={"validation": 0})
    first = prepare(recipe)["id"]
    prepare(recipe, "clean.dedup=near")
    assert cached_text(tmp_path / "out") == sentences(3)
    browser = Browser(open_store(tmp_path / "out"), Dataset.open(tmp_path / "out", first))
    assert browser.document(0, 1).text == sentences(3)[1]


def test_an_output_is_little_more_than_its_shards(tmp_path, readings):
    generator = random.Random(0)
    words = [f"{generator.getrandbits(24):x}" for _ in range(2000)]
    write_jsonl(tmp_path / "data/a.jsonl", [" ".join(generator.choices(words, k=1000)) for _ in range(300)])
    prepare(write_recipe(tmp_path, tokenizer=saved(byte_level(), tmp_path / "tokenizer")))
    sizes = {file.stat().st_ino: file.stat().st_size for file in (tmp_path / "out").rglob("*.*")}
    shards = sum(file.bytes for file in Dataset.open(tmp_path / "out").manifest.tokens)
    assert sum(sizes.values()) < 1.15 * shards
    assert len(readings) == 1
