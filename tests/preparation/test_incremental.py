"""Only changes are redone, and the result equals a clean build."""

import os
import random
import shutil

import pytest

from lmcore import Dataset
from lmcore.base.errors import FileChangedError
from lmcore.dataset.verification import find_problems
from lmcore.documents import loading
from lmcore.documents.loading import LoadJob
from lmcore.preparation.token_shards import TokenizeJob
from lmcore.recipe import load_recipe
from lmcore.sources import fingerprints, units
from lmcore.sources.files import InputFile
from lmcore.tokenizer.chars import char_tokenizer

from support import (
    plan,
    prepare,
    record_jobs,
    rows_of,
    sentences,
    write_jsonl,
    write_picture,
    write_recipe,
    write_rows,
)

SETTINGS = {
    "split.validation": [0, 0.1, 0.4],
    "split.by": ["document", "tail"],
    "sources.docs.text": ["text", "[title, text]"],
    "sources.more.weight": ["null", 0.5],
    "sources.more.split": ["null", "validation"],
    "vision.size": [32, 64],
    "vision.instruction": ["null", "Look."],
    "tokenizer.vocab_size": [290, 300],
    "workers": [1, 4],
}


@pytest.fixture
def small_units(monkeypatch):
    """Groups, lone files, spans and parts, all at a few hundred bytes."""
    monkeypatch.setattr(units, "GROUP_LENGTHS", ((400, 3),))
    monkeypatch.setattr(fingerprints, "SPAN_BYTES", 1500)
    monkeypatch.setattr(loading, "PART_BYTES", 500)
    monkeypatch.setattr(loading, "BATCH_ROWS", 7)
    monkeypatch.setattr("lmcore.preparation.media.PICTURES_PER_JOB", ((float("inf"), 2),))


@pytest.fixture
def work(monkeypatch):
    """The files that were loaded, and the parts that were tokenized."""
    return {"loaded": record_jobs(monkeypatch, LoadJob), "tokenized": record_jobs(monkeypatch, TokenizeJob)}


def follow_a_model(folder, seed, clean=None, steps=12):
    """Random changes to the files and to a model of them. After each, the build must equal both it and a clean one."""
    chance, model, settings = random.Random(seed), {}, {}
    pool = [" ".join(sentences(5, start=n)).replace(". ", ".\n") for n in range(0, 500, 5)]
    sources = {"docs": {"path": "data"}, "more": {"path": "more"}}
    keys = {"sources": sources, "vision": {"path": "pictures", "size": 32}} | (
        {"clean": clean} if clean else {}
    )
    recipe = write_recipe(folder, tokenizer={"vocab_size": 300, "keep": True}, **keys)
    fresh = write_recipe(
        folder, "clean", output="clean", tokenizer={"type": "pretrained", "path": "out/dataset/vocab"}, **keys
    )

    def write(name):
        model[name] = [
            chance.choice(["", text, text, text + " Nearly."])
            for text in chance.sample(pool, chance.choice([1, 2, 6, 25]))
        ]
        write_rows(
            folder / "data" / name, [{"title": "T" if text else "", "text": text} for text in model[name]]
        )

    write_jsonl(folder / "more/a.jsonl", pool[:5])
    write_rows(folder / "data/stays.jsonl", [{"title": "T", "text": text} for text in pool[-20:]])
    model["stays.jsonl"] = pool[-20:]
    write_picture(folder / "pictures/stays.png", 0)
    for step in range(steps):
        for _ in range(chance.randint(1, 3)):
            name, other = (f"{chance.choice('abcdefgh')}.jsonl" for _ in range(2))
            action = chance.choice(["write", "write", "delete", "rename", "setting", "picture"])
            if action == "setting":
                key = chance.choice(list(SETTINGS))
                settings[key] = chance.choice(SETTINGS[key])
            elif action == "picture":
                picture = write_picture(folder / f"pictures/{name}.png", chance.randrange(4))
                chance.choice(
                    [picture.unlink, lambda p=picture, s=step: p.with_suffix(".txt").write_text(f"{s}")]
                )()
            elif action == "write" or name not in model:
                write(name)
            elif action == "delete":
                (folder / "data" / name).unlink()
                del model[name]
            else:
                (folder / "data" / name).rename(folder / "data" / other)
                model[other] = model.pop(name)
        overrides = [f"{key}={value}" for key, value in settings.items()]
        summary = prepare(recipe, *overrides)
        shutil.rmtree(folder / "clean", ignore_errors=True)
        others = [override for override in overrides if not override.startswith("tokenizer")]
        assert summary["id"] == prepare(fresh, *others, f"workers={5 - settings.get('workers', 1)}")["id"]
        assert rows_of(folder / "out") == rows_of(folder / "clean")
        dataset = Dataset.open(folder / "out")
        assert find_problems(dataset) == []
        assert summary["sources"]["docs"]["read"] == sum(map(len, model.values()))
        assert plan(load_recipe(recipe, overrides=overrides))["up_to_date"]
        if not clean:
            found = {}
            for row, text in zip(dataset.rows(source="docs"), dataset.documents(source="docs"), strict=True):
                found[row["path"], row["line"]] = found.get((row["path"], row["line"]), "") + text
            title = "T\n" * ("title" in settings.get("sources.docs.text", ""))
            assert found == {
                (name, n): title + text for name in model for n, text in enumerate(model[name], 1) if text
            }


@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_of_changes_equals_a_clean_build(tmp_path, small_units, seed):
    follow_a_model(tmp_path, seed)


@pytest.mark.parametrize(
    "clean",
    [
        {"dedup": "exact", "min_chars": 210},
        {"dedup": "near"},
        {"filters": ["title == T", "c4", "mine:keep"], "dedup": "exact"},
        {"decontaminate": "evaluation.txt"},
    ],
    ids=["exact", "near", "filters", "decontaminate"],
)
def test_so_does_it_with_each_kind_of_cleaning(tmp_path, small_units, clean):
    (tmp_path / "mine.py").write_text("def keep(text):\n    return '77' not in text\n")
    (tmp_path / "evaluation.txt").write_text(" ".join(sentences(150)))
    follow_a_model(tmp_path, 7, clean, steps=8)
    assert set(Dataset.open(tmp_path / "out").manifest.sources["docs"].dropped) - {"empty"}


@pytest.fixture
def built(tmp_path, monkeypatch, work):
    monkeypatch.setattr(units, "GROUP_LENGTHS", ())
    for name in "abc":
        write_jsonl(tmp_path / f"data/{name}.jsonl", sentences(30, start=ord(name) * 100))
    recipe = write_recipe(tmp_path)
    first = prepare(recipe)

    def again(*overrides):
        """What a run redid, which the plan must have foreseen."""
        planned = plan(load_recipe(recipe, overrides=overrides))
        for done in work.values():
            done.clear()
        summary = prepare(recipe, *overrides)
        assert planned["files"] == summary["files"]
        assert planned["changes"] == summary["changes"]
        changes = [f"{change['change']} {change['what']}" for change in summary["changes"]]
        return sorted(work["loaded"]), sorted(work["tokenized"]), changes, summary["id"] == first["id"]

    return again


def test_a_changed_file_redoes_only_its_own_work(built, tmp_path):
    write_jsonl(tmp_path / "data/d.jsonl", sentences(3))
    assert built()[:3] == (["docs: d.jsonl"], ["docs: d.jsonl"], ["new docs: d.jsonl"])
    (tmp_path / "data/d.jsonl").rename(tmp_path / "data/0.jsonl")
    assert built()[:3] == (["docs: 0.jsonl"], ["docs: 0.jsonl"], ["renamed docs: 0.jsonl"])
    (tmp_path / "data/0.jsonl").unlink()
    assert built() == ([], [], ["removed docs: 0.jsonl"], True)


def test_an_edit_that_keeps_the_size_and_time_is_noticed(built, tmp_path):
    path = tmp_path / "data/b.jsonl"
    before = path.stat()
    with path.open("r+b") as file:
        file.write(path.read_bytes().replace(b"says", b"sees"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert built() == (["docs: b.jsonl"], ["docs: b.jsonl"], ["edited docs: b.jsonl"], False)


def test_touching_or_moving_the_input_redoes_nothing(built, tmp_path):
    (tmp_path / "data/a.jsonl").touch()
    assert built() == ([], [], [], True)
    shutil.copytree(tmp_path / "data", tmp_path / "elsewhere")
    assert built("sources.docs.path=elsewhere") == ([], [], [], True)


def test_an_unchanged_file_is_not_read(built, tmp_path, monkeypatch):
    opened = set()

    def spy(method):
        return lambda file: opened.add(file.name) or method(file)

    for name in ("open", "read"):  # a small file is read without `open`
        monkeypatch.setattr(InputFile, name, spy(getattr(InputFile, name)))
    assert (built(), opened) == (([], [], [], True), set())
    (tmp_path / "data/b.jsonl").touch()
    assert (built(), opened) == (([], [], [], True), {"b.jsonl"})


def test_a_setting_redoes_only_the_stages_that_it_affects(built):
    everything = [f"docs: {name}.jsonl" for name in "abc"]
    assert built("optimizer.lr=0.5", "train.steps=7", "workers=1") == ([], [], [], True)
    assert built("sources.docs.format=jsonl") == (everything, [], ["set sources.docs.format"], True)
    built()
    assert built("split.validation=0.5")[:2] == ([], everything)
    assert built("tokenizer.type=bpe")[:2] == ([], everything)


def test_a_tokenizer_replaced_at_the_same_path_is_noticed(built, tmp_path):
    (tmp_path / "given").mkdir()
    for tokens in ("ab", "ba"):
        for name, content in char_tokenizer(tokens).files().items():
            (tmp_path / "given" / name).write_bytes(content)
        assert len(built("tokenizer.type=pretrained", "tokenizer.path=given")[1]) == 3
        assert Dataset.open(tmp_path / "out").tokenizer.vocab[tokens[0]] == 0


def test_appending_to_a_huge_file_redoes_its_last_span(built, tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "SPAN_BYTES", 2500)
    write_jsonl(tmp_path / "data/huge.jsonl", sentences(200))
    assert len(built()[0]) == 5
    write_jsonl(tmp_path / "data/huge.jsonl", sentences(201))
    assert len(built()[1]) == 1


def test_many_tiny_files_make_few_groups_that_a_new_file_leaves_alone():
    files = [InputFile("", f"{n // 1000:03}/{n:06}.txt", 100, "") for n in range(100_000)]
    before = {tuple(group) for group in units._groups(files)}
    assert 50 < len(before) < 200
    files.insert(50_001, InputFile("", "050/050000b.txt", 100, ""))
    assert len(before - {tuple(group) for group in units._groups(files)}) == 1


def test_a_file_that_changes_while_it_is_read_is_not_published(built, tmp_path, monkeypatch):
    path, read = write_jsonl(tmp_path / "data/d.jsonl", ["old", "old"]), loading.read_files

    def overwritten_midway(*given):
        for item in read(*given):
            write_jsonl(path, ["new", "new"])
            yield item

    with monkeypatch.context() as patch, pytest.raises(FileChangedError, match=r"d\.jsonl"):
        patch.setattr(loading, "read_files", overwritten_midway)
        built()
    assert "old" not in Dataset.open(tmp_path / "out").documents()
    built()
    assert list(Dataset.open(tmp_path / "out").documents()).count("new") == 2


@pytest.mark.parametrize("format", ["megatron", "tfrecord"])
def test_an_export_follows_the_dataset_and_rewrites_only_what_changed(built, tmp_path, format):
    def export():
        overrides = [
            f"export.format={format}",
            "export.path=data/blend",
            "split.validation=0",
            "keep_versions=2",
        ]
        result = prepare(tmp_path / "recipe.yaml", *overrides)["export"]
        assert sorted(os.listdir(tmp_path / "data/blend")) == sorted(result["files"])
        return result["written"]

    a_shard, a_blend = (2, 2) if format == "megatron" else (1, 0)
    assert (export(), export()) == (3 * a_shard + a_blend, 0)
    for name in "012":
        write_jsonl(tmp_path / f"data/{name}.jsonl", [name])
        assert export() == a_shard + a_blend
    next((tmp_path / "data/blend").glob("train*")).write_bytes(b"damaged")
    assert export() == a_shard
    assert len(list(tmp_path.glob("data/.blend.versions/" + "[0-9a-f]" * 16))) == 2
