"""Keeping credentials out of messages, logs and artifacts."""

import os
import re

SECRET_NAME = re.compile(
    r"(^|_)(KEY|APIKEY|TOKEN|SECRET|PASSWORD|PASSWD|PASS|AUTH|CREDENTIALS?|SAS)(_|$)", re.IGNORECASE
)
SHORTEST_SECRET = 8  # a shorter value, such as "true", would blank out ordinary words
USER_IN_URL = re.compile(r"(?<=://)[^/\s@]+@")
QUERY_IN_URL = re.compile(r"(://[^\s?'\"]+)\?[^\s'\",]*=[^\s'\",]*")


def secrets() -> list[str]:
    named = (value for name, value in os.environ.items() if SECRET_NAME.search(name))
    return [value for value in named if len(value) >= SHORTEST_SECRET and not os.path.exists(value)]


def hide(text: str, values: list[str]) -> str:
    for value in values:
        text = text.replace(value, "***")
    return text


def redact(message: str) -> str:
    message = hide(message, secrets())
    return QUERY_IN_URL.sub(r"\1?***", USER_IN_URL.sub("***@", message))
