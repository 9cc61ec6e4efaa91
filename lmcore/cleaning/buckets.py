"""Finding the rows that share a key, across blocks: every block announces, then links, and can then look.

A block announces each of its keys once, so a key that a billion rows share overloads no job.
"""

from typing import NamedTuple

import numpy as np

from lmcore.cleaning.exchange import Exchange

BUCKET = np.dtype([("key", "u8"), ("first", "i8"), ("last", "i8")])  # one block's rows with one key
LINK = np.dtype([("row", "i8"), ("first", "i8"), ("previous", "i8")])  # from its first row to earlier blocks


class Earlier(NamedTuple):
    """The rows whose key an earlier row has too, each with the first and the latest such row."""

    rows: np.ndarray
    first: np.ndarray
    previous: np.ndarray


def announce(exchange: Exchange, topic: str, keys: np.ndarray, rows: np.ndarray) -> None:
    if exchange.count == 1:
        return
    order, is_first = _sorted(keys)
    firsts, lasts = order[is_first], order[np.roll(is_first, -1)]
    buckets = np.empty(len(firsts), BUCKET)
    buckets["key"], buckets["first"], buckets["last"] = keys[firsts], rows[firsts], rows[lasts]
    exchange.send(f"{topic}-buckets", buckets, (buckets["key"] % np.uint64(exchange.count)).astype(np.int64))


def link(exchange: Exchange, topic: str) -> None:
    """For this job's share of the keys, tell each block about the blocks before it."""
    buckets = exchange.receive(f"{topic}-buckets", BUCKET)
    order, is_first = _sorted(buckets["key"])
    later = np.flatnonzero(~is_first)
    links = np.empty(len(later), LINK)
    links["row"] = buckets["first"][order[later]]
    links["first"] = buckets["first"][order[_bucket_starts(is_first)[later]]]
    links["previous"] = buckets["last"][order[later - 1]]
    exchange.send(f"{topic}-links", links, exchange.blocks_of(links["row"]))


def earlier_rows(exchange: Exchange, topic: str, keys: np.ndarray, rows: np.ndarray) -> Earlier:
    """`keys` and `rows` are those that were announced, in the rows' order."""
    order, is_first = _sorted(keys)
    first, previous = rows.copy(), np.empty_like(rows)
    previous[order] = np.where(is_first, -1, rows[np.roll(order, 1)])
    if exchange.count > 1:
        links = exchange.receive(f"{topic}-links", LINK)
        linked = np.searchsorted(rows, links["row"])
        first[linked], previous[linked] = links["first"], links["previous"]
    first[order] = first[order[_bucket_starts(is_first)]]
    found = previous >= 0
    return Earlier(rows[found], first[found], previous[found])


def _sorted(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the order that sorts the keys stably, and which of the sorted ones differ from the one before."""
    order = np.argsort(keys, kind="stable")
    in_order = keys[order]
    is_first = np.ones(len(keys), bool)
    is_first[1:] = in_order[1:] != in_order[:-1]
    return order, is_first


def _bucket_starts(is_first: np.ndarray) -> np.ndarray:
    return np.maximum.accumulate(np.where(is_first, np.arange(len(is_first)), 0))
