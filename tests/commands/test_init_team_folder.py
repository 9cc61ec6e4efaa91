"""`lmcore init` on the files that a team really has."""

import json

import pytest

from lmcore import Dataset
from lmcore.commands.init.drafting import write_starter
from lmcore.errors import InputError

from sample_documents import docx_of, news_page, pdf_of, tar_of, workbook_of, zip_of
from support import PROSE, prepare, sentences, write_files, write_picture

PAYROLL = [
    ["name", "ssn", "salary", "notes"],
    *([f"Person {n}", f"219-09-999{n}", 5000, PROSE] for n in range(3)),
]


def csv_of(rows):
    return "".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in rows)


def lines(texts, field="text"):
    return "".join(json.dumps({field: text}) + "\n" for text in texts)


def init_and_prepare(folder, files, path="data"):
    write_files(folder / "data", files)
    starter = write_starter(str(folder / path), folder / "recipe.yaml")
    summary = prepare(folder / "recipe.yaml", "tokenizer={type: char}")
    dataset = Dataset.open(folder / "out/recipe")
    return (
        starter,
        summary,
        [sorted({row["path"] for row in dataset.rows(split)}) for split in ("train", "validation")],
    )


def test_one_root_with_excludes_and_a_reason_for_each_file_left_out(tmp_path):
    read = {
        "README.md": f"{PROSE}\nAsk jane@a.org.",
        "src/app.py": 'DB = "postgres://app:hunter22@db/app"',
        "site/a.html": news_page(),
        "memo.docx": docx_of("A memo."),
        "paper.pdf": pdf_of([["A paper."]]),
    }
    left_out = {
        "hr/payroll.csv": csv_of(PAYROLL),
        "hr/contacts.csv": csv_of([["Name", "Mail"], ["Jane", "jane@a.org"]]),
        "sales.xlsx": workbook_of(Q1=[["Sales"], [], ["region", "units", "total"], ["North", 3, 4.5]]),
        "src/settings.json": '{"description": "My little app for notes and things"}',
        "broken.docx": "Not one.",
    }
    others = {
        "book.xlsx": workbook_of(Notes=[["text"], ["A note."]], Payroll=PAYROLL),
        "old.zip": zip_of({"a.md": "Old.", "payroll.csv": csv_of(PAYROLL), "id_rsa": "x"}),
        "scan.pdf": pdf_of([None]),
        ".git/HEAD": "",
        ".gitignore": "build/",
        "build/a.txt": "Built.",
    }
    starter, summary, (train, _) = init_and_prepare(tmp_path, read | left_out | others)
    (source,) = starter.sources.values()
    assert source["exclude"] == sorted(
        f"/{name}" for name in [*left_out, "book.xlsx/Payroll", "old.zip/payroll.csv"]
    )
    assert train == sorted([*read, "book.xlsx/Notes", "old.zip/a.md"])
    reasons = dict(message.removeprefix(f"{tmp_path}/data/").split(": ", 1) for message in starter.left_out)
    assert reasons["hr/payroll.csv"].startswith("it is a table of personal data ('ssn'")
    assert "personal data" in reasons["hr/contacts.csv"] and "table of numbers" in reasons["sales.xlsx"]
    assert "a program's settings" in reasons["src/settings.json"]
    assert "OCR" in reasons["scan.pdf"] and summary["documents"]["dropped"]["scan"] == 1
    assert starter.passed_over_because[str(tmp_path / "data/build")] == "ignored by git"
    assert starter.passed_over_because[str(tmp_path / "data/old.zip/id_rsa")] == "keys or credentials"
    assert starter.clean == {"secrets": "mask", "pii": ["email"]}
    assert summary["documents"]["masked"] == {"email": 1, "password": 1}


def test_a_tables_text_is_offered_and_its_personal_columns_are_not(tmp_path):
    rows = [
        ["email", "phone", "question"],
        *([f"someone.{n}@example.org", "415-555-0132", text] for n, text in enumerate(sentences(9))),
    ]
    starter, _, _ = init_and_prepare(tmp_path, {"tickets.csv": csv_of(rows)})
    assert starter.notes[0] == "data: 1 file (csv); the text is in 'question'"
    write_files(tmp_path, {"payroll.csv": csv_of(PAYROLL)})
    with pytest.raises(InputError, match="table of personal data"):
        write_starter(str(tmp_path / "payroll.csv"), tmp_path / "other.yaml")


@pytest.mark.parametrize("path", ["data", "data/set.tgz"])
def test_the_splits_and_fields_inside_an_archive(tmp_path, path):
    members = {
        "train.jsonl": lines(sentences(5), "body"),
        "valid.jsonl": lines(sentences(2, 9), "body"),
        "README.md": "Card",
    }
    _, summary, splits = init_and_prepare(tmp_path, {"set.tgz": tar_of(members, "gz")}, path)
    assert splits == [["set.tgz/train.jsonl"], ["set.tgz/valid.jsonl"]]
    assert summary["documents"]["read"] == 7
    assert [path.rpartition("/")[2] for path in summary["passed_over"]] == ["README.md"]


def test_webdataset_shards_are_vision(tmp_path):
    picture = write_picture(tmp_path / "a.png", 1).read_bytes()
    write_files(
        tmp_path / "data", {"0.tar": tar_of({"a.png": picture, "a.txt": "A square.", "a.json": "{}"})}
    )
    starter = write_starter(str(tmp_path / "data"), tmp_path / "recipe.yaml")
    assert (starter.vision, starter.trainable) == ({"path": "data"}, True)


@pytest.mark.parametrize(
    "title", [["Department:", "Support"], ["Exported by", "Ann"], ["Report", None, "2026-03-31"]]
)
def test_a_title_of_several_cells_is_not_the_header(tmp_path, title):
    rows = [
        title,
        [],
        ["id", "date", "description"],
        *([n, "2026-01-01", text] for n, text in enumerate(sentences(5))),
    ]
    starter, summary, _ = init_and_prepare(tmp_path, {"a.xlsx": workbook_of(A=rows)})
    assert (starter.sources["data"]["text"], summary["documents"]["kept"]) == ("description", 5)


def test_source_code_is_not_taken_for_a_dataset(tmp_path):
    files = {"src/train.py": 'END = "<|endoftext|>"', "src/eval.py": "x = 1", "src/test/A.java": "class A {}"}
    starter, _, (train, _) = init_and_prepare(tmp_path, files)
    assert (starter.sources, train) == ({"data": {"path": "data"}}, sorted(files))


def test_it_repeats_no_secret(tmp_path):
    files = {
        "old.txt": "Zugang für DB: password=Grün22xyz für alle".encode("cp1252"),
        "b.csv": "a@a.org,hunter22\nb@a.org,x\n",
    }
    starter, _, _ = init_and_prepare(tmp_path, files)
    said = str(starter) + (tmp_path / "recipe.yaml").read_text()
    assert "für" in said and "22" not in said.replace(str(tmp_path), "")
