"""A reader is one module and one entry in the table."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest

from lmcore import Dataset
from lmcore.base.errors import InputError
from lmcore.commands.init.drafting import write_starter
from lmcore.sources.readers.records import Record
from lmcore.sources.registry import READERS, Reader

from support import prepare, write_recipe


def read_toy(content, request):
    """Each line after the first is a document, spelt backwards."""
    for number, line in enumerate(content.stream.read().splitlines()[1:], 2):
        yield Record(number, line[::-1].decode())


@pytest.fixture
def toy_file(tmp_path, monkeypatch):
    # Its first bytes are a zip archive's, which no other reader takes, and its header is not text.
    toy = Reader("toy", f"{__name__}:read_toy", (".toy",), re.compile(rb"PK\x03\x04TOY"), is_binary=True)
    monkeypatch.setitem(READERS, "toy", toy)

    def write(name, header=b"\0" * 20):
        (tmp_path / "data").mkdir()
        (tmp_path / "data" / name).write_bytes(header + b"\neno\nowt\n")

    return write


@pytest.mark.parametrize(
    ("name", "header", "format"),
    [("a.TOY", b"\0" * 20, "auto"), ("a.txt", b"\0" * 20, "toy"), ("a.csv", b"PK\x03\x04TOY", "auto")],
    ids=["suffix", "recipe", "first bytes"],
)
def test_a_new_entry_is_enough_to_prepare_a_format(tmp_path, toy_file, name, header, format):
    toy_file(name, header)
    prepare(
        write_recipe(tmp_path, sources={"docs": {"path": "data", "format": format}}), "split.validation=0"
    )
    assert list(Dataset.open(tmp_path / "out").documents()) == ["one", "two"]


def test_a_format_that_is_a_zip_inside_claims_no_other_zip(tmp_path, toy_file, monkeypatch):
    monkeypatch.setitem(READERS, "toy", replace(READERS["toy"], magic=re.compile(rb"PK\x03\x04")))
    toy_file("a.toy", b"PK\x03\x04")
    recipe = write_recipe(tmp_path)
    assert prepare(recipe, "split.validation=0")["documents"]["kept"] == 2
    (tmp_path / "data/a.toy").rename(tmp_path / "data/a.other")
    with pytest.raises(InputError, match="an archive"):
        prepare(recipe, "sources.docs.path=data/a.other")


def test_init_knows_a_new_entry(tmp_path, toy_file):
    toy_file("a.toy")
    write_starter(str(tmp_path / "data"), tmp_path / "recipe.yaml")
    recipe = (tmp_path / "recipe.yaml").read_text()
    assert "1 file (toy)" in recipe
    assert "encoding" not in recipe


def test_an_unknown_format_is_refused_with_the_known_ones(tmp_path):
    with pytest.raises(InputError, match=r"unknown format 'toy'.* Known: auto, jsonl, json, csv"):
        prepare(write_recipe(tmp_path, sources={"docs": {"path": "data", "format": "toy"}}))


def test_loading_a_recipe_imports_no_reader(tmp_path):
    recipe = write_recipe(tmp_path, sources={"docs": {"path": "data", "format": "parquet"}})
    code = "import sys; from lmcore.recipe import load_recipe; load_recipe(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, recipe], text=True).split()
    assert "lmcore.sources.registry" in modules
    assert not {"pyarrow", "lmcore.sources.readers"}.intersection(modules)
