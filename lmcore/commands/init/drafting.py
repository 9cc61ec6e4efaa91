"""Writing the recipe that a survey suggests, with the reason for each choice."""

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from lmcore.base.errors import InputError, quoted_names
from lmcore.base.redaction import public_url
from lmcore.base.terminal import one_line
from lmcore.commands.init.credentials import variables_set, without_secrets
from lmcore.commands.init.dividing import Part, Share, divide
from lmcore.commands.init.held_out import held_out_names
from lmcore.commands.init.media import vision_source
from lmcore.commands.init.scripts import find_scripts
from lmcore.commands.init.survey import Group, Survey, survey
from lmcore.recipe import load_recipe
from lmcore.sources.files import InputFile, Listing, shown_location
from lmcore.sources.listing import list_files
from lmcore.sources.readers.fields import fold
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


class _Place(NamedTuple):
    """The files that `init` was given, and how the recipe spells the way to them."""

    path: str
    secrets: dict[str, str]  # the variables that stand for a URL's credentials, with their values
    recipe_folder: Path

    def written(self, path: str) -> str:
        if "://" in path:
            return without_secrets(path)[0]
        relative = os.path.relpath(path, self.recipe_folder)
        is_far = os.path.commonpath([path, self.recipe_folder]) == "/" or relative.startswith("../../../")
        return path if is_far else relative


def write_starter(path: str, recipe_file: Path, overwrite: bool = False) -> dict[str, Any]:
    """Look at the files under `path`, write a recipe for them, and return what was chosen."""
    if recipe_file.exists() and not overwrite:
        raise InputError(
            f"{recipe_file} exists. Pass --force to replace it, or --recipe NAME.yaml for another."
        )
    recipe_file = Path(os.path.abspath(recipe_file))
    path = os.path.expanduser(os.path.expandvars(path) if "${" in path else path).removeprefix("file://")
    path = path if "://" in path else os.path.abspath(path)
    listing = list_files([path], never=[str(recipe_file)])
    scripts = find_scripts(listing.files)
    files = [file for file in listing.files if file not in scripts]
    place = _Place(path, without_secrets(path)[1], recipe_file.parent)
    vision = vision_source(Listing(files, []), path)
    if vision:
        text, chosen = _vision_recipe(vision, files, scripts, place)
    else:
        text, chosen = _text_recipe(files, scripts, place)
    if place.secrets:
        note = (
            f"the URL's credentials are not written here, so set {' and '.join(place.secrets)} before a run"
        )
        chosen["notes"].append(f"path: {note}")
        text = f"# {note[0].upper()}{note[1:]}.\n{text}"
    recipe_file.parent.mkdir(parents=True, exist_ok=True)
    recipe_file.write_text(
        f"# Written by `lmcore init`. Paths are relative to this file.\n{text}", encoding="utf-8"
    )
    with variables_set(place.secrets):
        load_recipe(recipe_file)
    passed_over = sorted([*listing.passed_over, *(shown_location(file.location) for file in scripts)])
    return {"recipe": str(recipe_file), **chosen, "passed_over": passed_over}


def _vision_recipe(
    settings: dict[str, Any], files: list[InputFile], scripts: set[InputFile], place: _Place
) -> tuple[str, dict[str, Any]]:
    found = sort_files(Listing(files, []))
    # `vision` cannot pin files to validation, so those that are named as held out are not read.
    samples = [*found.tables, *(file for pair in found.loose for file in pair if file)]
    names = held_out_names([file.name for file in samples])
    held_out = [file for file in samples if file.name in names]
    rest = [file for file in samples if file.name not in names]
    main, *_ = divide(place.path, [Part(rest, False), Part(held_out, True)], scripts)
    settings = settings | {"path": place.written(place.path)}
    if main.exclude:
        settings["exclude"] = main.exclude
    text = "vision:\n" + _yaml_lines(settings, "  ")
    answers = settings.get("columns", {}).get("text")
    note = "vision: the files are pictures or clips" + (
        f"; the answers are in {answers!r}" if answers else ""
    )
    trainable = bool(found.tables or any(caption for _, caption in found.loose))
    note += "" if trainable else "; none has a caption in a .txt file of its name, which training needs"
    left_out = [f"{shown_location(file.location)}: its name says that it is held out." for file in held_out]
    chosen = {
        "sources": {},
        "vision": settings,
        "notes": [note],
        "left_out": left_out,
        "trainable": trainable,
    }
    return text + VISION_TRAINING, chosen


def _text_recipe(
    files: list[InputFile], scripts: set[InputFile], place: _Place
) -> tuple[str, dict[str, Any]]:
    found = survey(files)
    if not found.groups:
        first = next(iter(found.left_out.values()))
        raise InputError(f"No file in {place.path} can be read. The first: {first}")

    # The first group takes the files that no other does, so it should be the one that reads the most kinds.
    groups = sorted(found.groups, key=_narrowness)
    parts = [Part(list(group.files), group.reading.held_out) for group in groups]
    sources: dict[str, dict[str, Any]] = {}
    notes: list[str] = []
    text = "sources:\n"
    for share in divide(place.path, parts, {*found.left_out, *scripts}):
        group = groups[share.part]
        name = _name(share, sources, group)
        sources[name], note = _source(group, share, place)
        notes.append(f"{name}: {note}")
        text += f"  # {one_line(note)}\n  {_yaml(name)}:\n" + _yaml_lines(sources[name], "    ")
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


def _narrowness(group: Group) -> tuple[bool, bool, bool, int]:
    reading = group.reading
    has_settings = bool(reading.records) or reading.encoding not in (None, "utf-8")
    return reading.held_out, has_settings, reading.field not in (None, "text"), -len(group.files)


def _yaml_lines(settings: dict[str, Any], indent: str) -> str:
    lines = ""
    for key, value in settings.items():
        if isinstance(value, list):
            lines += f"{indent}{key}:\n" + "".join(f"{indent}  - {_yaml(item)}\n" for item in value)
        else:
            lines += f"{indent}{key}: {_yaml(value)}\n"
    return lines


def _yaml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_yaml(inner)}" for key, inner in value.items()) + "}"
    word = isinstance(value, str) and re.fullmatch(
        r"(?!(true|false|null)$)([^\W\d]|/|\.\./)[\w./*-]*", value, re.I
    )
    return value if word else json.dumps(value, ensure_ascii=not str(value).isprintable())


def _name(share: Share, taken: dict[str, Any], group: Group) -> str:
    paths = [public_url(path) for path in share.paths]
    place = re.split(r"/?[^/]*[*?\[]", os.path.commonpath(paths))[0]
    stem = re.sub(r"\W+", "_", os.path.basename(place).partition(".")[0]).strip("_") or "text"
    if stem == "vision":  # the name of the recipe's pictures and clips
        stem += "_text"
    if not group.reading.held_out and stem in taken:
        stem += "_" + group.files[share.files[0]].format
    if group.reading.held_out and stem in taken:
        stem += "_validation"
    return next(
        name for n in range(1, len(taken) + 2) if (name := stem if n == 1 else f"{stem}_{n}") not in taken
    )


def _source(group: Group, share: Share, place: _Place) -> tuple[dict[str, Any], str]:
    reading, probes = group.reading, [group.files[file] for file in share.files]
    paths = [place.written(path) for path in share.paths]
    settings: dict[str, Any] = {"path": paths if len(paths) > 1 else paths[0]}
    if share.exclude:
        settings["exclude"] = share.exclude
    formats = ", ".join(sorted({probe.format for probe in probes}))
    notes = [f"{len(probes):,} file{'s' * (len(probes) > 1)} ({formats})"]
    if reading.records:
        settings["records"] = reading.records
        notes.append(f"only the records at {reading.records!r} are read")
    if reading.field:
        settings["text"] = reading.field
        sizes = next(probe.sizes for probe in group.files.values() if probe.sizes)
        others = [
            name
            for name, size in sizes.items()
            if size * 4 >= max(sizes.values()) and fold(name) != fold(reading.field)
        ]
        also = f" (list {quoted_names(others, 4)} under `text` too, if you want them)" if others else ""
        notes.append(f"the text is in {reading.field!r}{also}")
    if reading.encoding not in (None, "utf-8"):
        settings["encoding"] = reading.encoding
        sample = next(probe.sample for probe in group.files.values() if probe.encoding)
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
