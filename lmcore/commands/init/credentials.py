"""Keeping a URL's credentials out of the recipe that `init` writes."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from lmcore.base.redaction import SECRET_NAME, USER_IN_URL, secrets
from lmcore.base.urls import is_url, is_web


def credentials_as_variables(url: str) -> tuple[str, dict[str, str]]:
    """Return the URL with variables in place of its credentials, and the variables' values.

    Unlike `redaction.with_variables`, which serves one process, this picks names for a person to set later.
    """
    if not is_url(url):
        return url, {}
    existing = {value: name for name, value in os.environ.items() if SECRET_NAME.search(name)}
    variables = {}

    def variable(value: str, name: str) -> str:
        name = existing.get(value, name)
        variables[name] = value
        return f"${{{name}}}"

    def user(match: re.Match[str]) -> str:
        name, _, password = match[0][:-1].partition(":")
        if password and password != "x-oauth-basic":
            return f"{name}:{variable(password, 'LMCORE_URL_PASSWORD')}@"
        return variable(match[0][:-1], "LMCORE_URL_TOKEN") + "@" if is_web(url) else match[0]

    address, _, query = url.partition("?") if is_web(url) else (url, "", "")  # elsewhere, ? is a glob
    address = USER_IN_URL.sub(user, address)
    for value in secrets():
        if value in address:
            address = address.replace(value, variable(value, ""))
    if query:
        address += "?" + variable(query, "LMCORE_URL_QUERY")
    return address, variables


@contextmanager
def variables_set(variables: Mapping[str, str]) -> Iterator[None]:
    added = {name: value for name, value in variables.items() if not os.environ.get(name)}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
