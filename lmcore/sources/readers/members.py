"""What an archive or a workbook holds, as files that any reader can take."""

import io
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import IO

from lmcore.sources.files import InputFile
from lmcore.sources.patterns import MemberChoice
from lmcore.sources.readers.records import Item, Unreadable


@dataclass
class Budget:
    """How many more bytes an archive may unpack to. The archives inside it draw on the same."""

    left: int


@dataclass(frozen=True, slots=True)
class Member(InputFile):
    """A large one can be opened only until the next member is taken."""

    opener: Callable[[], IO[bytes]] = field(default=io.BytesIO, compare=False, repr=False)
    instead: Item | None = None  # why it is not read, if it is not
    is_sheet: bool = False
    depth: int = 1  # the archives around it
    budget: Budget | None = field(default=None, compare=False)

    def open(self) -> IO[bytes]:
        return self.opener()

    def read(self) -> bytes:
        with self.open() as stream:
            return stream.read()

    def check_unchanged(self) -> None:
        """Do nothing, since the file that holds it is checked."""


def choice_of(file: InputFile) -> MemberChoice:
    return file.members or MemberChoice()


def check_found(file: InputFile, names: Collection[str]) -> None:
    """Refuse a path such as data.zip/train, if it leads to none of the members that the file has."""
    for path in choice_of(file).only:
        if not any(map(MemberChoice(only=(path,)).includes, names)):
            raise Unreadable(f"nothing in it matches {path!r}")
