"""What a recipe asks to have masked."""

from typing import Literal, NamedTuple, get_args

MASK_VERSION = 1  # raise it when the same text would be masked differently

PersonalKind = Literal["email", "phone", "ip", "card", "ssn", "iban"]
PERSONAL_KINDS: tuple[PersonalKind, ...] = get_args(PersonalKind)
SECRET_KINDS = ("private_key", "token", "password")


class KindsToMask(NamedTuple):
    """Its fields are part of cache keys."""

    in_loose_files: tuple[str, ...] = SECRET_KINDS  # text, code, pages and documents
    in_records: tuple[str, ...] = ()

    def kinds(self, is_loose: bool) -> tuple[str, ...]:
        return self.in_loose_files if is_loose else self.in_records
