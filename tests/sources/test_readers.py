import bz2
import codecs
import json
import lzma

import pyarrow.parquet as pq
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from sample_files import COMPRESSORS, FILES, TEXT_FILES, TEXTS, chunked, columnar, items, jsonl, prepare_file

from lmcore.base.errors import InputError
from lmcore.sources.listing import list_files
from lmcore.sources.readers import (
    joined_files,
    json_lines,
    json_values,
    plain_text,
    read_records,
)
from lmcore.sources.readers.json_cursor import Cursor
from lmcore.sources.readers.records import Broken, Request


@pytest.fixture
def read(tmp_path):
    """A file's texts, with the line number in place of each broken record."""

    def read(name, content, **request):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [
            item[0] if isinstance(item, Broken) else item[1]
            for item in items(tmp_path / name, Request(**request))
        ]

    return read


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("name", FILES)
def test_every_format_and_compression_gives_the_text_as_typed(read, name, suffix):
    content, compress = FILES[name], COMPRESSORS[suffix]
    assert read(name + suffix, compress(content[:50]) + compress(content[50:])) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "gb18030"])
@pytest.mark.parametrize("name", TEXT_FILES)
def test_saved_on_windows(read, name, encoding):
    mark = codecs.BOM_UTF16_BE if encoding == "utf-16-be" else b""
    assert (
        read(name, mark + TEXT_FILES[name].replace("\n", "\r\n").encode(encoding), encoding="gb18030")
        == TEXTS
    )


@pytest.mark.parametrize("suffix", [".gz", ".zst", ".bz2", ".xz"])
def test_an_archive_cut_anywhere_is_refused(read, suffix):
    whole = COMPRESSORS[suffix](FILES["a.jsonl"])
    for size in range(len(whole)):
        with pytest.raises(InputError, match="cut short"):
            read("a.jsonl" + suffix, whole[:size])


@pytest.mark.parametrize(
    "name", ["a.parquet", "stream.arrow", "file.arrow", "a.tfrecord-00000-of-00008", "array.json"]
)
@pytest.mark.parametrize("missing", [1, 8, 20])
def test_a_file_cut_short_is_refused_even_when_skipping(tmp_path, name, missing):
    with pytest.raises(InputError, match=name):
        prepare_file(tmp_path, name, FILES[name][:-missing], "bad_records=skip")


@pytest.mark.parametrize(
    "write", [jsonl, lambda rows: columnar(pq.ParquetWriter, rows)], ids=["jsonl", "parquet"]
)
def test_nested_listed_and_joined_fields(read, write):
    rows = [{"title": "T", "meta": {"body": ["a", "", "b"]}}, {"title": None, "meta": {"body": ["c"]}}]
    assert read("data", write(rows), fields=("title", "meta.body")) == ["T\na\n\nb", "c"]


def test_large_blocks_read_as_small_ones_do(read):
    regular = jsonl() * 400
    assert len(regular) in json_lines.ARROW_BLOCK_BYTES
    for odd, expected in [
        ("", []),
        ('{"text": "x", "id": 7, "score": NaN}\n', ["x"]),
        ('\n{"text": null}\n', [""]),
        ('{"Text": "x"}\n', ["x"]),
        ('{"id": "no text"}\n', [2801]),
        ('{"text": 7}\n', [2801]),
        ('{"text": "\\ud800"}\n', [2801]),
        ('{"text": "a"}{"text": "b"}\n\n', [2801]),
    ]:
        assert read("a.jsonl", regular + odd + regular) == TEXTS * 400 + expected + TEXTS * 400


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", b'{"text": \n{"text": "a"}\n[1]\n{"text": "\xff"}\n{"text": "b"}', [1, "a", 3, 4, "b"]),
        ("a.csv", b'id,text\n1,"open\n2,a\n3,b,c\n4\n5,"d"\n', [2, "a", 4, 5, "d"]),
        ("a.json", b'[{"text": "a"},\n7,\n{"text": {}}, {"text": "b"}]', ["a", 2, 3, "b"]),
        ("wiki_00", b'<doc id="1">\nlost\n<doc id="2">\na\n</doc>\n<doc id="3">\ncut', [1, "a", 6]),
        ("a.tfrecord", FILES["a.tfrecord-00000-of-00008"].replace(b"007", b"008"), [1, *TEXTS[1:]]),
    ],
)
def test_reading_goes_on_after_a_broken_record(read, name, content, expected):
    assert read(name, content) == expected


def test_skipped_records_are_counted_and_set_aside(tmp_path):
    content = '{"text": "a"}\nnonsense\n{"text": ""}\n'
    documents = prepare_file(tmp_path, "a.jsonl", content, "bad_records=skip")["documents"]
    assert documents == {"read": 3, "kept": 1, "dropped": {"empty": 1, "bad_record": 1}}
    entry = json.loads((tmp_path / "out/dataset/bad_records.jsonl").read_text())
    assert (entry["path"], entry["line"], entry["reason"][:20]) == ("a.jsonl", 2, "it is not valid JSON")
    with pytest.raises(InputError, match="line 2"):
        prepare_file(tmp_path, "a.jsonl", content)


@pytest.mark.parametrize("bad_records", ["stop", "skip"])
@pytest.mark.parametrize(
    ("name", "content", "source", "expected"),
    [
        ("a.csv", "题目,内容\n静夜思,床前明月光\n".encode("gbk"), {"text": "内容"}, "Set `encoding`"),
        (
            "a.jsonl",
            jsonl([{"text": t} for t in ("床前", "明月光", "联通")]).encode("gbk"),
            {},
            "Set `encoding`",
        ),
        ("a.txt", "café".encode("cp1252"), {}, "Set `encoding`"),
        ("a.txt", "café", {"encoding": "latin-1"}, "it is UTF-8"),
        ("a.txt", "some text".encode("utf-16-le"), {}, "utf-16le"),
        ("a.txt", "some text".encode("utf-32"), {}, "UTF-32"),
        ("a.csv", "1,first\n2,second\n", {}, "add a header row"),
        ("a.csv", "Title\nid;body\n1;a\n2;b\n", {}, "Columns found: 'id', 'body'"),
        ("a.csv", "text,text\na,b\n", {}, "several columns"),
        ("a.tsv", 'id\ttext\n1\t"Hi" she said\n', {}, "quotes: false"),
        ("a.parquet", FILES["a.parquet"], {"text": "body"}, "Fields found: 'id', 'text'"),
        ("a.json", '{"data": {"body": "x"}}', {}, "Fields found: 'data.body'"),
        ("a.png", b"\x89PNG\r\n", {}, "a picture"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", {}, "git lfs pull"),
        ("paper", b"%PDF-1.4", {}, "a PDF"),
        ("a.xlsx", b"PK\x03\x04", {}, "damaged or cut short"),
        ("dump.xml.bz2", bz2.compress(b"<mediawiki xmlns="), {}, "wikiextractor.WikiExtractor"),
    ],
)
def test_what_cannot_be_read_names_its_cause(tmp_path, name, content, source, expected, bad_records):
    with pytest.raises(InputError, match=expected):
        prepare_file(tmp_path, name, content, f"bad_records={bad_records}", **source)


def test_quotes_can_be_ordinary_characters(read):
    assert read("a.tsv", 'id\ttext\n1\t"Hi" she said\n', quotes=False) == ['"Hi" she said']


def test_prose_is_not_taken_for_a_table_or_json(read):
    for text in (
        "Text, he said, is text.\nMore, more, more.\n",
        "[1] A footnote\n",
        '{"a": 1} is an object\n',
    ):
        assert read("a.txt", text) == [text]


@given(st.text(alphabet="a é\n|", max_size=80), st.integers(1, 20), st.sampled_from([None, "||"]))
def test_plain_text_loses_nothing_however_it_arrives(text, size, separator):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain_text, "MAX_DOCUMENT_BYTES", 12)
        request = Request(separator=separator)
        records = list(plain_text.split_documents(chunked(text.replace("\n", "\r\n"), size), request))
        assert records == list(plain_text.split_documents([text], request))
    assert all(len(value) <= 12 for _, value in records)
    joined = "".join(value.decode() for _, value in records)
    assert joined == text if not separator else joined.rstrip() == text.replace("||", "").rstrip()


@given(
    st.lists(st.fixed_dictionaries({"text": st.text(), "n": st.floats(allow_nan=False)})), st.integers(1, 30)
)
def test_a_json_array_reads_the_same_however_it_arrives(rows, size):
    records = list(json_values.top_level_values(Cursor(chunked(json.dumps(rows, indent=1), size)), Request()))
    assert records == [(2 + 4 * number, row) for number, row in enumerate(rows)]


def test_spaces_after_every_delimiter_are_not_text(read):
    assert read("a.csv", 'id, text\n1, "a, b"\n2, c\n') == ["a, b", "c"]


@pytest.mark.parametrize("suffix", [".gz", ".zst", ".bz2", ".xz"])
def test_a_damaged_later_member_is_refused(read, suffix):
    member = COMPRESSORS[suffix](FILES["a.jsonl"])
    with pytest.raises(InputError, match="damaged"):
        read("a.jsonl" + suffix, member + b"?" + member[1:])


def test_padding_between_members_hides_nothing(read):
    member = lzma.compress(FILES["a.jsonl"])
    assert read("a.jsonl.xz", member + bytes(4) + member + bytes(4)) == TEXTS * 2


@pytest.mark.parametrize(
    ("name", "content", "settings", "expected"),
    [
        ("one.csv", 'text\na, b\n"c; d"\n', {}, ["a, b", "c; d"]),
        ("cat.csv", 'id,text\n1,a\n\ufeff"text","id"\nb,2\n', {}, ["a", "b"]),
        ("titled.csv", "Sheet:,Text\nid,text\n1,a\n", {}, ["a"]),
        ("part-00000", "id,text\n1,a\n", {}, ["a"]),
        ("titled.txt", 'My table\n\nid\ttext\n1\t"a\nb"\n', {}, ["a\nb"]),
        ("stray.tsv", 'id\ttext\n1\t"open\n2\ta\n3\t12"\n', {}, [2, "a", '12"']),
        ("spark.csv", 'id,text\n1,"a \\"b\\" c"\n', {"quotes": "backslash"}, ['a "b" c']),
        ("chat.jsonl", '{"m": [{"content": "a"}, {"content": "b"}]}', {"fields": ("m.content",)}, ["a\nb"]),
    ],
)
def test_tables_as_other_tools_leave_them(read, name, content, settings, expected):
    assert read(name, content, **settings) == expected


LINES = st.sampled_from(
    [
        *[b'{"text": "a"}', b'{"id": 1, "text": "\\u5e8a\\n"}', '{"text": "é\u2028"}\r'.encode()] * 12,
        *[b"", b'{"text": null}', b'{"Text": "b"}', b'{"text": "\xff"}', b'{"id": "\xff", "text": "c"}'],
        *[b'{"text": "d"', b'{"text": "e"}{"text": "f"}', b'{"text": "g", "x": [', b'{"text": "h"}]}'],
        *[b'\xef\xbb\xbf{"text": "i"}', b'{"text": "j", "text": "k"}', b'{"text": "\\ud800"}'],
    ]
)


@given(st.lists(st.tuples(st.lists(LINES, max_size=3), st.booleans()), min_size=2, max_size=4))
@example([([b'{"text": "g", "x": ['], True), ([b'{"text": "h"}]}', b'{"text": "e"}{"text": "f"}'], True)])
def test_small_files_read_together_give_what_each_gives_alone(tmp_path_factory, contents):
    folder = tmp_path_factory.mktemp("small")
    for number, (lines, ended) in enumerate(contents):
        (folder / f"{number}.jsonl").write_bytes(b"\n".join(lines) + b"\n" * ended)
    files = list_files([str(folder)]).files
    if joined := joined_files.read(files, Request()):
        names, (lines, texts) = joined
        assert list(zip(names.to_pylist(), lines, texts.to_pylist(), strict=True)) == [
            (file.name, record.line, record.value["text"])
            for file in files
            for record in read_records(file, Request())
        ]
    else:
        assert not all(lines and set(lines) == {b'{"text": "a"}'} for lines, _ in contents)


def test_spanish_is_not_taken_for_a_tar_file(tmp_path):
    (tmp_path / "a.txt").write_text(text := "a" * 255 + " gustar mucho")
    assert [one.value for one in read_records(list_files([str(tmp_path)]).files[0], Request())] == [
        text.encode()
    ]


@pytest.mark.parametrize("content", ["id\ttext\t\n1\ta\t\n2\tb\t\n", "id\ttext\n1\ta\n  \n2\tb\n"])
def test_an_untidy_table_named_txt_is_still_a_table(tmp_path, content):
    (tmp_path / "a.txt").write_text(content)
    (file,) = list_files([str(tmp_path)]).files
    assert [record.value["text"] for record in read_records(file, Request())] == ["a", "b"]
