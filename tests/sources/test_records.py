"""Records in the shapes that other tools leave them in."""

import gzip
import json
import tracemalloc

import pandas as pd
import pyarrow.parquet as pq
import pytest
from sample_files import columnar, items, jsonl

from lmcore import Dataset
from lmcore.base.errors import InputError
from lmcore.sources import fingerprints
from lmcore.sources.listing import list_files
from lmcore.sources.readers import read_records, streams
from lmcore.sources.readers.fields import document_text
from lmcore.sources.readers.records import Record, Request

from support import prepare, sentences, write_recipe, write_rows

TEXTS = sentences(200)
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
FRAME = pd.DataFrame(ROWS)
NAMED_FRAME = FRAME.set_axis([f"row-{number}" for number in range(200)])
COLUMNS = FRAME.to_dict("list")
TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
SQUAD = {
    "version": "1.1",
    "data": [
        {"title": title, "paragraphs": [{"context": text, "qas": [{"question": "Why?"}]} for text in texts]}
        for title, texts in (("One", TEXTS[:3]), ("Empty", []), ("Two", TEXTS[3:5]))
    ],
}


@pytest.fixture
def read(tmp_path):
    """A file's texts, with the reason in place of each broken record."""

    def read(content, *fields, name="a.json", **request):
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [item[1] for item in items(tmp_path / name, Request(fields or ("text",), **request))]

    return read


def documents(folder, *overrides, **source):
    recipe = write_recipe(folder, sources={"docs": {"path": "data", **source}}, split={"validation": 0})
    prepare(recipe, *overrides)
    return list(Dataset.open(folder / "out").documents())


TABLES = {
    "wrapped": ({"version": 1, "data": ROWS}, "text", "data.text"),
    "any key": ({"articles": ROWS, "authors": [{"name": "A"}]}, "text", "articles.text"),
    "nested": ({"response": {"docs": ROWS, "count": 200}}, "text", "response.docs.text"),
    "with roles": ({"data": [row | {"role": "user"} for row in ROWS]}, "text", "data.text"),
    "strings": ({"version": 1, "texts": TEXTS}, "texts"),
    "lists": (COLUMNS, "text"),
    "wrapped lists": ({"name": "A", "data": COLUMNS}, "text", "data.text"),
    "wrapped by id": ({"name": "A", "data": NAMED_FRAME.to_dict("index")}, "text", "data.text"),
    "columns": (json.loads(FRAME.to_json()), "text"),
    "one column": (json.loads(FRAME[["text"]].to_json()), "text"),
    "named columns": (json.loads(NAMED_FRAME.to_json()), "text"),
    "index": (json.loads(FRAME.to_json(orient="index")), "text"),
    "named index": (json.loads(NAMED_FRAME.to_json(orient="index")), "text"),
    "split": (json.loads(FRAME.to_json(orient="split")), "text", "data.text"),
    "table": (json.loads(FRAME.to_json(orient="table")), "text", "data.text"),
}


@pytest.mark.parametrize("chunk_bytes", [1 << 20, 500], ids=["small", "streamed"])
@pytest.mark.parametrize("shape", TABLES)
def test_records_under_a_key_or_in_columns_are_records(read, tmp_path, monkeypatch, shape, chunk_bytes):
    monkeypatch.setattr(streams, "CHUNK_BYTES", chunk_bytes)
    value, *fields = TABLES[shape]
    for field in fields:
        for indent in (None, 0, 2):
            assert read(json.dumps(value, indent=indent), field) == TEXTS
        assert read(value, field, whole_rows=True) == TEXTS
        assert read(gzip.compress(json.dumps(value).encode()), field, name="a.json.gz") == TEXTS
    (file,) = list_files([str(tmp_path / "a.json")]).files
    assert len(list(read_records(file, Request((), whole_rows=True)))) == 200


@pytest.mark.parametrize("field", ["text", "data.text"])
def test_a_wrapper_is_read_whole_among_small_files_and_when_large(tmp_path, monkeypatch, field):
    write_rows(tmp_path / "data/a.json", [{"version": 1, "data": ROWS[:2]}])
    write_rows(tmp_path / "data/b.jsonl", [{"version": 1, "data": ROWS[2:4]}])
    write_rows(tmp_path / "data/c.json", [{"version": 1, "data": []}])
    assert documents(tmp_path, text=field) == TEXTS[:4]
    write_rows(tmp_path / "data/d.json", [{"about": "x" * 70_000, "data": ROWS[4:]}])
    monkeypatch.setattr("lmcore.sources.units.GROUP_LENGTHS", ())
    monkeypatch.setattr(fingerprints, "SPAN_BYTES", 1000)
    assert documents(tmp_path, "tokenizer.keep=true", text=field) == TEXTS


def test_each_wrapped_record_has_its_own_line(tmp_path):
    (tmp_path / "a.json").write_text('{"data": [\n' + ",\n".join(map(json.dumps, ROWS)) + "\n]}")
    assert list(items(tmp_path / "a.json", Request())) == list(enumerate(TEXTS, 2))


@pytest.mark.parametrize(
    ("start", "row", "end"),
    [('{"data": [', '{"text": "%s"},', '{"text": ""}]}'), ('{"text": [', '"%s",', '""], "id": %s}')],
)
def test_a_wrapper_may_be_larger_than_a_record(tmp_path, monkeypatch, start, row, end):
    for module in ("json_cursor", "formats", "streams"):
        monkeypatch.setattr(f"lmcore.sources.readers.{module}.MAX_RECORD_BYTES", 4 << 20)
    (tmp_path / "a.json").write_text(start + row % ("x" * 10_000) * 4000 + end.replace("%s", str([0] * 4001)))
    tracemalloc.start()
    size = sum(len(text) for _, text in items(tmp_path / "a.json", Request()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size == 40_000_000 > 2 * peak


@pytest.mark.parametrize(
    ("value", "fields", "expected"),
    [
        ({"id": 1, "messages": TURNS}, ["messages.content"], "Hi\nHello"),
        ({"log": TURNS * 50}, ["log.content"], "\n".join(["Hi\nHello"] * 50)),
        ({"messages": [{"content": "a"}, {"content": "b"}]}, ["messages.content"], "a\nb"),
        ({"title": "T", "text": ["a", "b"], "tags": ["x", "y"]}, ["text"], "a\nb"),
        ({"paragraphs": ["a"] * 30, "strains": ["x"] * 30}, ["paragraphs"], "\n".join("a" * 30)),
        ({"text": ["a", "b"]}, ["text"], "a\nb"),
        ({"title": "T", "sections": [{"body": "a"}, {"body": "b"}]}, ["title", "sections.body"], "T\na\nb"),
        ({"text": "post", "replies": [{"text": "a"}, {"text": "b"}]}, ["text"], "post"),
        ({"title": {"en": "T", "fr": "U"}, "text": {"en": "a", "fr": "b"}}, ["text.en"], "a"),
    ],
)
def test_one_conversation_poem_or_article_stays_one_document(read, value, fields, expected):
    assert read(value, *fields) == read(json.dumps(value, indent=1), *fields) == [expected]


def test_wrapped_conversations_and_poems_are_a_document_each(read):
    chats = {"conversations": [{"messages": TURNS}] * 3}
    assert (
        read(chats, "messages.content") == read(chats, "conversations.messages.content") == ["Hi\nHello"] * 3
    )
    assert read({"id": [1, 2], "messages": [TURNS] * 2}, "messages.content") == ["Hi\nHello"] * 2
    assert read({"poems": [{"lines": ["a", "b"]}] * 3}, "poems.lines") == ["a\nb"] * 3


@pytest.mark.parametrize(
    ("value", "records", "expected"),
    [
        ({"train": ROWS[:5], "test": ROWS[5:7]}, "test", TEXTS[5:7]),
        ({"a": {"rows": ROWS[:2]}, "b": {"rows": ROWS[2:4]}}, "b.rows", TEXTS[2:4]),
        ({"text": "About this file", "data": ROWS}, "data", TEXTS),
        ({"text": "About this file", "data": ROWS}, ".", ["About this file"]),
        ({"text": TEXTS}, "text", TEXTS),
        ({"version": 1, **COLUMNS}, "text", TEXTS),
        ({"text": TEXTS}, ".", ["\n".join(TEXTS)]),
    ],
)
def test_records_settles_a_doubt(tmp_path, value, records, expected):
    for name in ("a.json", "b.json"):
        write_rows(tmp_path / "data" / name, [value])
    with pytest.raises(InputError, match="`records"):
        documents(tmp_path, "bad_records=skip")
    assert documents(tmp_path, records=records) == expected * 2


def test_records_applies_to_each_page_of_a_file(read):
    pages = [{"data": ROWS[:2]}, {"data": ROWS[2:3]}]
    assert "set `records: data`" in read(jsonl(pages))[0]
    for content in (jsonl(pages), pages):
        assert read(content, records="data") == read(content, "data.text", records="data") == TEXTS[:3]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", {"rows": ROWS}),
        ("a.json", {"data": "words", "text": "a"}),
        ("a.json", ROWS),
        ("a.jsonl", jsonl(ROWS * 10)),
        ("a.csv", "text\na\n"),
        ("a.txt", "words"),
        ("a.parquet", columnar(pq.ParquetWriter)),
    ],
    ids=lambda value: value if str(value).startswith("a.") else "",
)
def test_records_that_cannot_apply_is_refused(read, name, content):
    with pytest.raises(InputError, match="`records`"):
        read(content, name=name, records="data")


def test_a_wrapper_cut_short_is_refused_but_one_broken_record_is_skipped(read):
    with pytest.raises(InputError, match="not valid JSON"):
        read(json.dumps({"data": ROWS})[:-30])
    for broken in ('{"text": "cut', '{"text": "a",}', '{"text": "a"} more'):
        assert read(broken)[0].startswith("it is not valid JSON")
    assert read('{"a": ' * 3000 + "1" + "}" * 3000) == ["the JSON is nested too deeply"]


def test_a_field_that_a_table_lacks_breaks_each_row(read):
    assert [reason[:45] for reason in read(FRAME.to_json(), "body")] == [
        "there is no field 'body'. Fields found: 'id',"
    ] * 200


def test_a_long_list_on_the_only_line_of_json_lines_is_a_doubt(read):
    with pytest.raises(InputError, match="`records`"):
        read({"articles": ROWS}, "articles.text", name="a.jsonl")


def test_columns_of_different_lengths_are_refused(read):
    with pytest.raises(InputError, match="do not have the same rows"):
        read({"data": {"q": ["a", "b"], "a": ["c"]}}, "q", "a", records="data")


def test_each_paragraph_of_squad_is_a_document(read):
    field = "data.paragraphs.context"
    assert read(SQUAD, field) == read(SQUAD, "context") == read(SQUAD, "paragraphs.context") == TEXTS[:5]
    assert read(SQUAD, "context", records="data.paragraphs") == TEXTS[:5]
    assert read(jsonl([SQUAD, SQUAD]), field, name="a.jsonl") == TEXTS[:5] * 2
    assert read(columnar(pq.ParquetWriter, [SQUAD]), field, name="a.parquet") == TEXTS[:5]
    assert read(SQUAD, "data.paragraphs.qas.question") == ["Why?"] * 5
    assert read(SQUAD, "data.title", field)[2] == "\n".join(["Two", *TEXTS[3:5]])


def test_a_row_without_one_of_several_fields_reads_as_with_a_null(tmp_path, monkeypatch):
    rows = [{"instruction": text, "output": "Yes"} for text in TEXTS]
    rows[150]["input"] = "This"
    write_rows(tmp_path / "data/a.jsonl", rows)
    expected = ["\n".join(filter(None, (row["instruction"], row.get("input"), "Yes"))) for row in rows]
    for span_bytes in (1 << 20, 3000):
        monkeypatch.setattr("lmcore.sources.units.GROUP_LENGTHS", ())
        monkeypatch.setattr(fingerprints, "SPAN_BYTES", span_bytes)
        folder = f"output=out{span_bytes}"
        recipe = write_recipe(tmp_path, split={"validation": 0})
        prepare(recipe, folder, "sources.docs.text=[instruction, input, output]")
        assert list(Dataset.open(tmp_path / f"out{span_bytes}").documents()) == expected
        with pytest.raises(InputError, match="no field 'imput'"):
            prepare(recipe, folder, "sources.docs.text=[instruction, imput]", "bad_records=skip")


def test_a_whole_file_may_lack_one_of_several_fields(tmp_path):
    write_rows(tmp_path / "data/a.jsonl", [{"q": "One"}])
    write_rows(tmp_path / "data/b.jsonl", [{"q": "Two", "a": "Yes"}])
    assert documents(tmp_path, text=["q", "a"]) == ["One", "Two\nYes"]


def test_a_row_with_none_of_the_fields_is_broken(read):
    assert read([{"a": "x", "b": "y"}, {"c": "z"}], "a", "b")[1].startswith("there is no field 'a'")


@pytest.mark.parametrize("field", ["messages.content", "messages.content.text"])
@pytest.mark.parametrize(
    "between",
    [
        {"role": "assistant", "tool_calls": [{"name": "f"}]},
        {"role": "assistant", "content": None},
        {"role": "user", "content": [{"type": "image", "image": "a.png"}]},
    ],
)
def test_a_turn_without_text_leaves_the_other_turns(read, field, between):
    parts = [{"type": "text", "text": "Look"}, {"type": "image"}, {"type": "text", "text": "here"}]
    row = {"messages": [between, TURNS[0], between, {"role": "user", "content": parts}]}
    assert read(jsonl([row, row]), field) == ["Hi\nLook\nhere"] * 2
    assert read(row, field) == ["Hi\nLook\nhere"]


def test_a_field_that_no_turn_has_is_missing():
    broken = document_text(Record(1, {"messages": TURNS}), ["messages.contnet"])
    assert "Fields found: 'messages.role', 'messages.content'" in broken.reason


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (r"Open C:\temp\notes", r"Open C:\temp\notes"),
        ("Ends in C:\\", "Ends in C:\\"),
        (r"\\server\share", r"\\server\share"),
        (r'"Open C:\temp, \"now\""', r'Open C:\temp, "now"'),
        (r'"a, C:\\"', "a, C:\\"),
        ('"one \\"\ntwo\\", C:\\temp"', 'one "\ntwo", C:\\temp'),
    ],
)
def test_a_backslash_escapes_only_quotes_and_itself_in_a_quoted_cell(read, cell, expected):
    for content in (f"id,text\n1,{cell}\n2,b\n", f'text,path\n{cell},C:\\x\n"b",\\\n'):
        assert read(content, name="a.csv", quotes="backslash") == [expected, "b"]


@pytest.mark.parametrize("between", ["\n", "  \n", "\n\n", "short\n"])
def test_stray_quotes_in_a_tsv_are_found_across_blank_and_short_lines(read, between):
    rows = 'id\ttext\n1\t"Wait here\n%s2\tplain\n3\tshe left."\n'
    found = read(rows % between, name="a.tsv")
    assert "quotes: false" in found[0]
    assert [found[0], *found[-2:]] == read(rows % "", name="a.tsv")


def test_a_quoted_tsv_cell_may_hold_paragraphs_and_code(read):
    cells = ["One.\n\nTwo.", "def f():\n\tx = 1\n\n\treturn x", "Prices:\n\nitem\tcost\tunit"]
    assert read("id\ttext\n" + "".join(f'1\t"{cell}"\n' for cell in cells), name="a.tsv") == cells


def test_a_post_is_not_taken_for_a_wrapper_around_its_replies(tmp_path):
    write_rows(tmp_path / "data/a.json", [{"body": "The post", "comments": [{"text": "a"}, {"text": "b"}]}])
    with pytest.raises(InputError, match="Name the right one in `records`"):
        documents(tmp_path)
    assert documents(tmp_path, text="body") == ["The post"]
    assert documents(tmp_path, records="comments") == ["a", "b"]


@pytest.mark.parametrize("form", ["{0}\n{0}\n", "[{0}, {0}]"])
def test_each_page_of_records_is_unwrapped(tmp_path, form):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.json").write_text(form.format('{"page": 1, "data": [{"text": "a"}, {"text": "b"}]}'))
    assert documents(tmp_path, text="data.text") == ["a", "b", "a", "b"]


def test_fields_of_one_list_go_item_by_item_and_nan_is_null(read):
    row = {"title": float("nan"), "qa": [{"q": "Q1", "a": "A1"}, {"q": "Q2"}, {"q": "Q3", "a": "A3"}]}
    assert read([row], "title", "qa.q", "qa.a") == ["Q1\nA1\nQ2\nQ3\nA3"]


def test_a_file_in_which_no_record_has_a_field_is_named(tmp_path):
    write_rows(tmp_path / "data/a.jsonl", [{"q": "One"}, {"q": "Two", "a": "Yes"}])
    write_rows(tmp_path / "data/b.jsonl", [{"q": "Three", "answer": "No"}])
    recipe = write_recipe(tmp_path, sources={"docs": {"path": "data", "text": ["q", "a"]}})
    assert [prepare(recipe)["missing_fields"] for _ in range(2)] == [{"a": ["docs: b.jsonl"]}] * 2


def test_a_datasets_name_beside_many_strings_is_no_title(tmp_path):
    write_rows(tmp_path / "data/a.json", [{"name": "set", "version": "1.0", "text": sentences(30)}])
    with pytest.raises(InputError, match="Set `records: text`"):
        documents(tmp_path)
    assert documents(tmp_path, records="text") == sentences(30)
