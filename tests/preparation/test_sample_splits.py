"""No picture or clip is in both splits, and new files move nothing into validation."""

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from lmcore import Dataset
from lmcore.dataset.verification import find_problems
from lmcore.documents.splits import NEVER
from lmcore.vision.splits import MediaSet, assign_splits

from support import prepare, write_clip, write_picture, write_recipe, write_rows


def noise(seed, side=40):
    return np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8)


def build(folder, rows, *overrides):
    """The summary, and the split of each row that was kept, by its index."""
    write_rows(folder / "table.jsonl", rows)
    vision = {"path": "table.jsonl", "size": 32}
    recipe = write_recipe(folder, sources=None, vision=vision, split={"validation": 0.4})
    summary = prepare(recipe, *overrides)["vision"]
    assert summary["read"] == summary["kept"] + sum(summary["dropped"].values()) == len(rows)
    files = (folder / "out/dataset/vision").glob("*/*.parquet")
    return summary, {
        line - 1: file.parent.name for file in files for line in pq.read_table(file)["line"].to_pylist()
    }


def showing(folder, *numbers):
    return {"images": [write_picture(folder / f"{n}.png", n).name for n in numbers], "text": "A"}


def pictures_in(split, rows, splits):
    return {name for index, side in splits.items() if side == split for name in rows[index]["images"]}


def test_the_same_pixels_in_other_files_fall_on_one_side(tmp_path):
    comment, exif = PngImagePlugin.PngInfo(), Image.Exif()
    comment.add_text("Comment", "a copy")
    exif[274] = 6
    rows = []
    for n in range(12):
        picture = Image.fromarray(noise(n, 150))
        picture.save(tmp_path / f"{n}.png")
        picture.convert("RGBA").save(tmp_path / f"{n}-copy.png", pnginfo=comment)
        picture.save(tmp_path / f"{n}.bmp")
        picture.transpose(Image.Transpose.ROTATE_90).save(tmp_path / f"{n}.webp", lossless=True, exif=exif)
        rows += [{"image": f"{n}{end}", "text": "A"} for end in (".png", "-copy.png", ".bmp", ".webp")]
    _, splits = build(tmp_path, rows)
    assert all(splits[index] == splits[index - index % 4] for index in range(48))
    assert set(splits.values()) == {"train", "validation"}
    assert build(tmp_path, rows, "vision.size=64")[1] == splits


def test_a_clip_in_another_container_or_at_another_length_stays_on_its_side(tmp_path):
    rows = []
    for n in range(8):
        black = np.zeros((32, 32, 3), np.uint8)
        write_clip(tmp_path / f"{n}.mp4", [black, *[noise(n, 32)] * 60, black], rate=1)
        with av.open(tmp_path / f"{n}.mp4") as source, av.open(tmp_path / f"{n}.mkv", "w") as copy:
            stream = copy.add_stream_from_template(source.streams.video[0])
            for packet in source.demux():
                if packet.size:
                    packet.stream = stream
                    copy.mux(packet)
        rows += [{"video": f"{n}.mp4", "text": "A"}, {"video": f"{n}.mkv", "text": "long " * 100}]
    _, splits = build(tmp_path, rows, "vision.max_length=800")
    assert all(splits[index] == splits[index + 1] for index in range(0, 16, 2))
    assert set(splits.values()) == {"train", "validation"}


def test_pictures_that_resizing_makes_equal_are_not_on_both_sides(tmp_path):
    for side in range(40, 52):
        Image.new("RGB", (side, side), "red").save(tmp_path / f"{side}.png")
    _, splits = build(tmp_path, [{"image": f"{side}.png", "text": "A"} for side in range(40, 52)])
    assert set(splits.values()) == {"train"}


def test_samples_that_share_their_second_picture(tmp_path):
    rows = [showing(tmp_path, n, 1000 + n // 4) for n in range(80)]
    summary, splits = build(tmp_path, rows)
    train, held = (pictures_in(split, rows, splits) for split in ("train", "validation"))
    assert train and held and not train & held
    assert list(summary["dropped"]) == ["held_out"]
    assert find_problems(Dataset.open(tmp_path / "out")) == []


def test_a_logo_in_every_sample_costs_none(tmp_path):
    _, alone = build(tmp_path, [showing(tmp_path, n) for n in range(10)])
    for split in ("train", "validation"):
        logo = next(n for n, side in alone.items() if side == split)
        rows = [showing(tmp_path, logo), *(showing(tmp_path, logo, 100 + n) for n in range(20))]
        assert build(tmp_path, rows)[0]["train"] == 21


def test_a_new_sample_that_joins_the_two_sides_is_the_one_left_out(tmp_path):
    rows = [showing(tmp_path, n) for n in range(10)]
    _, before = build(tmp_path, rows)
    trained, held = ([n for n in before if before[n] == split] for split in ("train", "validation"))
    joining = [showing(tmp_path, one, other) for one in trained for other in held]
    summary, after = build(tmp_path, rows + joining)
    assert (after, summary["dropped"]) == (before, {"held_out": len(joining)})


@given(st.lists(st.frozensets(st.integers(0, 30), min_size=1, max_size=3), max_size=40), st.randoms())
def test_new_sets_never_move_a_trained_one_to_validation(numbered, random):
    hashes = [random.getrandbits(64) for _ in range(31)]
    sets = [
        MediaSet(frozenset(hashes[n] for n in numbers), frozenset(n // 2 for n in numbers))
        for numbers in numbered
    ]
    trained = set()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lmcore.vision.splits.COMMON_AFTER_SETS", 3)
        for count in range(len(sets) + 1):
            splits = assign_splits(sets[:count], 0.4)
            train, held = ({one for one in splits if splits[one] == side} for side in ("train", "validation"))
            trained |= train
            assert not trained & held
            assert all(one.hashes.isdisjoint(other.hashes) for one in train for other in held)


def test_text_samples_split_without_their_surrounding_white_space(tmp_path):
    def asking(question, answer):
        return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}

    rows = [row for n in range(20) for row in (asking(f"Q{n}", "A"), asking(f" Q{n}", "A\n"))]
    _, splits = build(tmp_path, [*rows, showing(tmp_path, 1)])
    assert all(splits[index] == splits[index + 1] for index in range(0, 40, 2))


def test_verify_finds_a_picture_in_both_splits_by_its_pixels(tmp_path, monkeypatch):
    rows = [showing(tmp_path, 1, 2), showing(tmp_path, 3), {"images": ["4.png", "2.bmp"], "text": "A"}]
    write_picture(tmp_path / "4.png", 4)
    Image.open(tmp_path / "2.png").save(tmp_path / "2.bmp")
    monkeypatch.setattr(
        "lmcore.documents.splits.validation_starts", lambda store, part, rule: np.array([NEVER, NEVER, 0])
    )
    build(tmp_path, rows)
    assert any(
        "1 of its samples show a picture or clip that is in the validation split too, "
        "such as table.jsonl, line 1 and table.jsonl, line 3" in problem
        for problem in find_problems(Dataset.open(tmp_path / "out"))
    )
