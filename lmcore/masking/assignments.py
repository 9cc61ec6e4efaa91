"""Passwords and keys that only a setting's name gives away, as in `db_password: hunter2`.

Code and prose have the same form, as in `password = read(path)` and "Password: 8 letters", so the value decides.
"""

import re
from collections.abc import Iterator

from lmcore.masking.rule import Candidate, Rule

PASSWORD_NAME = r"pass(?:word|wd|wort|phrase)|pwd|(?:[_.-]|\b|require)pass|[_.-]pw|密码"
TOKEN_NAME = r"secret|token|(?:api|access|secret|private|account|app|auth|signing|encryption|master)[_ -]?key(?:_base)?"
AFTER_NAME = (
    r"""(?:\\?["'`]|\*\*)?\]?(?:: ?(?:str|string|String))?"""  # its closing quote or emphasis, and a type
)
SIGNS = r""":=|: [>|]-?\n|=>|[=:：|>]|["'] ?,|(?: for [\w ]+)? is:? | value=|\s+value:"""
ASSIGNS = rf"{AFTER_NAME}[ \t\xa0]*(?:{SIGNS})(?:\*\* )?[ \t\xa0]*"
# A space alone assigns in a Dockerfile, in .netrc and in "reset your password to", but mostly does not.
FOLLOWS = r"""(?: to)? +[("'`]?"""
TYPED = r"[\w!@#$%^&*+-]"
QUOTED = r"""[bru]?"([^"\n]+)"|[bru]?'([^'\n]+)'|`([^`\s]+)`|\\"([^"\\\n]+)|“(.+?)”|‘(.+?)’"""
VALUE = re.compile(rf"""{QUOTED}|(?P<bare>[^\s"'`]+)""".encode())
NEXT_SETTING = re.compile(rb"[;&]\w[\w -]{0,40}=|</\w+>|\\n|" + "，|。".encode())  # which ends a bare value
TABLE_ROW = re.compile(rb"\n\|[^\n]*")
MAX_VALUE_BYTES = 2000
MIN_CHARS, MAX_CHARS = 4, 300
MAX_NAME_CHARS = 50

PLACEHOLDER = re.compile(
    r"""\$[A-Za-z_]+$ | \$[A-Z_0-9]+$ | \$[{(] | %\w+%$   # a variable of the environment
    | \#?\{.*\} | \{\{ | %\(\w+\) | %[sdr]$                # a template's field
    | <.*> | \[[A-Za-z_ ]*\] | [*x.\#_•-]+$ | (?i:your[-_ ])  # a gap for the reader to fill""",
    re.VERBOSE,
)
CODE = re.compile(
    r"""[!&*@$]?[A-Za-z_]\w*((\.|->|::|\?\.)[A-Za-z_]\w*)*([(\[].*|<.*>.*)  # a call, an index or a generic type
    | [!&*@$]?[A-Za-z_]\w*((\.|->|::|\?\.)[A-Za-z_]+)+\W*                   # an attribute
    | [(\[{=/~\\].* | \.+/.* | \w+://.* | 0x[0-9a-f]+                       # an expression, a path or a constant""",
    re.VERBOSE,
)
VARIABLE = re.compile(
    r"[\w.]+(Key|Token|Secret|Password|_key|_token)(V?\d)?|([a-z_]\w*\.)*[a-z_]*(pass|pwd)[a-z_]*\d|\w+\.\w+_\w+"
)
NAMES_A_SECRET = re.compile(r"pass|pwd|secret|token|key|auth|cred", re.IGNORECASE)
KEYWORD = re.compile(
    r"none|null|nil|true|false|yes|off|str|string|bytes|text|any|bool|boolean|int|number|undefined|required|optional"
    r"|empty|hidden|redacted|unknown|default|value|await|new|lambda|function|self|this|user|input|prompt|example"
    r"|(required|nullable|sometimes)\|.*",
    re.IGNORECASE,
)
# What stands before a value that has its line to itself. Indented code with = is not among them.
SHELL_LINE = re.compile(r"\s*(export |ENV |set |- )?[A-Z0-9_]+=")
SETTINGS_LINE = re.compile(r"[\w.-]+ ?= ?|\s*(- )?[\w.-]+: +")
IN_CONNECTION_STRING = re.compile(r"=[^=;]*; ?(Password|Pwd|PWD)=$")
AFTER_A_STRING = re.compile(r"""["'] ?, *$""")  # where a bare value is the next argument
# A comma, a bar or "is" may as well separate two names, so the value must look like a password.
WEAK_ASSIGNMENT = re.compile(r"""(["'] ?,|\|| is:?) *.$""")


def is_literal(found: Candidate) -> bool:
    return not PLACEHOLDER.match(found.value)


def looks_random(found: Candidate) -> bool:
    """Whether a value could have been generated. A lexer's tokens and a dictionary's keys are words."""
    if not re.fullmatch(r"[\w+/=.~!@#$%^&*-]{12,}", found.value, re.ASCII) or not is_literal(found):
        return False
    digits_beside_letters = len(re.findall(r"\d(?=[A-Za-z])|[A-Za-z](?=\d)", found.value))
    case_changes = len(re.findall("[a-z][A-Z]", found.value))
    return digits_beside_letters >= 2 or case_changes >= 7


def _is_quoted(found: Candidate) -> bool:
    return found.before.endswith(tuple("\"'`“‘"))


def _is_strong(value: str) -> bool:
    """Whether a value has a digit or a symbol, as few names of variables and few words do."""
    return bool(re.search(r"\d|\w[!@#$%^&*+]+(\w|$)", value))


def _is_password(found: Candidate) -> bool:
    value = found.value
    # A label in another language has no digit, and one in Chinese has no spaces either.
    is_typed = value.isascii() or (_is_strong(value) and max(value) < "\u0530")
    if not (MIN_CHARS <= len(value) <= MAX_CHARS and is_typed and is_literal(found)):
        return False
    if KEYWORD.fullmatch(value):
        return False
    if re.search(r"(?i)(?<![\w.-])pass\W*$", found.before) and not (_is_quoted(found) or _is_strong(value)):
        return False  # as in a test's results
    return _is_quoted_password(found) if _is_quoted(found) else _is_bare_password(found)


def _is_quoted_password(found: Candidate) -> bool:
    value = found.value
    if " " in value:  # a prompt or a message, unless it is a row of plain words
        return bool(re.fullmatch(r"[a-z]+( [a-z]+){2,} [A-Za-z]+\d*!?", value)) and not NAMES_A_SECRET.search(
            value
        )
    if _is_strong(value):
        return not value.startswith("/")
    if WEAK_ASSIGNMENT.search(found.before) and not re.search(r"define\(|env", found.before):
        return False
    # As in PASSWORD_FIELD = "new_password".
    is_a_name = re.fullmatch(r"[A-Z_]+|[a-z]+([_.-][a-z]+)+|(?i:password|passwd|secret):?", value)
    return not (is_a_name and NAMES_A_SECRET.search(value)) and not value.startswith(("/", "--"))


def _is_bare_password(found: Candidate) -> bool:
    value, before, after = found
    ends_its_line = after.lstrip(" \r")[:1] in ("", "#")
    if ends_its_line and SHELL_LINE.fullmatch(before):
        return _is_strong(value) or not CODE.fullmatch(value)
    if IN_CONNECTION_STRING.search(before):
        return not CODE.fullmatch(value)
    is_a_type = before.endswith(": ") and after.startswith((" = ", " | "))
    if CODE.fullmatch(value) or VARIABLE.fullmatch(value) or is_a_type or AFTER_A_STRING.search(before):
        return False
    is_a_setting = ends_its_line and bool(SETTINGS_LINE.fullmatch(before))
    if _is_strong(value):
        return is_a_setting or len(value) >= 6
    return (
        is_a_setting
        and value.replace("-", "").isalpha()
        and not value.isupper()
        and not NAMES_A_SECRET.search(value)
    )


def _is_key(found: Candidate) -> bool:
    """Whether it is the value of a token or key. One that a person chose counts only if the name means nothing else."""
    is_code = (
        CODE.fullmatch(found.value) or VARIABLE.fullmatch(found.value) or AFTER_A_STRING.search(found.before)
    )
    if is_code and not _is_quoted(found) and len(found.value) <= MAX_NAME_CHARS and found.value[0] != "/":
        return False
    if looks_random(found):
        return True
    is_surely_named = re.search(r"(?i)([\w.-]+secret|secret[_-]?key|api[_-]?key)\W+$", found.before)
    return bool(is_surely_named) and len(found.value) >= 8 and _is_password(found)


def _is_password_after_a_space(found: Candidate) -> bool:
    is_the_verb = re.search(r"(?i)\bpass +(to )?\W?$", found.before)
    return len(found.value) >= 8 and not is_the_verb and _is_password(found)


def _is_set(found: Candidate) -> bool:
    return is_literal(found) and not CODE.fullmatch(found.value)


def _is_in_a_cell(found: Candidate) -> bool:
    is_one_word = len(found.value) >= MIN_CHARS and " " not in found.value
    return is_one_word and is_literal(found) and not KEYWORD.fullmatch(found.value.strip("`"))


def _value_after(text: bytes, start: int) -> Iterator[tuple[int, int]]:
    if not (match := VALUE.match(text, start, start + MAX_VALUE_BYTES)):
        return
    if match["bare"]:
        yield start, start + len(NEXT_SETTING.split(match[0], maxsplit=1)[0].rstrip(b",;.)]}"))
    else:
        yield match.span(match.lastindex or 0)


def _cells_below(text: bytes, end: int) -> Iterator[tuple[int, int]]:
    """Yield the cells of a Markdown table's column, whose heading ends at `end`."""
    column = text[max(0, end - MAX_VALUE_BYTES) : end].rpartition(b"\n")[2].count(b"|") - 1
    line_end = text.find(b"\n", end, end + MAX_VALUE_BYTES)
    if line_end < 0 or not re.match(rb"\n\| ?:?-", text[line_end : line_end + 6]):
        return
    while row := TABLE_ROW.match(text, line_end):
        line_end = row.end()
        if len(cells := list(re.finditer(rb"\| *((?:\\\||[^|])*)", row[0]))) >= column > 0:
            start = row.start() + cells[column - 1].start(1)
            yield start, start + len(cells[column - 1][1].rstrip())


RULES = [
    Rule("password", f"(?i)(?:{PASSWORD_NAME}){ASSIGNS}|--password ", _is_password, _value_after),
    Rule(
        "password", rf"(?i)(?:{PASSWORD_NAME}){FOLLOWS}([a-z]{TYPED}*\d{TYPED}*)", _is_password_after_a_space
    ),
    Rule(
        "password",
        r"""(?m)^\s*(?:(?:store|key)Password|requirepass|ENV \w*PASSWORD) +["']?([^\s"']{4,})""",
        _is_set,
    ),
    Rule("password", r"(?i)\| *\**(?:password|passwort|pwd|密码)\** *\|", _is_in_a_cell, _cells_below),
    Rule("token", f"(?i)(?:{TOKEN_NAME}){ASSIGNS}", _is_key, _value_after),
    Rule("token", rf"(?i)(?:{TOKEN_NAME}){FOLLOWS}([\w+/=-]{{20,}})", looks_random),
]
