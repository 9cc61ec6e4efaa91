"""Writing the recipe that a survey suggests, with the reason for each choice."""

import json
import os
import re
from pathlib import Path
from typing import Any

from lmcore.documents.files import Listing
from lmcore.documents.listing import list_files
from lmcore.documents.readers.fields import fold
from lmcore.errors import InputError
from lmcore.errors import listing as quoted
from lmcore.recipe import load_recipe
from lmcore.starter.media import vision_source
from lmcore.starter.survey import Group, Survey, cover, survey
from lmcore.terminal import one_line
from lmcore.vision.locating import sort_files

HAN = re.compile("[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")
TEXT_BYTES_A_TOKEN_TYPE = 500
TRAINING = """
# Exact copies waste training, and removing them is nearly free. To do it, uncomment this:
# clean: {dedup: exact}

# A few million parameters, which train in minutes on a CPU. For more, try hidden_size: 512.
model: {type: qwen3}
optimizer: {type: adamw, lr: 2e-3}
train: {steps: 1000, seq_length: 256, batch_size: 16}
"""
VISION_TRAINING = """\
  max_pixels: 65536  # small, for a first run on a CPU; Qwen3-VL's usual is 589824
  max_length: 2048

# A small model from scratch. To fine-tune one, replace these three lines by model: {path: FOLDER_OR_HUB_NAME}.
tokenizer: {type: bpe, vocab_size: 4096}
model: {type: qwen3_vl}
optimizer: {type: adamw, lr: 1e-3}
train: {steps: 1000, batch_size: 8}
"""


def write_starter(path: str, recipe_file: Path, overwrite: bool = False) -> dict[str, Any]:
    """Look at the files under `path`, write a recipe for them, and return what was chosen."""
    if recipe_file.exists() and not overwrite:
        raise InputError(
            f"{recipe_file} exists. Pass --force to replace it, or --recipe NAME.yaml for another."
        )
    recipe_file = Path(os.path.abspath(recipe_file))
    path = path if "://" in path else os.path.abspath(os.path.expanduser(path))
    listing = list_files([path], never=[str(recipe_file)])
    vision = vision_source(listing, path)
    text, chosen = (
        _vision_recipe(vision, listing, recipe_file.parent)
        if vision
        else _text_recipe(listing, path, recipe_file.parent)
    )
    recipe_file.parent.mkdir(parents=True, exist_ok=True)
    recipe_file.write_text(
        f"# Written by `lmcore init`. Paths are relative to this file.\n{text}", encoding="utf-8"
    )
    load_recipe(recipe_file)
    return {"recipe": str(recipe_file), **chosen, "passed_over": listing.passed_over}


def _vision_recipe(settings: dict[str, Any], listing: Listing, folder: Path) -> tuple[str, dict[str, Any]]:
    settings = settings | {"path": _relative(settings["path"], folder)}
    text = "vision:\n" + "".join(f"  {key}: {_yaml(value)}\n" for key, value in settings.items())
    answers = settings.get("columns", {}).get("text")
    note = "vision: the files are pictures or clips" + (
        f"; the answers are in {answers!r}" if answers else ""
    )
    found = sort_files(listing)
    trainable = bool(found.tables or any(caption for _, caption in found.loose))
    note += "" if trainable else "; none has a caption in a .txt file of its name, which training needs"
    chosen = {"sources": {}, "vision": settings, "notes": [note], "left_out": [], "trainable": trainable}
    return text + VISION_TRAINING, chosen


def _text_recipe(listing: Listing, path: str, folder: Path) -> tuple[str, dict[str, Any]]:
    found = survey(listing)
    if not found.groups:
        raise InputError(f"No file in {path} can be read. The first: {next(iter(found.left_out.values()))}")

    sources: dict[str, dict[str, Any]] = {}
    notes: list[str] = []
    text = "sources:\n"
    for group in found.groups:
        paths = _paths(group, found, listing, path)
        name = _name(paths, sources, group)
        sources[name], note = _source(group, [_relative(one, folder) for one in paths])
        notes.append(f"{name}: {note}")
        text += f"  # {one_line(note)}\n  {_yaml(name)}:\n"
        text += "".join(
            f"    {key}: {_yaml(value)}\n".replace(" \n", "\n") for key, value in sources[name].items()
        )
    sections = {"split": _split(found), "tokenizer": _tokenizer(found)}
    for key, (settings, note) in sections.items():
        notes.append(f"{key}: {note}")
        text += f"\n# {note[0].upper()}{note[1:]}.\n{key}: {_yaml(settings)}\n"
    notes.append("clean: nothing is dropped; `clean: {dedup: exact}` is suggested")
    chosen = {key: settings for key, (settings, _) in sections.items()}
    return text + TRAINING, {
        "sources": sources,
        **chosen,
        "notes": notes,
        "left_out": list(found.left_out.values()),
    }


def _yaml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_yaml(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "".join(f"\n      - {_yaml(item)}" for item in value)
    word = isinstance(value, str) and re.fullmatch(
        r"(?!(true|false|null)$)([^\W\d]|/|\.\./)[\w./*-]*", value, re.I
    )
    return value if word else json.dumps(value, ensure_ascii=not str(value).isprintable())


def _paths(group: Group, found: Survey, listing: Listing, path: str) -> list[str]:
    if len(found.groups) == 1 and not found.left_out:
        return [path]
    first = listing.files[0]
    return cover(set(group.files), listing.files, first.location[: -len(first.name) - 1])


def _relative(path: str, folder: Path) -> str:
    if "://" in path:
        return path
    relative = os.path.relpath(path, folder)
    return path if os.path.commonpath([path, folder]) == "/" or relative.startswith("../../../") else relative


def _name(paths: list[str], taken: dict[str, Any], group: Group) -> str:
    place = re.split(r"/?[^/]*[*?\[]", os.path.commonpath(paths))[0]
    stem = re.sub(r"\W+", "_", os.path.basename(place).partition(".")[0]).strip("_") or "text"
    if group.reading.held_out and stem in taken:
        stem += "_validation"
    return next(
        name for n in range(1, len(taken) + 2) if (name := stem if n == 1 else f"{stem}_{n}") not in taken
    )


def _source(group: Group, paths: list[str]) -> tuple[dict[str, Any], str]:
    reading, probes = group.reading, list(group.files.values())
    settings: dict[str, Any] = {"path": paths if len(paths) > 1 else paths[0]}
    formats = ", ".join(sorted({probe.format for probe in probes}))
    notes = [f"{len(probes):,} file{'s' * (len(probes) > 1)} ({formats})"]
    if reading.field:
        settings["text"] = reading.field
        sizes = next(probe.sizes for probe in probes if probe.sizes)
        others = [
            name
            for name, size in sizes.items()
            if size * 4 >= max(sizes.values()) and fold(name) != fold(reading.field)
        ]
        also = f" (list {quoted(others, 4)} under `text` too, if you want them)" if others else ""
        notes.append(f"the text is in {reading.field!r}{also}")
    if reading.encoding not in (None, "utf-8"):
        settings["encoding"] = reading.encoding
        sample = next(probe.sample for probe in probes if probe.encoding)
        words = " ".join(dict.fromkeys(word[:20] for word in sample.split() if not word.isascii()))
        notes.append(
            f"the encoding looks like {reading.encoding}, so check that this reads well: {words[:100]!r}"
        )
    if reading.separator:
        settings["separator"] = reading.separator
        notes.append(f"{reading.separator} separates documents")
    if reading.held_out:
        settings["split"] = "validation"
        notes.append("held out because of its name")
    return settings, "; ".join(notes)


def _split(found: Survey) -> tuple[dict[str, Any], str]:
    if any(group.reading.held_out for group in found.groups):
        return {"validation": 0}, "the files come with their own validation split"
    documents = sum(probe.documents for group in found.groups for probe in group.files.values())
    if documents < 100:
        return {
            "validation": 0.1,
            "by": "tail",
        }, "there are few documents, so the last tenth of each file is held out"
    share = 0.1 if documents < 1000 else 0.05 if documents < 5000 else 0.01 if documents < 10**7 else 0.001
    return {
        "validation": share,
        "by": "document",
    }, f"{share * 100:g}% of documents are held out, by a hash of their text"


def _tokenizer(found: Survey) -> tuple[dict[str, Any], str]:
    probes = [probe for group in found.groups for probe in group.files.values()]
    size = sum(probe.text_bytes for probe in probes)
    if not size:
        raise InputError("The files hold no text.")
    shares = {
        sample: len(HAN.findall(sample)) / max(1, len(sample))
        for sample in {probe.sample for probe in probes}
    }
    if sum(shares[probe.sample] * probe.text_bytes for probe in probes) * 2 > size:
        return {
            "type": "char"
        }, "the text is mostly Chinese, Japanese or Korean, so each character is a token"
    vocab_size = min(32768, max(512, 1 << int(size // TEXT_BYTES_A_TOKEN_TYPE).bit_length() >> 1))
    note = f"a byte-level BPE of {vocab_size:,} tokens suits about {size / 1e6:,.2f} MB of text"
    return {"type": "bpe", "vocab_size": vocab_size}, note
