import json
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmcore import Dataset
from lmcore.base import stopping
from lmcore.base.errors import InputError
from lmcore.cleaning import c4, gopher

from support import PROSE, words_of, write_jsonl, write_recipe, write_rows


@pytest.mark.parametrize(
    ("rule", "text", "reason"),
    [
        ("quality", PROSE, ""),
        ("quality", PROSE[:200], "gopher_few_words"),
        ("quality", "the of a b " * 20, "gopher_word_length"),
        ("quality", PROSE + " #tag" * 10, "gopher_hashes"),
        ("quality", "- " + PROSE.replace("\n", "\n- "), "gopher_bullets"),
        ("quality", PROSE.replace(".\n", "...\n"), "gopher_lines_trail_off"),
        ("quality", PROSE + " 1234" * 20, "gopher_few_letters"),
        ("quality", "einige deutsche Worte " * 20, "gopher_stop_words"),
        ("repetition", PROSE, ""),
        ("repetition", "one", ""),
        ("repetition", PROSE + "\n\nMenu" * 5, "gopher_repeated_paragraphs"),
        ("repetition", PROSE + "\nMenu" * 5, "gopher_repeated_lines"),
        ("repetition", PROSE + " buy now" * 20, "gopher_top_ngram"),
        ("repetition", PROSE + " " + PROSE[:100].replace("\n", " "), "gopher_repeated_ngrams"),
    ],
)
def test_gophers_rules(rule, text, reason):
    batch = pa.array([PROSE, text, PROSE], pa.large_string())
    assert gopher.judge(batch, rule == "quality", rule == "repetition").tolist() == ["", reason, ""]


def test_c4_keeps_the_lines_that_read_as_prose():
    page = "Home | Shop\nPlease enable JavaScript to go on.\nRead our privacy policy here.\n" + PROSE.replace(
        "hills", "hills[12]"
    )
    texts = [
        page,
        PROSE + "\nLorem ipsum dolor sit.",
        PROSE + "\nCall f() { now }.",
        "Dr. Who met Mr. X. Twice, even.",
    ]
    reasons, cleaned = c4.clean(pa.array(texts, pa.large_string()))
    assert reasons.tolist() == ["", "c4_lorem_ipsum", "c4_curly_bracket", "c4_few_sentences"]
    assert cleaned[0].as_py() == PROSE


def test_english_rules_leave_chinese_alone_and_say_so(clean, tmp_path):
    poems = [f"床前明月光，疑是地上霜。{n}" for n in range(30)]
    write_jsonl(tmp_path / "data/a.jsonl", ["Menu\n" + PROSE, "Too short.", *poems])
    assert clean({"filters": ["c4", "gopher"]}) == ([PROSE, *poems], {"c4_few_sentences": 1})
    assert list(Dataset.open(tmp_path / "out").manifest.sources["docs"].unchecked.values()) == [30]


def test_english_rules_do_not_empty_a_german_source(clean, tmp_path):
    write_jsonl(
        tmp_path / "de/a.jsonl",
        [f"Hier stehen {n} deutsche Worte " + "und noch viele andere " * 15 for n in range(30)],
    )
    write_jsonl(tmp_path / "en/a.jsonl", [PROSE])
    sources = {"de": {"path": "de"}, "en": {"path": "en"}}
    with pytest.raises(InputError, match=r"source 'de'.*filters: false"):
        clean({"filters": "gopher_quality"}, sources=sources)
    assert len(clean({"filters": "gopher_quality"}, "sources.de.filters=false", sources=sources)[0]) == 31


def test_lengths_count_characters_and_dropping_everything_is_an_error(clean, tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", ["床", "床前", "床前明", "床前明月", ""])
    assert clean({"min_chars": 2, "max_chars": 3}) == (
        ["床前", "床前明"],
        {"empty": 1, "too_short": 1, "too_long": 1},
    )
    with pytest.raises(InputError, match="4 too_short"):
        clean({"min_chars": 9})


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
def test_conditions_on_metadata(clean, tmp_path, name):
    rows = [
        {"text": t, "score": s, "language": g}
        for t, s, g in [("a", 0.65, "en"), ("b", 0.1, "en"), ("c", 10.0, "de"), ("d", None, "en")]
    ]
    write_rows(tmp_path / "data/a.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "data/a.parquet")
    pa.Table.from_pylist(rows).to_pandas().to_csv(tmp_path / "data/a.csv")
    only = f"sources.docs.path=data/{name}"
    assert clean({"filters": ["score >= 0.65", "language == 'en'"]}, only) == (
        ["a", "d"],
        {"score": 1, "language": 1},
    )
    with pytest.raises(InputError, match="no document has a value in 'scor'"):
        clean({"filters": ["scor >= 0.65"]}, only)


def test_a_users_function_and_its_source_in_the_key(clean, tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", ["a", "b", "c"])
    module = tmp_path / "mine.py"
    module.write_text("def keep(text):\n    return text != 'a'\n")
    assert clean({"filters": "mine:keep"}) == (["b", "c"], {"mine:keep": 1})
    module.write_text("import pyarrow.compute as pc\ndef keep(texts):\n    return pc.not_equal(texts, 'b')\n")
    assert clean({"filters": "mine:keep"})[0] == ["a", "c"]
    for body, expected in (("1 / 0", "ZeroDivisionError"), ("len(texts) > 1", "as many booleans")):
        module.write_text(f"def keep(texts):\n    return {body}\n")
        with pytest.raises(InputError, match=expected):
            clean({"filters": "mine:keep"})
    for wrong, expected in (
        ("gone:keep", "no module gone"),
        ("mine:other", "cannot load"),
        ("gofer", "Did you mean 'gopher'"),
    ):
        with pytest.raises(InputError, match=expected):
            clean({"filters": wrong})


def test_what_a_filter_imports_is_in_the_key_and_is_never_stale(clean, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    write_jsonl(tmp_path / "data/a.jsonl", ["a", "b", "c"])
    (tmp_path / "rules").mkdir()
    (tmp_path / "mine.py").write_text(
        "from rules import outer\ndef keep(text):\n    return outer.keep(text)\n"
    )
    (tmp_path / "rules/outer.py").write_text(
        "def keep(text):\n    from .inner import BAD\n    return text != BAD\n"
    )
    for bad, kept in (("a", ["b", "c"]), ("b", ["a", "c"]), ("a", ["b", "c"])):
        (tmp_path / "rules/inner.py").write_text(f"BAD = {bad!r}")
        assert clean({"filters": "mine:keep"})[0] == kept


def test_drops_can_be_looked_at(lmcore, tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", [PROSE, "tiny"])
    write_jsonl(tmp_path / "data/b.jsonl", [PROSE + " <b>Yes.</b>"])
    lmcore(
        "prepare", write_recipe(tmp_path, clean={"dedup": "near", "min_chars": 9}, split={"validation": 0})
    )
    shown = lmcore("inspect", "out", "--dropped", "near_duplicate").stdout
    assert "docs: b.jsonl, line 1" in shown
    assert "the copy that stayed: docs: a.jsonl, line 1" in shown
    assert "near_duplicate" in lmcore("inspect", "out", "--dropped", "nothing", status=2).stderr
    report = (tmp_path / "out/report.html").read_text()
    assert "docs a.jsonl, line 2 Shorter than clean.min_chars tiny" in words_of(report)
    assert json.loads((tmp_path / "out/dataset/manifest.json").read_text())["sources"]["docs"]["dropped"] == {
        "near_duplicate": 1,
        "too_short": 1,
    }


@pytest.mark.parametrize(
    "condition", ["n >= 1_000", "s >= 0,65", "s > 0.2 & s < 0.8", "l != [de, fr]", "l != null"]
)
def test_a_mistyped_condition_is_not_compared_as_text(clean, condition):
    with pytest.raises(InputError, match="should be one number"):
        clean({"filters": condition})


def test_typed_columns_keep_the_value_on_the_boundary(clean, tmp_path):
    times = pa.array(["2020-01-02T09:00", "2020-01-02T00:00", "2020-01-03T00:00"]).cast(pa.timestamp("s"))
    (tmp_path / "data").mkdir()
    table = pa.table({"text": ["a", "b", "c"], "s": pa.array([0.65, 0.6, 0.9], pa.float32()), "d": times})
    pq.write_table(table, tmp_path / "data/a.parquet")
    assert clean({"filters": ["s >= 0.65", "d <= 2020-01-02"]})[0] == ["a"]


def test_a_filter_written_for_datatrove_and_one_that_exits(clean, tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", ["a", "b"])
    (tmp_path / "mine.py").write_text(
        "def keep(text):\n    return text == 'a' or (False, 'why')\ndef leave(text):\n    raise SystemExit"
    )
    assert clean({"filters": "mine:keep"}) == (["a"], {"why": 1})
    with pytest.raises(InputError, match="SystemExit"):
        clean({"filters": "mine:leave"})


def test_a_weighted_source_is_not_silently_emptied(clean, tmp_path):
    for name in "ab":
        write_jsonl(tmp_path / name / "1.jsonl", [PROSE])
    with pytest.raises(InputError, match="nothing of the source 'b'"):
        clean({"dedup": "exact"}, sources={"a": {"path": "a"}, "b": {"path": "b", "weight": 0.8}})


@pytest.mark.parametrize(
    "code",
    [
        "def tidy(text):\n    return text.replace('#', '')",
        "def tidy(text):\n    return '#' not in text or text.strip('#') or None",
        "import pyarrow.compute as pc\ndef tidy(texts):\n    return pc.utf8_trim(texts, '#')",
    ],
)
def test_a_filter_that_returns_text_rewrites_and_is_counted(clean, tmp_path, code):
    write_jsonl(tmp_path / "data/a.jsonl", ["#a", "b", "#", "b#", "c#"])
    (tmp_path / "mine.py").write_text(code)
    found = clean({"filters": "mine:tidy", "dedup": "exact"})
    assert found == (["a", "b", "c"], {"mine:tidy": 1, "duplicate": 1})
    assert Dataset.open(tmp_path / "out").manifest.sources["docs"].rewritten == 2


@pytest.mark.parametrize("result", ["0.2", "{'text': text}", "text.split()", "text.encode()", "(text, 1)"])
def test_a_result_with_no_plain_meaning_is_refused(clean, tmp_path, result):
    write_jsonl(tmp_path / "data/a.jsonl", ["a"])
    (tmp_path / "mine.py").write_text(f"def keep(text):\n    return {result}")
    with pytest.raises(InputError, match="should return true to keep"):
        clean({"filters": "mine:keep"})


def test_a_filter_may_give_any_number_of_reasons(clean, tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", [str(number) for number in range(600)])
    (tmp_path / "mine.py").write_text("def keep(text):\n    return text == '0', f'score {text}'")
    kept, dropped = clean({"filters": "mine:keep"})
    assert (kept, sum(dropped.values()), dropped["score 1"]) == (["0"], 599, 1)


def test_upgrading_a_library_that_a_filter_imports_filters_again(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", ["a", "b", "c"])
    (tmp_path / "site").mkdir()
    (tmp_path / "mine.py").write_text("import badwords\ndef keep(text):\n    return text != badwords.WORST")
    recipe = write_recipe(tmp_path, clean={"filters": "mine:keep"}, split={"validation": 0})
    code = "import sys; sys.path += sys.argv[2:]; import support; support.prepare(sys.argv[1])"
    for worst, kept in (("a", ["b", "c"]), ("b", ["a", "c"])):
        (tmp_path / "site/badwords.py").write_text(f"WORST = {worst!r}")
        subprocess.run(
            [sys.executable, "-Bc", code, recipe, tmp_path / "site", Path(__file__).parents[1]], check=True
        )
        assert list(Dataset.open(tmp_path / "out").documents()) == kept


@pytest.mark.parametrize("result", ["numpy.int64(text == 'a')", "re.search('a', text), 'mine:keep'"])
def test_a_count_or_a_match_stands_for_true_or_false(clean, tmp_path, result):
    write_jsonl(tmp_path / "data/a.jsonl", ["a", "b"])
    (tmp_path / "mine.py").write_text(f"import numpy, re\ndef keep(text):\n    return {result}")
    assert clean({"filters": "mine:keep"}) == (["a"], {"mine:keep": 1})


def test_a_slow_filter_is_stopped_between_documents(clean, tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", ["first", "second"])
    code = "from lmcore.base import stopping\ndef keep(text):\n    assert text == 'first'\n    stopping.request()\n"
    (tmp_path / "mine.py").write_text(code)
    with stopping.stopping_all():
        stopping.requested.clear()
        with pytest.raises(stopping.Stopped):
            clean({"filters": "mine:keep"})
