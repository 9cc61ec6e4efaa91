"""A version's pairs: how a shard holds them, and reading them in any order."""

import math
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lmcore.base.arrays import offsets_of
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.hashes import hashes_of, is_among, read_columns
from lmcore.dataset.manifest import Manifest
from lmcore.dataset.samples import RowReader, read_visual
from lmcore.dataset.windows import read_group
from lmcore.retrieval.items import Item, Medium, Pair
from lmcore.sources.settings import Split
from lmcore.storage.store import Store
from lmcore.vision.geometry import Shape
from lmcore.vision.media import StoredMedia

GROUPS_PER_WINDOW = 128
MAX_PAIR_COST = 512  # tokens, in a sample. Long texts are cut in use, and must not leave it with few queries
PLACE = {"file": pa.string(), "row_group": pa.int32(), "row": pa.int32()}
SHAPE = {"kind": pa.string(), "height": pa.int32(), "width": pa.int32(), "times": pa.list_(pa.float64())}
ITEM = pa.struct(
    {"text": pa.string(), "media": pa.list_(pa.struct(PLACE | SHAPE | {"pixel_hash": pa.uint64()}))}
)
SCHEMA = pa.schema(
    {
        "query": ITEM,
        "positive": ITEM,
        "negatives": pa.list_(ITEM),
        "tokens": pa.int64(),
        "longest_text": pa.int64(),  # in tokens
        "text_bytes": pa.int64(),
        "source": pa.string(),
        "path": pa.string(),
        "line": pa.int64(),
        "split_hash": pa.uint64(),
    }
)


class StoredPair(NamedTuple):
    pair: Pair[Medium]
    tokens: int
    text_bytes: int
    path: str
    line: int
    split_hash: int


def stored_item(item: Item[StoredMedia]) -> dict[str, object]:
    """Return an item as a value of ITEM."""
    return {"text": item.text, "media": [medium._asdict() | medium.shape._asdict() for medium in item.media]}


def pair_in(store: Store, row: dict[str, Any]) -> Pair[Medium]:
    def medium(entry: dict[str, Any]) -> Medium:
        shape = Shape(entry["kind"], entry["height"], entry["width"], tuple(entry["times"]))
        return Medium(shape, entry["pixel_hash"], partial(read_visual, store, entry))

    stored = row["query"], row["positive"], *row["negatives"]
    query, positive, *negatives = (Item(item["text"], tuple(map(medium, item["media"]))) for item in stored)
    return Pair(query, positive, tuple(negatives))


class PairReader(RowReader):
    """The pairs of one source. A step takes many, so they are shuffled among some row groups at a time."""

    def __init__(
        self, store: Store, manifest: Manifest, split: Split | None, seed: int | None, source: str
    ) -> None:
        super().__init__(store, manifest.pair_files(split, source), seed)
        # Twice as many, for a step that takes the end of one window and the start of the next.
        self._group = lru_cache(maxsize=2 * GROUPS_PER_WINDOW)(partial(read_group, store))

    def pair(self, number: int) -> StoredPair:
        path, group, within = self.place(number)
        (row,) = self._group(path, group).slice(within, 1).to_pylist()
        return StoredPair(pair_in(self.store, row), *(row[name] for name in StoredPair._fields[1:]))

    def _shuffled(self, rng: np.random.Generator) -> np.ndarray:
        firsts = offsets_of([file.group_count for file in self.files])
        groups = np.concatenate(
            [
                first + np.arange(file.rows) // file.rows_a_group
                for first, file in zip(firsts, self.files, strict=False)
            ]
        )
        # Windows are of equal size, so that none is left with a few neighbouring rows.
        windows = rng.permutation(firsts[-1]) % math.ceil(firsts[-1] / GROUPS_PER_WINDOW)
        order = rng.permutation(len(groups))
        return order[np.argsort(windows[groups[order]], kind="stable")]


def sample_of_pairs(
    dataset: Dataset, source: str, tokens: float, seen: np.ndarray, split: Split = "validation"
) -> list[StoredPair]:
    """Return about `tokens` of a source's pairs, without those whose hashes are in `seen`.

    They are those of lowest hash, which change little from one version to the next.
    """
    reader = PairReader(dataset.store, dataset.manifest, split, None, source)
    if not reader.files:
        return []
    rows = pa.concat_tables(
        read_columns(dataset.store, file, ["split_hash", "tokens"]) for file in reader.files
    )
    hashes = hashes_of(rows)
    unseen = np.flatnonzero(~is_among(hashes, seen))
    order = unseen[np.argsort(hashes[unseen, 0], kind="stable")]
    chosen = order[
        offsets_of(rows["tokens"].to_numpy()[order].clip(max=MAX_PAIR_COST))[:-1] < tokens
    ].tolist()
    pairs = {number: reader.pair(number) for number in sorted(chosen)}  # so that each row group is read once
    return [pairs[number] for number in chosen]
