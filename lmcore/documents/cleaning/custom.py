"""The filters that users write: a condition on a field, or a function."""

import functools
import importlib.util
import inspect
import re
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmcore.documents.cleaning.english import as_numpy
from lmcore.documents.cleaning.settings import FUNCTION, Filter
from lmcore.errors import InputError

COMPARE = {
    "<": pc.less,
    "<=": pc.less_equal,
    ">": pc.greater,
    ">=": pc.greater_equal,
    "==": pc.equal,
    "!=": pc.not_equal,
}
NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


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
    passes = COMPARE[condition["operator"]](values, wanted)
    return ~as_numpy(pc.fill_null(passes, True)), as_numpy(pc.is_null(passes))


def function_source(given: Filter) -> tuple[str, str]:
    """The path and the content of the module that holds a filter's function."""
    module = _parts(given)["module"]
    beside = Path(given.folder, module if module.endswith(".py") else module.replace(".", "/") + ".py")
    try:
        spec = None if beside.exists() else importlib.util.find_spec(module)
        path = Path(spec.origin) if spec and spec.origin else beside
        return str(path), importlib.util.decode_source(path.read_bytes())
    except (ImportError, OSError, ValueError, SyntaxError):
        raise InputError(
            f"clean.filters: there is no module {module} at {beside} or among the installed ones."
        ) from None


def _parts(given: Filter) -> re.Match[str]:
    match = FUNCTION.fullmatch(given.function or "")
    assert match
    return match


@functools.lru_cache(maxsize=32)
def load_function(given: Filter, path: str, source: str) -> Callable[..., Any]:
    """Run from the very source that the cache key covers, which an import or its .pyc need not be."""
    name = _parts(given)
    module = types.ModuleType(f"lmcore_filter_{abs(hash(source))}")
    module.__file__, module.__package__ = path, name["module"].removesuffix(".py").rpartition(".")[0]
    sys.modules[module.__name__] = module
    if given.folder not in sys.path:
        sys.path.append(given.folder)  # last, so that a tasks.py there hides nothing
    try:
        exec(compile(source, path, "exec"), module.__dict__)
        return getattr(module, name["name"])
    except Exception as error:
        raise InputError(
            f"clean.filters: cannot load {given.function}: {type(error).__name__}: {error}"
        ) from None


def call_function(given: Filter, function: Callable[..., Any], text: pa.LargeStringArray) -> np.ndarray:
    """Which documents it drops."""
    try:
        first = next(iter(inspect.signature(function).parameters.values()))
        one_by_one = first.annotation in (str, "str") or (
            first.name == "text" and first.annotation is first.empty
        )
        keep = np.asarray([bool(function(one)) for one in text.to_pylist()] if one_by_one else function(text))
    except Exception as error:
        raise InputError(f"The filter {given.function} failed: {type(error).__name__}: {error}") from None
    if keep.shape != (len(text),) or keep.dtype != bool:
        raise InputError(
            f"The filter {given.function} was given an Arrow array of {len(text)} texts, and should return as many "
            f"booleans, but returned {str(keep)[:60]}. To take one text at a time, name its parameter `text`."
        )
    return ~keep
