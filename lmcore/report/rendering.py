"""The templates of report.html and the monitor. Whatever they print is escaped, and has no secrets in it."""

import functools
import json
import re
import shlex
from contextlib import suppress
from datetime import datetime
from typing import Any

import jinja2
from markupsafe import Markup, escape
from rich.filesize import decimal

from lmcore.base.redaction import hide, secrets
from lmcore.base.terminal import printable
from lmcore.report import journal, words


def render(template: str, **values: Any) -> str:
    """Fill a template. Without `base`, the address of an output in the monitor, its parts leave out their links."""
    return _environment().get_template(template).render(values, secrets=secrets())


def asset(name: str) -> str:
    loader = _environment().loader
    assert loader
    return loader.get_source(_environment(), name)[0]


class _BytecodeCache(jinja2.FileSystemBytecodeCache):
    """Saves each command the 0.2 s that compiling the templates takes."""

    def dump_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
        with suppress(OSError):  # the temporary folder may be full, or emptied under a server
            super().dump_bytecode(bucket)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lmcore.report"),
        bytecode_cache=_BytecodeCache(),
        autoescape=True,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "counted": words.counted,
        "drop_reason": words.drop_reason,
        "mask_kind": words.mask_kind,
        "duration": words.duration,
        "from_now": words.from_now,
        "moment": words.moment,
        "share": words.share,
        "short": words.short_number,
        "signed": words.signed,
        "heading": lambda text: text[:1].upper() + text[1:],
        "number": "{:,}".format,
        "bytes": decimal,
        "time": datetime.fromisoformat,
        "command": shlex.join,
        "setting": _setting,
        "prose": _prose,
        "marked": _marked,
    }
    environment.globals |= {"now": journal.now, "asset": lambda name: Markup(asset(name)), "base": None}
    return environment


@jinja2.pass_context
def _shown(context: jinja2.runtime.Context, value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return _safe(value, context["secrets"])
    return "" if value is None else value


def _safe(text: str, known_secrets: list[str]) -> str:
    return printable(hide(text, known_secrets).replace("\r\n", "\n"))


@jinja2.pass_context
def _marked(context: jinja2.runtime.Context, text: str, wanted: str) -> Markup:
    """Return the text, with each place marked where it holds `wanted`."""
    text = _safe(text, context["secrets"])
    pieces = re.split(f"({re.escape(wanted)})", text, flags=re.IGNORECASE) if wanted else [text]
    return Markup().join(
        Markup("<mark>{}</mark>").format(piece) if n % 2 else piece for n, piece in enumerate(pieces)
    )


@jinja2.pass_context
def _prose(context: jinja2.runtime.Context, message: str) -> Markup:
    """Return one of lmcore's messages, with its `commands` set as code."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(_safe(message, context["secrets"])))))


def _setting(value: object) -> str:
    if value is None:
        return "not set"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
