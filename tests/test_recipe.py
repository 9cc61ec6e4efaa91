from pathlib import Path

import pytest

from lmcore.base.errors import InputError
from lmcore.recipe import load_recipe

SOURCES = "sources: {docs: {path: data}}\n"


@pytest.fixture
def load(tmp_path):
    def load(text, profile=None, overrides=(), encoding="utf-8"):
        (tmp_path / "poems.yaml").write_text(text, encoding=encoding)
        return load_recipe(tmp_path / "poems.yaml", profile, overrides)

    return load


def test_paths_start_at_the_recipe_and_expand(load, tmp_path, monkeypatch):
    monkeypatch.setenv("CORPUS", "/corpus")
    recipe = load("sources: {docs: {path: [data, '~/a', '${CORPUS}/b']}}")
    assert recipe.sources["docs"].path == (f"{tmp_path}/data", f"{Path.home()}/a", "/corpus/b")
    assert recipe.output == f"{tmp_path}/out/poems"


def test_exponents_are_numbers_everywhere(load):
    recipe = load(
        SOURCES + "optimizer: {lr: 3e-4}\nmodel: {rms_norm_eps: 1e-5}", overrides=["train.steps=1e3"]
    )
    assert (recipe.optimizer.lr, recipe.model.config_keys, recipe.train.steps) == (
        3e-4,
        {"rms_norm_eps": 1e-5},
        1000,
    )


def test_overrides_beat_the_profile_which_beats_the_recipe(load, tmp_path):
    text = (
        SOURCES + "train: {steps: 1, seed: 1, batch_size: 1}\nprofiles: {dev: {train: {steps: 2, seed: 2}}}"
    )
    recipe = load(text, "dev", ["train.steps=3", "sources.docs.path=*.csv"])
    assert (recipe.train.steps, recipe.train.seed, recipe.train.batch_size) == (3, 2, 1)
    assert recipe.sources["docs"].path == (f"{tmp_path}/*.csv",)
    assert recipe.output == f"{tmp_path}/out/poems-dev"


def test_a_profile_may_set_its_output_and_drop_a_source(load, tmp_path):
    text = SOURCES + "profiles: {prod: {output: big, sources: {docs: null, all: {path: all}}}}"
    recipe = load(text, "prod")
    assert (recipe.output, list(recipe.sources)) == (f"{tmp_path}/big", ["all"])


def test_a_profile_does_not_share_the_recipes_export(load, tmp_path):
    text = SOURCES + "export: {format: bin, path: blend}\nprofiles: {dev: {}}"
    assert load(text, "dev").export.path == f"{tmp_path}/blend-dev"


def test_another_type_replaces_the_section(load):
    overrides = ["tokenizer.path=org/name", "tokenizer.type=pretrained"]
    tokenizer = load(SOURCES + "tokenizer: {vocab_size: 512}", overrides=overrides).tokenizer
    assert (tokenizer.path, tokenizer.vocab_size) == ("org/name", None)


def test_a_saved_model_brings_its_tokenizer(load):
    tokenizer = load(SOURCES + "model: {path: org/name}\ntokenizer: {engine: reference}").tokenizer
    assert (tokenizer.type, tokenizer.path) == ("pretrained", "org/name")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_loads(load, encoding):
    recipe = load("sources:\r\n  诗: {path: data, text: 内容}\r\n", encoding=encoding)
    assert recipe.sources["诗"].text == ("内容",)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SOURCES + "optimiser: {}", "Did you mean 'optimizer'"),
        (SOURCES + "train: {step: 5}", "train: unknown key 'step'. Did you mean 'steps'"),
        (SOURCES + "train: {steps: -1}", "train.steps: should be greater than or equal to 1, but is -1"),
        (SOURCES + "optimizer: {type: sgd}", "Known: adam, adamw, adafactor"),
        (SOURCES + "scheduler: {type: step}", "Known: cosine_with_warmup, linear, inverse_sqrt"),
        (SOURCES + "tokenizer: {type: pretrained}", "needs path"),
        (SOURCES + "split: {validation: 10}", "split.validation"),
        (SOURCES + "train: {}\ntrain: {}", "line 3, is not valid YAML: found duplicate key"),
        ("sources: {docs: {path: '${LMCORE_UNSET}/x'}}", "LMCORE_UNSET, which is not set"),
        ("sources: {docs: {path: x, encoding: klingon}}", "unknown encoding 'klingon'"),
        ("sources: {a: {path: a, weight: 1}, b: {path: b}}", "leaves no share"),
        ("sources: {docs: data}", "sources.docs: should hold keys and values"),
        ("output: x", "names no input"),
        ("", "should hold keys"),
    ],
)
def test_a_wrong_recipe_names_the_mistake(load, text, expected):
    with pytest.raises(InputError) as error:
        load(text)
    assert expected in str(error.value)


def test_a_wrong_profile_or_override_is_named(load):
    with pytest.raises(InputError, match="Did you mean 'prod'"):
        load(SOURCES + "profiles: {prod: {}}", "prd")
    with pytest.raises(InputError, match="KEY=VALUE"):
        load(SOURCES, overrides=["train.steps"])


@pytest.mark.parametrize(
    "file", sorted(Path(__file__).parents[1].glob("recipes/*.yaml")), ids=lambda f: f.name
)
def test_shipped_recipes_and_their_profiles_load(file):
    outputs = [load_recipe(file, profile).output for profile in [None, *load_recipe(file).profiles]]
    assert len(set(outputs)) == len(outputs)


@pytest.mark.parametrize(
    ("typed", "meant"), [(r"'\n\n'", "\n\n"), (r'"\n\n"', "\n\n"), (r"\newpage", r"\newpage")]
)
def test_a_separator_means_line_breaks_however_it_is_quoted(load, typed, meant):
    assert load(f"sources: {{docs: {{path: data, separator: {typed}}}}}").sources["docs"].separator == meant


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 96),
        ({"cpu.max": "max 100000"}, 96),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 96),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_workers_default_to_a_containers_share_of_the_cores(load, tmp_path, monkeypatch, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr("lmcore.base.machine.CGROUP", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(96), raising=False)
    assert load(SOURCES).worker_count == expected


@pytest.mark.parametrize("override", ["cluster=http://host:8786", "cluster=tcp://host:87x", "cluster=lokal"])
def test_a_cluster_is_local_or_an_address(load, override):
    with pytest.raises(InputError, match="tcp://HOST:8786"):
        load(SOURCES + override.replace("=", ": ", 1))
