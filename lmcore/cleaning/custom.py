"""The filters that users write: a condition on a field, or a function."""

import inspect
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmcore.base import stopping
from lmcore.base.errors import InputError
from lmcore.cleaning.english import as_numpy
from lmcore.cleaning.reasons import OWN_REASONS
from lmcore.cleaning.settings import DATE, NUMBER, Filter

COMPARE = {
    "<": pc.less,
    "<=": pc.less_equal,
    ">": pc.greater,
    ">=": pc.greater_equal,
    "==": pc.equal,
    "!=": pc.not_equal,
}
REASON_CHARS = 60
TRUTH_VALUES = (bool, np.bool_, int, np.integer, re.Match, type(None))
ONE_AT_A_TIME = "To take one text at a time, name its parameter `text`."


def check_condition(condition: re.Match[str], values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return which documents fail a condition, and which have no value that it can be tested on."""
    wanted: Any = condition["value"]
    values = pc.utf8_trim_whitespace(values)
    if re.match(NUMBER, wanted):
        wanted = float(wanted)
        values = pc.if_else(pc.match_substring_regex(values, NUMBER), values, None).cast(pa.float64())
        if wanted % 1:  # 0.65 stored in 32 bits comes back as 0.6499999761581421
            values = pc.if_else(pc.equal(values, float(np.float32(wanted))), wanted, values)
    elif wanted.lower() in ("true", "false"):
        wanted, values = wanted.lower(), pc.utf8_lower(values)
    else:
        wanted = wanted.strip("'\"")
        if DATE.fullmatch(wanted):  # compared to the precision given, so that a day includes all its hours
            wanted = wanted.replace("T", " ")
            values = pc.replace_substring(pc.utf8_slice_codeunits(values, 0, len(wanted)), "T", " ")
    passes = COMPARE[condition["operator"]](values, wanted)
    return ~as_numpy(pc.fill_null(passes, True)), as_numpy(pc.is_null(passes))


def call_function(
    filter: Filter, function: Callable[..., Any], text: pa.LargeStringArray
) -> tuple[np.ndarray, pa.Array | None]:
    """Return each document's reason to go, or "", and the new texts if the function gave any."""
    one_by_one = True
    try:
        (first, *_) = inspect.signature(function).parameters.values()
        one_by_one = first.annotation in (str, "str") or (
            first.name == "text" and first.annotation is first.empty
        )
        results = list(_call_on_each(function, text)) if one_by_one else function(text)
    except stopping.Stopped:
        raise
    except (Exception, SystemExit) as error:
        *_, last = traceback.extract_tb(error.__traceback__)
        hint = "" if one_by_one else f" It was given an Arrow array of texts. {ONE_AT_A_TIME}"
        raise InputError(
            f"The filter {filter.name} failed at {last.filename}, line {last.lineno}: {error!r}.{hint}"
        ) from None
    if not one_by_one:
        results = _as_list(filter, results, len(text))
    reasons = np.array([_reason(filter.name, result) for result in results], object)
    if not any(isinstance(result, str) for result in results):
        return reasons, None
    try:
        rewritten = pa.array([new if isinstance(new, str) else None for new in results], pa.large_string())
    except UnicodeEncodeError as error:
        raise InputError(
            f"The filter {filter.name} returned text that is not valid Unicode: {error}."
        ) from None
    return reasons, pc.coalesce(rewritten, text)


def _call_on_each(function: Callable[[str], object], text: pa.LargeStringArray) -> Iterator[object]:
    for document in text.to_pylist():
        stopping.check()
        yield function(document)


def _as_list(filter: Filter, results: Any, count: int) -> list[object]:
    if hasattr(results, "to_pylist"):
        results = results.to_pylist()
    elif hasattr(results, "tolist"):
        results = results.tolist()
    if not isinstance(results, list | tuple) or len(results) != count or int in map(type, results):
        raise InputError(
            f"The filter {filter.name} was given an Arrow array of {count} texts, and should return as many "
            f"booleans or texts, but returned {str(results)[:60]!r}. {ONE_AT_A_TIME}"
        )
    return list(results)


def _reason(name: str, result: object) -> str:
    """Return why one result drops its document, or "". A result with no plain meaning is refused."""
    match result:
        case str():
            return "" if result.strip() else name
        case _ if isinstance(result, TRUTH_VALUES):
            return "" if result else name
        case (keep, str() | None as why) if isinstance(keep, TRUTH_VALUES):
            if keep:
                return ""
            why = " ".join((why or "").split())[:REASON_CHARS].encode(errors="replace").decode()
            # lmcore's own reasons have special meanings, so a user's filter cannot give one.
            return f"{name} {why}".strip() if why in OWN_REASONS else why
    if inspect.iscoroutine(result):
        result.close()
        raise InputError(f"The filter {name} is async, which a filter cannot be.")
    raise InputError(
        f"The filter {name} returned {repr(result)[:60]}. It should return true to keep a document, false or "
        "(False, reason) to drop it, or its new text."
    )
