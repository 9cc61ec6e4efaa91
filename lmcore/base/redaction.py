"""Keeping credentials out of messages, logs and artifacts."""

import itertools
import os
import re

from lmcore.base.urls import is_web

SECRET_NAME = re.compile(
    r"(^|_)(KEY|APIKEY|TOKEN|SECRET|PASSWORD|PASSWD|PASS|AUTH|CREDENTIALS?|SAS)(_|$)", re.IGNORECASE
)
MIN_SECRET_CHARS = 8  # a shorter value, such as "true", would blank out ordinary words
MIN_CUT_CHARS = 4
USER_IN_URL = re.compile(r"(?<=://)[^/\s?]+@")
# Off the web, a ? with no = after it is part of a glob.
QUERY_IN_URL = re.compile(r"(https?://[^\s?'\"]+|://[^\s?'\"]+(?=\?[^\s'\",]*=))\?([^\s'\",]*[^\s'\",.:\]}])")
BARE_URL_IN_LIST = re.compile(r"([\[,]\s*|:\s+)(\w+://(?:\$\{\w+\}|[^\s,\]}])+)")
# As repr writes it, even if it was then cut short. An apostrophe within a word opens nothing.
QUOTATION = re.compile(r"""(?<![\w/)])b?(['"])(?:\\.|(?!\1)[^\\])*\\?(?:\1|$)""", re.DOTALL)


def secrets() -> list[str]:
    """Return the values of the environment variables that are named like credentials, paths aside."""
    values = (value for name, value in os.environ.items() if SECRET_NAME.search(name))
    return [value for value in values if len(value) >= MIN_SECRET_CHARS and not os.path.exists(value)]


def hide(text: str, values: list[str]) -> str:
    for value in values:
        text = text.replace(value, "***")
    return text


def without_cut_secrets(excerpt: str) -> str:
    """Take from the ends of an excerpt what may be part of a secret, which `hide` would not know."""
    for value in secrets():
        for length in range(len(value) - 1, MIN_CUT_CHARS - 1, -1):
            excerpt = excerpt.removesuffix(value[:length]).removeprefix(value[-length:])
    return excerpt


def redact(message: str) -> str:
    """Replace secrets, and each URL's user and query, with ***."""
    message = hide(message, secrets())
    return QUERY_IN_URL.sub(r"\1?***", USER_IN_URL.sub("***@", message))


def without_quotations(message: str) -> str:
    """Leave out what a message quotes, which may come from a document.

    All goes from the first quotation to the last quote mark, since a mark in a file's name would mispair them.
    """
    if not (found := list(QUOTATION.finditer(message))):
        return message
    end = max(found[-1].end(), *(message.rfind(mark) + 1 for mark in "'\""))
    return f"{message[: found[0].start()]}'…'{message[end:]}"


def without_user(url: str) -> str:
    return USER_IN_URL.sub("", url)


def public_url(url: str) -> str:
    """Return the part of a URL that may be stored. On the web, a query is often a credential."""
    if not is_web(url):
        return without_user(url)
    return hide(without_user(url).partition("?")[0], secrets())


def with_variables(override: str) -> str:
    """Replace each URL's user and query by a variable, which is set for this process and its children."""

    def variable(value: str) -> str:
        if "${" in value:
            return value
        name = next(name for n in itertools.count(1) if (name := f"LMCORE_SECRET_{n}") not in os.environ)
        os.environ[name] = value
        return f"${{{name}}}"

    text = USER_IN_URL.sub(lambda match: variable(match[0][:-1]) + "@", override)
    text = QUERY_IN_URL.sub(lambda match: f"{match[1]}?{variable(match[2])}", text)
    if text == override:
        return override
    # In a YAML list or mapping, the variable's braces need quotes.
    return BARE_URL_IN_LIST.sub(lambda match: f'{match[1]}"{match[2]}"', text)
