"""Writing the recipe that a survey suggests, with the reason for each choice."""

import math
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from lmcore.base.errors import InputError, quoted_names
from lmcore.base.redaction import public_url
from lmcore.base.terminal import one_line
from lmcore.base.urls import is_url
from lmcore.chat.values import kind_of
from lmcore.commands.init.columns import CJK
from lmcore.commands.init.credentials import credentials_as_variables, variables_set
from lmcore.commands.init.dividing import Part, Selection, divide
from lmcore.commands.init.media import vision_settings
from lmcore.commands.init.probing import Probe
from lmcore.commands.init.scripts import find_scripts
from lmcore.commands.init.spelling import Section, as_yaml, comment, yaml_lines
from lmcore.commands.init.survey import Group, survey
from lmcore.commands.init.tuning import NEEDS_A_MODEL, choose_tuning
from lmcore.masking.masker import mask_message
from lmcore.masking.settings import PERSONAL_KINDS
from lmcore.recipe import load_recipe
from lmcore.sources.files import InputFile, Listing, as_utf8_name, shown_location
from lmcore.sources.held_out import held_out_names
from lmcore.sources.listing import escape_bytes, list_files, unescape_bytes
from lmcore.sources.readers.fields import fold
from lmcore.vision.locating import sort_files

TEXT_BYTES_PER_VOCAB_ENTRY = 500
VALIDATION_SHARES = {1000: 0.1, 5000: 0.05, 10**7: 0.01, math.inf: 0.001}  # for under so many documents
SUGGESTED = """\
  # Exact copies waste training, and removing them is nearly free. To do it, uncomment this:
  # dedup: exact
"""
TRAINING = """
# The model, batch and rates are chosen to suit these minutes, this machine and this much text.
# More minutes give a better model, while the text lasts. For a fixed size, write `size: 20M`.
model: {size: auto}
train: {minutes: 5}
"""
VISION_SIZES = """\
  max_pixels: 65536  # small, for a first run on a CPU; Qwen3-VL's usual is 589824
  max_length: 2048
"""
VISION_TRAINING = """
# A small model from scratch. To fine-tune one, run `lmcore init` with --model FOLDER_OR_HUB_NAME.
tokenizer: {type: bpe, vocab_size: 4096}
model: {type: qwen3_vl}
optimizer: {type: adamw, lr: 1e-3}
train: {steps: 1000, batch_size: 8}
"""
PAIR_SIZES = """
# Small, for a first run on a CPU. Qwen3-VL-Embedding's is 1843200.
embedding: {max_pixels: 65536}
"""
PAIR_TRAINING = """
# A small model from scratch. A pretrained one does far better: run `lmcore init` with --model FOLDER_OR_HUB_NAME.
optimizer: {type: adamw, lr: 1e-3}
train: {steps: 1000, seq_length: 256, batch_size: 64}
"""


@dataclass(frozen=True)
class Starter:
    """What `init` chose."""

    recipe: str
    sources: dict[str, Section]
    notes: list[str]
    left_out: list[str]  # each file with the reason
    passed_over: list[str]
    passed_over_because: dict[str, str]


@dataclass(frozen=True)
class TextStarter(Starter):
    split: Section
    tokenizer: Section
    clean: Section


@dataclass(frozen=True)
class VisionStarter(Starter):
    vision: Section
    trainable: bool


class _Input(NamedTuple):
    """The files that `init` was pointed at."""

    path: str
    files: list[InputFile]
    scripts: set[InputFile]
    passed_over: dict[str, str]
    recipe_file: Path
    on_hub: bool

    def in_recipe(self, path: str) -> str:
        """Return a path as the recipe should spell it: relative if it is near, and with no credentials."""
        if is_url(path):
            return credentials_as_variables(path)[0]
        folder = self.recipe_file.parent
        relative = os.path.relpath(path, folder)
        is_far = os.path.commonpath([path, folder]) == "/" or relative.startswith("../../../")
        return escape_bytes(path if is_far else relative)

    def settings_for(self, selection: Selection) -> Section:
        paths = [self.in_recipe(path) for path in selection.paths]
        settings: Section = {"path": paths if len(paths) > 1 else paths[0]}
        if selection.exclude:
            settings["exclude"] = [escape_bytes(pattern) for pattern in selection.exclude]
        return settings


def write_starter(path: str, recipe_file: Path, overwrite: bool = False, model: str | None = None) -> Starter:
    """Look at the files under `path`, write a recipe for them, and return what was chosen.

    The recipe fine-tunes `model`, or without one trains a small model from scratch.
    """
    if recipe_file.exists() and not overwrite:
        raise InputError(
            f"{recipe_file} exists. Pass --force to replace it, or --recipe NAME.yaml for another."
        )
    recipe_file = Path(os.path.abspath(recipe_file))
    path = os.path.expanduser(os.path.expandvars(path) if "${" in path else path).removeprefix("file://")
    path = path if is_url(path) else os.path.abspath(unescape_bytes(path))
    data = _look(path, recipe_file, with_media=True)
    vision = vision_settings(data.files)
    if vision is None:
        data = _look(data.path, recipe_file, with_media=False)
    text, starter = _text_recipe(data, model) if vision is None else _vision_recipe(data, vision, model)
    if secrets := credentials_as_variables(path)[1]:
        note = f"the URL's credentials are not written here, so set {' and '.join(secrets)} before a run"
        starter = replace(starter, notes=[*starter.notes, f"path: {note}"])
        text = comment(note) + text
    recipe_file.parent.mkdir(parents=True, exist_ok=True)
    header = "# Written by `lmcore init`. Paths are relative to this file.\n"
    recipe_file.write_text(header + text, encoding="utf-8")
    with variables_set(secrets):
        load_recipe(recipe_file)
    return starter


def _look(path: str, recipe_file: Path, with_media: bool) -> _Input:
    listing = list_files([path], never=[str(recipe_file)], with_media=with_media, split="train")
    files = [_with_name_on_disk(file) for file in listing.files]
    scripts = find_scripts(files)
    passed_over = listing.passed_over | {
        shown_location(file.location): "a dataset's script" for file in scripts
    }
    files = [file for file in files if file not in scripts]
    return _Input(
        listing.pinned.get(path, path), files, scripts, passed_over, recipe_file, bool(listing.pinned)
    )


def _with_name_on_disk(file: InputFile) -> InputFile:
    """Undo the escapes in a name that is not UTF-8, since patterns are made from names and must match."""
    if "\\x" not in file.name or is_url(file.location):
        return file
    depth = file.name.count("/") + 1
    return replace(file, name="/".join(file.location.split("/")[-depth:]))


def _vision_recipe(data: _Input, vision: Section, model: str | None) -> tuple[str, Starter]:
    kinds = sort_files(Listing(data.files, {}))
    # `vision` cannot pin files to validation, so those that are named as held out are not read.
    samples = [*kinds.tables, *(file for pair in kinds.loose for file in pair if file)]
    names = held_out_names([file.name for file in samples])
    held_out = [file for file in samples if file.name in names]
    rest = [file for file in samples if file.name not in names]
    main, *_ = divide(data.path, [Part(rest, False), Part(held_out, True)], data.scripts)
    settings = data.settings_for(main) | vision
    note = "vision: the files are pictures or clips"
    if answers := vision.get("columns", {}).get("text"):
        note += f"; the answers are in {answers!r}"
    trainable = bool(kinds.tables or any(caption for _, caption in kinds.loose))
    if not trainable:
        note += "; none has a caption in a .txt file of its name, which training needs"
    left_out = [f"{shown_location(file.location)}: its name says that it is held out." for file in held_out]
    text = "vision:\n" + yaml_lines(settings, "  ") + VISION_SIZES
    notes = [note]
    text += _tuning(data, model, 0, notes) if model else VISION_TRAINING
    passed_over = sorted(data.passed_over), data.passed_over
    return text, VisionStarter(str(data.recipe_file), {}, notes, left_out, *passed_over, settings, trainable)


def _text_recipe(data: _Input, model: str | None) -> tuple[str, Starter]:
    groups, unreadable, by_content = survey(data.files, with_chats=bool(model))
    probes = {file: probe for group in groups for file, probe in group.files.items()}
    left_out = [as_utf8_name(reason) for reason in unreadable.values()]
    # These stay in the source, where each is a counted drop, so that a better copy is read when it comes.
    left_out += [
        f"{shown_location(file.location)}: {probe.no_text}."
        for file, probe in probes.items()
        if probe.no_text
    ]
    passed_over = data.passed_over | by_content
    has_media = any(probe.has_media for probe in probes.values())
    if has_media:  # then the pictures and clips are there for the pairs
        passed_over = {path: why for path, why in passed_over.items() if not kind_of(path)}
    if all(probe.no_text for probe in probes.values()):
        first = left_out[0] if left_out else ": ".join(next(iter(passed_over.items()), ("it is empty",)))
        if chats := [reason for reason in left_out if NEEDS_A_MODEL in reason]:
            raise InputError(chats[0])
        raise InputError(f"No file in {shown_location(data.path)} can be read. The first: {first}")

    # The first group takes the files that no other does, so it should be the one that reads the most kinds.
    groups.sort(key=_narrowness)
    parts = [Part(list(group.files), group.settings.held_out) for group in groups]
    sources: dict[str, Section] = {}
    notes: list[str] = []
    text = "sources:\n"
    for selection in divide(data.path, parts, {*unreadable, *data.scripts}):
        group = groups[selection.part]
        name = _source_name(selection, group, sources)
        settings, note = _choose_reading(group, selection.files)
        sources[name] = data.settings_for(selection) | settings
        notes.append(f"{name}: {note}")
        text += f"  # {one_line(note)}\n  {as_yaml(name)}:\n" + yaml_lines(sources[name], "    ")
    if held_out := _validation_on_hub(data, sources):
        sources["validation"] = held_out
        notes.append("validation: the dataset's own validation or test split")
        text += "  # The dataset's own validation or test split.\n  validation:\n" + yaml_lines(
            held_out, "    "
        )
    has_held_out_files = bool(held_out) or any(part.held_out for part in parts)
    split, split_note = _choose_split(list(probes.values()), has_held_out_files)
    chosen = [("split", split, split_note)]
    tokenizer: Section = {}  # a model brings its own
    if not model:
        tokenizer, tokenizer_note = _choose_tokenizer(list(probes.values()))
        chosen.append(("tokenizer", tokenizer, tokenizer_note))
    for key, settings, note in chosen:
        notes.append(f"{key}: {note}")
        text += f"\n{comment(note)}{key}: {as_yaml(settings)}\n"
    clean, clean_note = _choose_masks(probes.values())
    notes.append(f"clean: {clean_note}; `dedup: exact` is suggested")
    text += f"\n{comment(clean_note)}clean:\n" + "".join(
        f"  {key}: {as_yaml(value)}\n" for key, value in clean.items()
    )
    conversations = sum(probe.documents for probe in probes.values() if probe.kind == "chat")
    has_pairs = groups[0].settings.kind == "pairs"
    text += SUGGESTED
    if has_media:
        text += PAIR_SIZES
    if model:
        text += _tuning(data, model, conversations, notes, has_pairs)
    else:
        text += PAIR_TRAINING if has_pairs else TRAINING
    starter = TextStarter(
        str(data.recipe_file),
        sources,
        notes,
        left_out,
        sorted(passed_over),
        passed_over,
        split,
        tokenizer,
        clean,
    )
    return text, starter


def _tuning(data: _Input, model: str, conversations: float, notes: list[str], has_pairs: bool = False) -> str:
    """Return the lines that fine-tune a model, and add the reason for them to `notes`."""
    sections, note = choose_tuning(model, conversations, has_pairs)
    notes.append(f"model: {note}")
    path = os.path.join(".", data.in_recipe(os.path.abspath(model))) if os.path.isdir(model) else model
    sections = {"model": {"path": path}, **sections}
    return f"\n{comment(note)}" + "".join(f"{key}: {as_yaml(value)}\n" for key, value in sections.items())


def _validation_on_hub(data: _Input, sources: dict[str, Section]) -> Section | None:
    """Return a source for the held-out split of a dataset on the hub, which the training source does not read."""
    if not data.on_hub:
        return None
    try:
        files = list_files([data.path], split="validation").files
    except InputError:  # it has none
        return None
    is_the_same = {file.location for file in files} & {file.location for file in data.files}
    return None if is_the_same else next(iter(sources.values())) | {"split": "validation"}


def _choose_masks(probes: Collection[Probe]) -> tuple[Section, str]:
    seen = [kind for kind in PERSONAL_KINDS if any(kind in probe.personal for probe in probes)]
    note = "keys, tokens and passwords are masked"
    if not seen:
        return {"secrets": "mask"}, note
    return {
        "secrets": "mask",
        "pii": seen,
    }, f"{note}, and so are the kinds of personal data that were seen ({', '.join(seen)})"


def _narrowness(group: Group) -> tuple[bool, bool, bool, int]:
    settings = group.settings
    is_unusual = settings.kind != "text" or bool(settings.records) or settings.encoding not in (None, "utf-8")
    return settings.held_out, is_unusual, settings.field not in (None, "text"), -len(group.files)


def _source_name(selection: Selection, group: Group, taken: Collection[str]) -> str:
    """Name a source after the last folder or file that its paths share."""
    shared = os.path.commonpath([public_url(path) for path in selection.paths])
    before_glob = re.split(r"/?[^/]*[*?\[]", shared)[0]
    stem = (
        re.sub(r"\W+", "_", os.path.basename(before_glob).partition(".")[0].partition("@")[0]).strip("_")
        or "text"
    )
    if stem == "vision":  # the name of the recipe's pictures and clips
        stem += "_text"
    if stem in taken:
        stem += "_validation" if group.settings.held_out else "_" + group.files[selection.files[0]].format
    names = [stem, *(f"{stem}_{number}" for number in range(2, len(taken) + 2))]
    return next(name for name in names if name not in taken)


def _choose_reading(group: Group, files: list[InputFile]) -> tuple[Section, str]:
    """Return the keys that say how a source's files are read, and the reason for them."""
    field, encoding, separator, records, held_out, kind = group.settings
    settings: Section = {} if kind == "text" else {"kind": kind}
    formats = ", ".join(sorted({group.files[file].format for file in files}))
    holding = {"text": "", "chat": " of conversations", "pairs": " of pairs"}[kind]
    notes = [f"{len(files):,} {'files' if len(files) > 1 else 'file'} ({formats}){holding}"]
    if records:
        settings["records"] = records
        notes.append(f"only the records at {records!r} are read")
    if field:
        settings["text"] = field
        sizes = next(probe.sizes for probe in group.files.values() if probe.sizes)
        large = [name for name, size in sizes.items() if size * 4 >= max(sizes.values())]
        notes.append(f"the text is in {field!r}")
        if others := [name for name in large if fold(name) != fold(field)]:
            notes[-1] += f" (list {quoted_names(others, 4)} under `text` too, if you want them)"
    if encoding not in (None, "utf-8"):
        settings["encoding"] = encoding
        sample = next(probe.sample for probe in group.files.values() if probe.encoding)
        words = " ".join(
            dict.fromkeys(word[:20] for word in mask_message(sample).split() if not word.isascii())
        )
        notes.append(f"the encoding looks like {encoding}, so check that this reads well: {words[:100]!r}")
    if separator:
        settings["separator"] = separator
        notes.append(f"{separator} separates documents")
    if held_out:
        settings["split"] = "validation"
        notes.append("held out because of its name")
    return settings, "; ".join(notes)


def _choose_split(probes: list[Probe], has_held_out_files: bool) -> tuple[Section, str]:
    if has_held_out_files:
        return {"validation": 0}, "the files come with their own validation split"
    documents = sum(probe.documents for probe in probes)
    if documents < 100 and all(probe.kind != "text" for probe in probes):
        what = "pairs" if probes[0].kind == "pairs" else "conversations"
        return {"validation": 0}, f"there are few {what}, so all are trained on"
    if documents < 100:
        note = "there are few documents, so the last tenth of each file is held out"
        return {"validation": 0.1, "by": "tail"}, note
    share = next(share for limit, share in VALIDATION_SHARES.items() if documents < limit)
    note = f"{share * 100:g}% of documents are held out, by a hash of their text"
    return {"validation": share, "by": "document"}, note


def _choose_tokenizer(probes: list[Probe]) -> tuple[Section, str]:
    size = sum(probe.text_bytes for probe in probes)
    if not size and not any(probe.has_media for probe in probes):
        raise InputError("The files hold no text.")
    samples = {probe.sample for probe in probes}  # many files may share one
    cjk_share = {sample: len(CJK.findall(sample)) / max(1, len(sample)) for sample in samples}
    if sum(cjk_share[probe.sample] * probe.text_bytes for probe in probes) > size / 2:
        note = "the text is mostly Chinese, Japanese or Korean, so each character is a token"
        return {"type": "char"}, note
    entries = min(32768, max(512, size // TEXT_BYTES_PER_VOCAB_ENTRY))
    vocab_size = 2 ** int(math.log2(entries))
    note = f"a byte-level BPE of {vocab_size:,} tokens suits about {size / 1e6:,.2f} MB of text"
    return {"type": "bpe", "vocab_size": vocab_size}, note
