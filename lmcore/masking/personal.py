"""Personal data that has a fixed form. Names and street addresses have none, and are not looked for."""

import ipaddress
import re

from lmcore.masking.rule import Candidate, Rule

FILE_ENDINGS = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".js", ".css", ".service", ".html")
CARD_STARTS = re.compile(r"(4\d|5[1-5]|2[2-7]|35|6[0245])\d{14}|3[47]\d{13}|3[068]\d{12}")
SAYS_VERSION = re.compile(
    r"(?i)(\b(v|ver|version|release|section|sec|chapter|clause|build|oid)\W{0,5}|[=~<>]=|§ ?|\w[-/])$"
)
PHONE_LABEL = r"(?i:\b(?:tel|telefon|telephone|phone|mobile|fax|call (?:me|us)|whatsapp)\b|电话|手机|電話)"


def _digits(value: str) -> str:
    return re.sub(r"\D", "", value)


def _stands_alone(found: Candidate) -> bool:
    """Whether a number is not a piece of a longer one, or of a name."""
    before, after = found.before[-2:], found.after[:2]
    return not (re.search(r"([0-9A-Za-z_]|\d[.-])$", before) or re.match(r"[0-9A-Za-z_]|[.-]\d", after))


def _is_email(found: Candidate) -> bool:
    is_login = found.value.startswith("git@") or found.before.endswith("://")
    is_call = found.after.startswith("(")  # a product of matrices, as in a@b.dot(c)
    return not (is_login or is_call or found.value.lower().endswith(FILE_ENDINGS))


def _is_phone(found: Candidate) -> bool:
    is_a_number = re.fullmatch(r"\+?\d+\.\d+|\d{4}-\d\d-\d\d.*|\d\d?[./]\d\d?[./]\d{4}", found.value)
    is_a_sum = found.value[0] == "+" and found.before.endswith((")", "]"))
    return 7 <= len(_digits(found.value)) <= 15 and _stands_alone(found) and not (is_a_number or is_a_sum)


def _is_international(found: Candidate) -> bool:
    return len(_digits(found.value)) >= (11 if found.value[1:].isdigit() else 9) and _is_phone(found)


def _is_national(found: Candidate) -> bool:
    in_a_row_of_numbers = re.search(r"\d $", found.before) or re.match(r" \d", found.after)
    return len(_digits(found.value)) in (10, 11, 12) and _is_phone(found) and not in_a_row_of_numbers


def _is_address(found: Candidate) -> bool:
    """Whether it is the address of some machine, and not a version, a mask or everyone's own."""
    try:
        address = ipaddress.ip_address(found.value)
    except ValueError:
        return False
    is_a_heading = not found.before.strip(" #") and re.fullmatch(r"\d\d?(\.\d){3}", found.value)
    if address.is_loopback or address.is_multicast or address.is_reserved or found.value.startswith("0."):
        return False
    return _stands_alone(found) and not (is_a_heading or SAYS_VERSION.search(found.before))


def _is_card(found: Candidate) -> bool:
    digits = _digits(found.value)
    # Luhn's check, in which every second digit from the right counts double.
    total = sum(sum(divmod(int(digit) * (1 + place % 2), 10)) for place, digit in enumerate(reversed(digits)))
    return bool(CARD_STARTS.fullmatch(digits)) and total % 10 == 0 and _stands_alone(found)


def _is_ssn(found: Candidate) -> bool:
    return not re.match(r"000|666|...-00|.*0000$", found.value) and _stands_alone(found)


def _is_iban(found: Candidate) -> bool:
    account = found.value.replace(" ", "")
    number = "".join(str(int(character, 36)) for character in account[4:] + account[:4])
    return len(account) >= 15 and int(number) % 97 == 1


RULES = [
    Rule("email", r"[\w\p{Latin}][\w\p{Latin}.%+'-]*@(?:[A-Za-z0-9-]+\.)+[A-Za-z]{2,}\b", _is_email),
    Rule("card", r"\b[2-6]\d{3}(?:\d{10,12}|(?:[ -]\d{4}){3}|[ -]\d{6}[ -]\d{4,5})\b", _is_card),
    Rule("iban", r"\b[A-Z]{2}\d\d(?:[A-Z0-9]{11,30}|(?: [A-Z0-9]{4}){2,7}(?: \d[A-Z0-9]{0,2})?)\b", _is_iban),
    Rule("ssn", r"\b\d{3}-\d\d-\d{4}\b", _is_ssn),
    Rule("ssn", r"(?i)(?:\bssn|social[ _]security(?:[ _](?:number|no))?)\W+(\d{3} ?\d\d ?\d{4})\b"),
    Rule("ip", r"\b\d{1,3}(?:\.\d{1,3}){3}\b", _is_address),
    Rule("ip", r"\b[23fF][0-9a-fA-F]{3}:(?::?[0-9a-fA-F]{1,4}:){1,6}:?[0-9a-fA-F]{1,4}\b", _is_address),
    Rule(
        "phone", r"\+[1-9]\d{0,2}[ .-]?(?:\(\d{1,4}\)[ .-]?)?\d{1,12}(?:[ .-]\d{2,8}){0,5}", _is_international
    ),
    Rule(
        "phone",
        r"(?:\b1[ .-])?(?:\([2-9]\d\d\) ?\d{3}[ .-]|\b[2-9]\d\d(?:-\d{3}-|\.\d{3}\.))\d{4}\b",
        _is_phone,
    ),
    Rule("phone", r"(?:\(0[1-9]\d{0,3}\) ?|\b0[1-9]\d{0,3}[ /-])\d{2,8}(?:[ -]\d{2,4}){0,3}\b", _is_national),
    Rule("phone", rf"{PHONE_LABEL}[^\d\n+(]{{0,12}}(\+?\(?\d[\d ()./-]{{5,18}}\d)", _is_phone),
]
