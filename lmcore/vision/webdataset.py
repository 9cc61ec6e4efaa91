"""Pictures and clips in an archive, each with the caption of the same name, as WebDataset's shards have them."""

import json
import posixpath
from collections.abc import Iterator
from typing import Any

from lmcore.chat.values import kind_of
from lmcore.sources.files import InputFile
from lmcore.sources.kinds import suffix_of
from lmcore.sources.readers import fault
from lmcore.sources.readers.archives import open_archive
from lmcore.sources.readers.formats import ARCHIVES
from lmcore.sources.readers.members import Member
from lmcore.sources.readers.reading import open_content
from lmcore.sources.readers.records import (
    MAX_RECORD_BYTES,
    TOO_LARGE,
    Broken,
    Dropped,
    PassedOver,
    Record,
    Request,
)
from lmcore.sources.readers.streams import decode, unix_line_ends
from lmcore.vision.locating import TABLE_SUFFIXES

CAPTION_SUFFIXES = (".txt", ".text", ".caption", ".cls")
CAPTION_KEYS = ("caption", "text", "txt")  # in a sample's JSON
MEMBERS_TO_TELL = 50
IN_NO_SAMPLE = "in no sample"


def holds_media(file: InputFile, request: Request) -> bool:
    """Whether a file is an archive in which a third or more of the first members are pictures or clips."""
    with open_content(file, request) as content:
        if content.format not in ARCHIVES:
            return False
        with open_archive(file, content, with_media=True) as members:
            wanted = (member.name for member in members if not isinstance(member.instead, PassedOver))
            names = [name for name, _ in zip(wanted, range(MEMBERS_TO_TELL), strict=False)]
    return sum(bool(kind_of(name)) for name in names) * 3 >= max(1, len(names) - 2)


def read_samples(file: InputFile, request: Request) -> Iterator[tuple[Member, Record | Broken | PassedOver]]:
    """Yield a row for each picture or clip, numbered from 1.

    The archive is read twice, so its members may come in any order.
    """
    captions: dict[str, str] = {}
    about: dict[str, dict[str, Any] | Broken] = {}
    keys, others = set(), []
    with open_content(file, request) as content, open_archive(file, content, with_media=True) as members:
        for member in members:
            key, suffix = _key(member), suffix_of(member.name)
            if isinstance(member.instead, PassedOver):
                yield member, member.instead
            elif isinstance(member.instead, Dropped) or member.size > MAX_RECORD_BYTES:
                raise fault(member, None, "it is locked by a password" if member.instead else TOO_LARGE)
            elif suffix in TABLE_SUFFIXES:
                raise fault(
                    member,
                    None,
                    "a table cannot name the pictures beside it in an archive. Unpack the archive",
                )
            elif kind_of(member.name):
                keys.add(key)
            else:
                others.append((key if suffix in (*CAPTION_SUFFIXES, ".json") else "", member.name))
                if suffix in CAPTION_SUFFIXES and (suffix != ".cls" or key not in captions):
                    captions[key] = _text(member, request).strip()
                elif suffix == ".json":
                    about[key] = _fields(_text(member, request))
    for key, name in others:
        if key not in keys:
            yield Member(name, name, 0, ""), PassedOver(IN_NO_SAMPLE)
    with open_content(file, request) as content, open_archive(file, content, with_media=True) as members:
        media = (member for member in members if not member.instead and kind_of(member.name))
        for number, member in enumerate(media, 1):
            fields = about.get(_key(member), {})
            if isinstance(fields, Broken):
                yield member, fields._replace(line=number)
                continue
            in_json = next((fields[name] for name in CAPTION_KEYS if fields.get(name)), None)
            yield (
                member,
                Record(
                    number,
                    fields
                    | {
                        str(kind_of(member.name)): member.read(),
                        "text": captions.get(_key(member)) or in_json,
                    },
                ),
            )


def _key(member: Member) -> str:
    """Return the name that a sample's files share. 0001.jpg.txt goes with 0001.jpg too."""
    stem = posixpath.splitext(member.name)[0]
    return posixpath.splitext(stem)[0] if kind_of(stem) else stem


def _text(member: Member, request: Request) -> str:
    return "".join(unix_line_ends(decode([member.read()], request.encoding)))


def _fields(text: str) -> dict[str, Any] | Broken:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        return Broken(1, "the .json file of its name is not valid JSON")
    return fields if isinstance(fields, dict) else {}
