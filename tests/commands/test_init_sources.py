"""Which source `lmcore init` gives each file, now and when more arrive."""

import functools
import http.server
import random
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmcore import Dataset
from lmcore.commands.init.drafting import write_starter
from lmcore.preparation.listing import list_sources
from lmcore.recipe import load_recipe

from support import prepare, sentences, write_jsonl, write_picture, write_rows

LOADING_SCRIPT = "import datasets\n\n\nclass News(datasets.GeneratorBasedBuilder):\n    pass\n"


def write(folder, name, field="text"):
    path, texts = folder / "data" / name, [f"{name} says: {text}" for text in sentences(3)]
    path.parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".parquet"):
        pq.write_table(pa.table({field: texts}), path)
    elif name.endswith((".jsonl", ".json")):
        write_jsonl(path, texts, field)
    elif name.endswith(".csv"):
        path.write_text(f"id,{field}\n" + "".join(f"1,{text}\n" for text in texts))
    elif name.endswith(".png"):
        write_picture(path, 0)
    else:
        path.write_text(LOADING_SCRIPT if name.endswith(".py") else texts[0])


def init(folder, path="data"):
    return write_starter(str(folder / path), folder / "recipe.yaml")


def sources_by_file(folder):
    """Each file that the recipe reads, with its source. A file that two sources read fails."""
    recipe, found = load_recipe(folder / "recipe.yaml"), {}
    for name, listing in list_sources(recipe).items():
        for file in listing.files:
            path = file.location.removeprefix(f"{folder}/data/")
            assert path not in found
            found[path] = recipe.sources[name]
    return found


def held_out(folder):
    return {name for name, source in sources_by_file(folder).items() if source.split == "validation"}


@pytest.mark.parametrize(
    ("training", "held"),
    [
        (
            ["train-00000-of-00004-2d5a1467.parquet", "train-00001-of-00004-deadbeef.parquet"],
            ["validation-00000-of-00001-869c898b.parquet"],
        ),
        (["train.jsonl", "blood test.txt", "contest.jsonl"], ["eval.jsonl", "heldout.jsonl", "test.csv"]),
        (["corpus.jsonl", "blood test.jsonl", "blood_test.jsonl"], ["holdout.jsonl", "corpus-valid.jsonl"]),
        (["en/train/a.txt", "fr/train/b.txt"], ["en/dev/c.txt", "en/test/d.txt", "fr/held_out/e.txt"]),
        (["x/split=train/part-0.parquet"], ["x/split=validation/part-0.parquet"]),
        (["wiki.train.raw", "wiki.notes.raw"], ["wiki.valid.raw", "wiki.test.raw"]),
        (["train-v1.1.json", "TrainSet.csv"], ["dev-v1.1.json", "test_matched.json", "TestSet.csv"]),
        (["c4-train.00000-of-01024.json"], ["c4-validation.00000-of-00008.json"]),
        (["blood test.txt", "test results.txt", "train times.txt", "testament.txt"], []),
        (["guide/a.md", "dev/b.md", "guide/validation.md", "form_validation.md"], []),
        (["valid.txt"], []),
    ],
)
def test_files_named_as_a_split_are_held_out(tmp_path, training, held):
    for name in training + held:
        write(tmp_path, name)
    init(tmp_path)
    assert set(sources_by_file(tmp_path)) == {*training, *held}
    assert held_out(tmp_path) == set(held)


def test_a_loading_script_is_passed_over(tmp_path):
    for name in ("train.jsonl", "eval.jsonl", "news.py"):
        write(tmp_path, name)
    assert init(tmp_path).passed_over == [str(tmp_path / "data/news.py")]
    prepare(tmp_path / "recipe.yaml")
    dataset = Dataset.open(tmp_path / "out/recipe")
    assert {row["path"] for row in dataset.rows("train")} == {"train.jsonl"}
    assert {row["path"] for row in dataset.rows("validation")} == {"eval.jsonl"}


def test_a_folder_of_source_code_is_read(tmp_path):
    for name in ("a.py", "b.py"):
        write(tmp_path, name)
    init(tmp_path)
    assert set(sources_by_file(tmp_path)) == {"a.py", "b.py"}


def test_files_that_arrive_later_are_read_by_the_source_that_suits_them(tmp_path):
    first = {"a.txt": "text", "b.jsonl": "text", "c.csv": "body", "news/d.jsonl": "story"}
    later = {"new/e.txt": "text", "new/f.csv": "body", "news/2027/g.jsonl": "story", "new/h.md": "text"}
    for name, field in (
        first | {"cover.png": "", "train-0.parquet": "text", "test-0.parquet": "text"}
    ).items():
        write(tmp_path, name, field)
    init(tmp_path)
    for name, field in (later | {"new/cover.png": "", "new/test-1.parquet": "text"}).items():
        write(tmp_path, name, field)
    sources = sources_by_file(tmp_path)
    assert {name: sources[name].text[0] for name in first | later} == first | later
    assert held_out(tmp_path) == {"test-0.parquet", "new/test-1.parquet"}
    assert prepare(tmp_path / "recipe.yaml")["documents"]["read"] == 3 + 8 * 3


@pytest.mark.parametrize("seed", range(25))
def test_each_file_of_a_random_folder_goes_to_one_source_that_can_read_it(tmp_path, seed):
    choose = random.Random(seed).choice

    def some_files(count):
        folders, stems = ["", "a/", "a/b [1]/", "c/", "test/"], ["x", "y*", "#z", "train", "valid-1"]
        suffixes = [".txt", ".jsonl", ".csv", ".dll"]
        names = [choose(folders) + choose(stems) + choose(suffixes) for _ in range(count)]
        return {name: choose(["text", "body", "story"]) for name in names}

    files = some_files(10) | {"first.txt": "text"}
    for name, field in files.items():
        write(tmp_path, name, field)
    init(tmp_path, choose(["data", "data", "data/**/*.*"]))
    sources = sources_by_file(tmp_path)
    assert set(sources) == {name for name in files if not name.endswith(".dll")}
    assert all(name.endswith(".txt") or source.text == (files[name],) for name, source in sources.items())
    later = [name for name in some_files(10) if not name.endswith(".dll")]
    for name in later:
        write(tmp_path, name)
    assert set(sources_by_file(tmp_path)) == {*sources, *later}


ROWS = [{"id": number, "body": text} for number, text in enumerate(sentences(30))]
BODIES = [row["body"] for row in ROWS]


@pytest.mark.parametrize(
    ("value", "records"),
    [
        ({"version": 1, "data": ROWS}, None),
        ({"id": list(range(30)), "body": BODIES}, None),
        ({str(row["id"]): row for row in ROWS}, None),
        ({"columns": ["id", "body"], "data": [list(row.values()) for row in ROWS]}, None),
        ({"data": [{"title": "T", "paragraphs": [{"context": text} for text in BODIES]}]}, None),
        ({"body": "About", "articles": ROWS}, "articles"),
        ({"articles": ROWS, "drafts": [{"body": "No"}]}, "articles"),
        ({"test": ROWS * 2, "train": ROWS}, "train"),
        ({"texts": BODIES}, "texts"),
        ({"body": BODIES}, "body"),
    ],
)
def test_init_writes_records_where_it_is_needed(tmp_path, value, records):
    write_rows(tmp_path / "data/a.json", [value])
    (source,) = init(tmp_path).sources.values()
    assert source.get("records") == records
    prepare(tmp_path / "recipe.yaml", "split.validation=0")
    assert list(Dataset.open(tmp_path / "out/recipe").documents()) == BODIES


def test_held_out_pictures_are_not_trained_on(tmp_path):
    for number, name in enumerate(["train/a", "train/b", "test/c"]):
        write_picture(tmp_path / f"data/{name}.png", number).with_suffix(".txt").write_text("A square.")
    assert init(tmp_path).vision["exclude"] == ["test"]


@pytest.mark.parametrize("url", ["http://me:hunter22@%s/a.jsonl", "http://hunter22@%s/a.jsonl?sig=hunter22"])
def test_credentials_are_not_written(tmp_path, monkeypatch, url):
    write(tmp_path, "a.jsonl")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "data")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url %= f"127.0.0.1:{server.server_port}"
        try:
            chosen = write_starter(url, tmp_path / "recipe.yaml")
        finally:
            server.shutdown()
    assert "hunter22" not in (tmp_path / "recipe.yaml").read_text() + repr(chosen)
    for name, value in {"PASSWORD": "hunter22", "TOKEN": "hunter22", "QUERY": "sig=hunter22"}.items():
        monkeypatch.setenv(f"LMCORE_URL_{name}", value)
    assert load_recipe(tmp_path / "recipe.yaml").sources["a"].path == (url,)
