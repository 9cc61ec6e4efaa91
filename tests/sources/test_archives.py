"""zip and tar files as folders."""

import gzip
import io
import json
import tarfile

import pyarrow.parquet as pq
import pytest
from sample_files import FILES, TEXTS

from lmcore import Dataset
from lmcore.dataset.verification import find_problems
from lmcore.errors import InputError
from lmcore.sources.readers import archives

from sample_documents import docx_of, tar_of, workbook_of, zip_of
from support import (
    prepare,
    prepare_folder,
    texts_by_path,
    why_passed_over,
    write_files,
    write_picture,
    write_recipe,
)

PACKERS = {
    "a.zip": zip_of,
    "A.ZIP": zip_of,
    "a.tar": tar_of,
    "a.tgz": lambda members: tar_of(members, "gz"),
    "a.tar.xz": lambda members: tar_of(members, "xz"),
}
FOLDER = {
    "README.md": "Read me.",
    "notes/é.txt": "A note.",
    "notes/draft.txt": "A draft.",
    "rows.jsonl.gz": gzip.compress(b'{"text": "A row."}\n'),
    "memo.docx": docx_of("A memo."),
    "sheet.xlsx": workbook_of(A=[["text"], ["A cell."]]),
    "inner.zip": zip_of({"deep.md": "Deep."}),
    "logo.png": b"\x89PNG",
    "id_rsa": "key",
    ".git/config": "x",
    ".git/HEAD": "x",
    "tool": b"\x7fELF\0\0",
}


@pytest.mark.parametrize("name", PACKERS)
def test_an_archive_reads_as_its_folder_would(tmp_path, name):
    loose = prepare_folder(tmp_path / "loose", FOLDER, {"exclude": "draft*"})
    packed = prepare_folder(tmp_path, {name: PACKERS[name](FOLDER)}, {"exclude": "draft*"})
    texts = texts_by_path(tmp_path / "loose")
    assert sorted(texts) == [
        "README.md",
        "inner.zip/deep.md",
        "memo.docx",
        "notes/é.txt",
        "rows.jsonl.gz",
        "sheet.xlsx",
    ]
    assert texts_by_path(tmp_path) == {f"{name}/{path}": text for path, text in texts.items()}
    reasons = why_passed_over(loose, tmp_path / "loose")
    assert why_passed_over(packed, tmp_path) == {f"{name}/{path}": why for path, why in reasons.items()}


@pytest.mark.parametrize("name", ["a.zip", "a.tgz"])
def test_members_too_large_for_memory_are_streamed_in_every_format(tmp_path, monkeypatch, name):
    monkeypatch.setattr(archives, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(archives, "HEAD_BUFFER_BYTES", 16)
    monkeypatch.setattr("tempfile.TemporaryFile", None)
    prepare_folder(tmp_path, {name: PACKERS[name](FILES)})
    assert sorted(Dataset.open(tmp_path / "out").documents()) == sorted(TEXTS * len(FILES))


def test_a_path_leads_into_an_archive_and_each_member_is_read_once(tmp_path):
    members = {"train/a.txt": "A.", "train/b.md": "B.", "valid/c.txt": "C.", "d.txt": "D."}
    sources = {
        "rest": {"path": "data"},
        "held": {"path": "data/a.zip/valid", "split": "validation"},
        "some": {"path": ["data/a.zip/*/a.txt", "data/a.zip/train/b.md"]},
    }
    prepare_folder(tmp_path, {"a.zip": zip_of(members)}, sources=sources)
    dataset = Dataset.open(tmp_path / "out")
    assert [list(dataset.documents(source=name)) for name in sources] == [["D."], ["C."], ["A.", "B."]]
    prepare_folder(
        tmp_path, {}, sources={"rest": {"path": "data/a.zip", "exclude": ["/train/a.txt", "valid/"]}}
    )
    assert list(texts_by_path(tmp_path)) == ["a.zip/train/b.md", "a.zip/d.txt"]
    with pytest.raises(InputError, match=r"a\.zip.*'vaild'"):
        prepare_folder(tmp_path, {}, sources={"rest": {"path": "data/a.zip/vaild"}})


@pytest.mark.parametrize(
    "sources",
    [
        {"t": {"path": "c/data"}, "v": {"path": "c/data/valid.txt", "split": "validation"}},
        {
            "t": {"path": "c/*/*.txt"},
            "v": {"path": "c/*/v*", "split": "validation"},
            "u": {"path": "c/data/a.txt"},
        },
        {"q": {"path": "c", "text": "q"}, "a": {"path": "c/qa.csv", "text": "a"}},
        {"a": {"path": "c", "text": "a"}, "q": {"path": "c", "text": "q"}},
        {"t": {"path": "c", "exclude": ["*.csv", "data/*", "!data/a.txt"]}},
    ],
)
def test_sources_share_an_archive_as_they_would_a_folder(tmp_path, sources):
    members = {"data/a.txt": "A.", "data/b.txt": "B.", "data/valid.txt": "V.", "qa.csv": "q,a\nWhy?,So.\n"}
    write_files(tmp_path / "c", members)
    write_files(tmp_path, {"c.zip": zip_of(members)})
    read = []
    for root in ("c", "c.zip"):
        paths = {name: source | {"path": root + source["path"][1:]} for name, source in sources.items()}
        prepare(write_recipe(tmp_path, sources=paths, split={"validation": 0}))
        read.append({name: list(Dataset.open(tmp_path / "out").documents(source=name)) for name in sources})
    assert read[0] == read[1]


def test_a_member_that_is_there_twice_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"holds 'a\.txt' twice"):
        prepare_folder(tmp_path, {"a.tar": tar_of({"a.txt": "Old.", "./a.txt": "New."})})


def test_a_tail_split_cuts_each_member(tmp_path):
    members = {f"{name}.txt": f"A line of {name}.\n" * 20 for name in "abc"}
    prepare_folder(tmp_path, {"a.zip": zip_of(members)}, split={"validation": 0.1, "by": "tail"})
    dataset = Dataset.open(tmp_path / "out")
    assert len(list(dataset.documents("validation"))) == 3
    assert not find_problems(dataset)


MEMBERS = {"a.txt": "A" * 600, "b.txt": "B" * 600}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.zip", zip_of(MEMBERS)[:-30]),
        ("a.zip", b""),
        ("a.zip", zip_of(MEMBERS).replace(b"a.txt", b"c.txt", 1)),
        ("a.tar", tar_of(MEMBERS)[:700]),
        ("a.tar", tar_of(MEMBERS)[:1536]),  # between two members
        ("a.tar", tar_of(MEMBERS)[:1600]),
        ("a.tar", tar_of(MEMBERS).replace(b"b.txt", b"c.txt")),
        ("a.tgz", tar_of(MEMBERS, "gz")[:-6]),
        ("outer.zip", zip_of({"a.tar": tar_of(MEMBERS)[:1536]})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_cut_or_damaged_archive_is_an_error(tmp_path, name, content):
    with pytest.raises(InputError, match=f"{name}.*cut short"):
        prepare_folder(tmp_path, {name: content, "good.txt": "Good."}, bad_records="skip")


def test_limits_on_nesting_and_expansion(tmp_path, monkeypatch):
    nested = zip_of({"b.zip": zip_of({"c.tar": tar_of({"d.txt": "Deep."})})})
    prepare_folder(tmp_path, {"a.zip": nested})
    assert list(texts_by_path(tmp_path)) == ["a.zip/b.zip/c.tar/d.txt"]
    with pytest.raises(InputError, match="nested 3 deep"):
        prepare_folder(tmp_path, {"a.zip": zip_of({"top.zip": nested})})
    monkeypatch.setattr(archives, "MIN_BUDGET_BYTES", 0)
    for content in (zip_of({"a.txt": "a" * 10**6}), zip_of({"b.zip": zip_of({"a.txt": "a" * 10**6})})):
        with pytest.raises(InputError, match="over 200 times its size"):
            prepare_folder(tmp_path, {"a.zip": content})


def test_links_locks_and_names_that_lead_out(tmp_path):
    with tarfile.open(fileobj=(content := io.BytesIO(tar_of({"../../up.txt": "Up."}))), mode="a") as archive:
        link = tarfile.TarInfo("link.txt")
        link.type, link.linkname = tarfile.SYMTYPE, __file__
        archive.addfile(link)
    locked = bytearray(zip_of({"a.txt": "Locked."}))
    locked[locked.index(b"PK\x01\x02") + 8] |= 1
    summary = prepare_folder(tmp_path, {"a.tar": content.getvalue(), "b.zip": bytes(locked)})
    assert texts_by_path(tmp_path) == {"a.tar/up.txt": "Up."}
    assert why_passed_over(summary, tmp_path) == {"a.tar/link.txt": "a link in an archive"}
    assert summary["unread"] == [{"path": "b.zip/a.txt", "reason": "locked"}]


def test_webdataset_shards_are_pictures_with_captions(tmp_path):
    pictures = [write_picture(tmp_path / f"{number}.png", number).read_bytes() for number in range(3)]
    members = {
        "1.txt": "One, password: hunter22\n",
        "0.png": pictures[0],
        "0.json": json.dumps({"caption": "Zero", "url": "http://a.test/0.png", "width": 40}),
        "1.png": pictures[1],
        "2.png": pictures[2],
        "2.cls": "7",
        "stray.txt": "Alone",
    }
    write_files(tmp_path / "data", {"shard-000.tar": tar_of(members)})
    summary = prepare(write_recipe(tmp_path, sources={}, vision={"path": "data"}, split={"validation": 0}))
    decode = Dataset.open(tmp_path / "out").tokenizer.decode
    rows = pq.read_table(tmp_path / "out/dataset/vision/train").to_pylist()
    answers = [
        decode([id for id, is_one in zip(row["input_ids"], row["is_answer"], strict=True) if is_one])
        for row in rows
    ]
    assert [row["path"] for row in rows] == [f"shard-000.tar/{number}.png" for number in range(3)]
    assert answers == ["Zero", "One, password: [PASSWORD]", "7"]
    assert why_passed_over(summary, tmp_path) == {"shard-000.tar/stray.txt": "in no sample"}
