"""The filters that users write: a condition on a field, or a function."""

import inspect
import re
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmcore.documents.cleaning.english import as_numpy
from lmcore.documents.cleaning.settings import DATE, NUMBER, Filter
from lmcore.errors import InputError

COMPARE = {
    "<": pc.less,
    "<=": pc.less_equal,
    ">": pc.greater,
    ">=": pc.greater_equal,
    "==": pc.equal,
    "!=": pc.not_equal,
}
ONE_AT_A_TIME = "To take one text at a time, name its parameter `text`."


def check_condition(condition: re.Match[str], values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Which documents fail it, and which have no value that it can be tested on."""
    wanted: Any = condition["value"]
    values = pc.utf8_trim_whitespace(values)
    if re.match(NUMBER, wanted):
        wanted, values = (
            float(wanted),
            pc.if_else(pc.match_substring_regex(values, NUMBER), values, None).cast(pa.float64()),
        )
    elif wanted.lower() in ("true", "false"):
        wanted, values = wanted.lower(), pc.utf8_lower(values)
    else:
        wanted = wanted.strip("'\"")
        if DATE.fullmatch(wanted):  # compared to the precision given, so that a day includes all its hours
            wanted = wanted.replace("T", " ")
            values = pc.replace_substring(pc.utf8_slice_codeunits(values, 0, len(wanted)), "T", " ")
    if isinstance(wanted, float):  # 0.65 stored in 32 bits comes back as 0.6499999761581421
        values = pc.if_else(
            pc.equal(values, float(np.float32(wanted))) if wanted % 1 else False, wanted, values
        )
    passes = COMPARE[condition["operator"]](values, wanted)
    return ~as_numpy(pc.fill_null(passes, True)), as_numpy(pc.is_null(passes))


def call_function(given: Filter, function: Callable[..., Any], text: pa.LargeStringArray) -> np.ndarray:
    """Which documents it drops."""
    one_by_one = True
    try:
        (first, *_) = inspect.signature(function).parameters.values()
        one_by_one = first.annotation in (str, "str") or (
            first.name == "text" and first.annotation is first.empty
        )
        keep = np.asarray(
            [_verdict(function(one)) for one in text.to_pylist()] if one_by_one else function(text)
        )
    except (Exception, SystemExit) as error:
        *_, last = traceback.extract_tb(error.__traceback__)
        hint = "" if one_by_one else f" It was given an Arrow array of texts. {ONE_AT_A_TIME}"
        raise InputError(
            f"The filter {given.function} failed at {last.filename}, line {last.lineno}: {error!r}.{hint}"
        ) from None
    if keep.shape != (len(text),) or keep.dtype != bool:
        raise InputError(
            f"The filter {given.function} was given an Arrow array of {len(text)} texts, and should return as many "
            f"booleans, but returned {str(keep)[:60]}. {ONE_AT_A_TIME}"
        )
    return ~keep


def _verdict(result: object) -> bool:
    """datatrove's filters return (False, reason), which as a tuple would count as true."""
    if inspect.isawaitable(result):
        raise TypeError("a filter cannot be async")
    return bool(result[0] if isinstance(result, tuple) else result)
