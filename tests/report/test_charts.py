import inspect
import re
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmcore.cleaning import c4, gopher
from lmcore.cleaning.reasons import OWN_REASONS
from lmcore.report import words
from lmcore.report.charts import HEIGHT, Chart, Line
from lmcore.report.curves import MAX_POINTS, run_charts
from lmcore.runs.events import StepMetrics, json_line
from lmcore.runs.records import RunRecord
from lmcore.runs.run import Run
from lmcore.storage.store import Store


@given(st.lists(st.floats(0, 1e9, width=32, allow_subnormal=False) | st.just(2.5), min_size=1, max_size=5))
def test_any_values_give_a_chart_with_a_few_different_labels(values):
    svg = ElementTree.fromstring(Chart("", "", [Line("<b>", list(enumerate(values)), "line and dots")]).svg)
    labels = [text.text for text in svg.find(".//g[@class='axis y always_show']").iter("text")]
    assert 2 <= len(set(labels)) == len(labels) <= 7
    assert [0 <= float(dot.get("cy")) <= HEIGHT for dot in svg.iter("circle")] == [True] * len(values)
    assert {element.tag for element in svg.iter()} <= {"svg", "g", "path", "text", "circle"}


def test_curves_follow_a_log_that_grows_is_cut_and_is_rewritten(tmp_path):
    run = Run(Store(tmp_path), RunRecord(id="a", dataset="", settings={}))

    def curves(steps, loss, ending=b""):
        rows = [
            StepMetrics(step=n, loss=loss, lr=1, grad_norm=99 if n == 777 else 1, tokens_per_second=1)
            for n in range(1, steps + 1)
        ]
        run.write("metrics.jsonl", b"".join(map(json_line, rows)) + ending)
        return {chart.title: chart.lines[0].points for chart in run_charts(run)}

    assert run_charts(run) == []
    assert curves(2, 3.0, b'{"step": 3, "lo')["Loss"] == [(1, 3), (2, 3)]
    long = curves(5000, 3.0)
    assert len(long["Loss"]) == MAX_POINTS and long["Loss"][-1] == (5000, 3)
    assert max(value for _, value in long["Gradient norm"]) == 99
    assert curves(1, 4.0)["Loss"] == [(1, 4)]


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        (0.04, "0 s"),
        (2.46, "2.5 s"),
        (59.6, "1 min"),
        (3725, "1 h 2 min"),
        (86400, "24 h"),
        (200_000, "2 days 7 h"),
    ],
)
def test_durations(seconds, expected):
    assert words.duration(seconds) == expected


def test_short_numbers_and_shares_do_not_mislead():
    values = (0, 0.0003, 0.00025, 2.5, 9_999, 12_345, 999_999, 1.5e9)
    assert " ".join(map(words.short_number, values)) == "0 3e-4 2.5e-4 2.5 9,999 12.3k 1M 1.5B"
    assert [words.share(part, 10_000) for part in (0, 1, 5000, 9999)] == ["0%", "<0.1%", "50%", ">99.9%"]


def test_every_reason_of_the_built_in_rules_has_words():
    code = "".join(inspect.getsource(module) for module in (c4, gopher))
    assert {*re.findall(r'"((?:c4|gopher)_\w+)":', code), *OWN_REASONS[1:]} <= words.DROP_REASONS.keys()
