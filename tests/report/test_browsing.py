"""Paging and searching give each document once, with what became of it."""

import io
import json
import random
import shutil

import numpy as np
import pytest
from PIL import Image

from lmcore import Dataset
from lmcore.base.errors import DamagedError
from lmcore.report.browsing import Browser, Query
from lmcore.report.preview import thumbnail
from lmcore.storage.store import Store

from support import prepare, sentences, write_clip, write_jsonl, write_picture, write_recipe


def browser(folder):
    return Browser(Store(folder / "out"), Dataset.open(folder / "out"))


def all_pages(folder, query, size, seconds):
    documents, start = [], 0
    while True:
        page = browser(folder).page(query, start, size, seconds)
        documents += page.documents
        if page.end == page.total:
            return documents
        assert page.end > start
        start = page.end


@pytest.mark.parametrize("seed", range(3))
def test_pages_hold_exactly_the_documents_that_a_query_takes(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("lmcore.documents.loading.BATCH_ROWS", 7)
    pick, expected, first_copies = random.Random(seed), [], {}
    # The source that is pinned to validation is merged first, though it sorts last.
    for source in ("z", "a", "b"):
        lines = []
        for line in range(1, 41):
            text = pick.choice(
                ["", "tiny", None, *(f"Été {pick.randrange(70)} is long enough" for _ in range(6))]
            )
            lines.append('{"text": oops}' if text is None else json.dumps({"text": text}))
            reason = {"": "empty", "tiny": "too_short", None: "bad_record"}.get(text, "")
            stayed = first_copies.get(text) if not reason else None
            first_copies.setdefault(text, (source, line))
            expected.append((source, line, "duplicate" if stayed else reason, stayed, text))
        (tmp_path / f"{source}.jsonl").write_text("\n".join(lines))
    sources = {name: {"path": f"{name}.jsonl", "format": "jsonl"} for name in "abz"}
    sources["z"]["split"] = "validation"
    prepare(
        write_recipe(tmp_path, sources=sources, bad_records="skip", clean={"dedup": "exact", "min_chars": 9})
    )

    queries = [
        Query(),
        Query("dropped"),
        Query("all", source="b"),
        Query(reason="duplicate"),
        Query("all", text="éTÉ 1"),
    ]
    for query in queries:
        wanted = [
            row[:4]
            for row in expected
            if query.takes(row[0], row[2]) and query.text.lower() in (row[4] or "").lower()
        ]
        assert wanted
        for size, seconds in ((5, 60), (1000, 0)):
            found = [
                (one.source, one.line, one.reason, one.stayed and (one.stayed.source, one.stayed.line))
                for one in all_pages(tmp_path, query, size, seconds)
            ]
            assert sorted(found, key=str) == sorted(wanted, key=str)


def test_an_excerpt_shows_the_match(tmp_path):
    write_jsonl(
        tmp_path / "data/a.jsonl", ["語" * 5000 + " a Needle (.*) here " + "語" * 5000, *sentences(3)]
    )
    prepare(write_recipe(tmp_path))
    (found,) = browser(tmp_path).page(Query(text="needle (.*)"), 0, 20).documents
    assert found.text == ("語" * 77 + " a Needle (.*) here " + "語" * 5000)[:360]
    assert found.skips_start and found.skips_end
    assert len(browser(tmp_path).document(*found.place).text) == 10_020


def test_a_sample_that_was_set_aside_is_listed_once_and_hides_no_other(tmp_path):
    write_picture(tmp_path / "a.png", 0)
    rows = [
        {"image": name, "text": text}
        for name, text in (("a.png", "one"), ("no.png", "two"), ("a.png", "three"))
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    vision = {"path": "rows.json", "size": 32}
    prepare(write_recipe(tmp_path, sources={}, vision=vision, bad_records="skip", split={"validation": 0}))
    page = browser(tmp_path).page(Query("all"), 0, 20)
    assert page.total == 3
    assert [(one.reason, len(one.media)) for one in page.documents] == [("bad_record", 0), ("", 1), ("", 1)]
    assert [one.text.split()[-1] for one in page.documents[1:]] == ["one", "three"]


@pytest.mark.parametrize("lost", ["builds", "documents", "clean"])
def test_a_lost_cache_is_explained_and_prepare_brings_it_back(tmp_path, lost):
    write_jsonl(tmp_path / "data/a.jsonl", ["", *sentences(3)])
    prepare(write_recipe(tmp_path))
    shutil.rmtree(tmp_path / "out/cache" / lost)
    with pytest.raises(DamagedError, match="lmcore prepare"):
        browser(tmp_path).page(Query(), 0, 20)
    prepare(write_recipe(tmp_path))
    assert [one.text for one in browser(tmp_path).page(Query(), 0, 20).documents] == sentences(3)


def test_a_clips_thumbnail_has_four_frames_in_reading_order(tmp_path):
    (tmp_path / "clips").mkdir()
    write_clip(tmp_path / "clips/a.mp4", [np.full((64, 64, 3), 6 * n, np.uint8) for n in range(40)])
    prepare(write_recipe(tmp_path, sources={}, vision={"path": "clips", "size": 64}, split={"validation": 0}))
    (sample,) = browser(tmp_path).page(Query(), 0, 20).documents
    picture = Image.open(io.BytesIO(thumbnail(Dataset.open(tmp_path / "out"), sample.media[0])))
    assert picture.size == (128, 128)
    greys = [picture.getpixel((x, y))[0] for y in (32, 96) for x in (32, 96)]
    assert greys == sorted(set(greys))
