"""Finding near copies among the signatures of all blocks, in rounds of announcing, comparing and resolving.

Only a kept document can be an original, so a chain of small edits cannot remove two texts that are unlike. A row
that resembles one which may itself go is compared again in the next round, with all that are left of its kind.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lmcore.base import stopping
from lmcore.cleaning import buckets
from lmcore.cleaning.exchange import Exchange
from lmcore.cleaning.minhash import HASHES

SIGNATURE = np.dtype((np.uint8, HASHES))
PAIRS_PER_CHUNK = 1 << 17
NARROW_BANDS_BELOW = 0.8  # bands of 8 would miss too many pairs under this similarity
MAX_ROUNDS = 16
# Among many texts that are a little alike, some look very alike by chance. So an estimate is trusted only if it
# is this many standard errors over the threshold, and the texts themselves decide the rest.
SURE_MARGIN = 3.5
NONE = np.iinfo(np.int64).max  # as the earliest similar row

Measure = Callable[[np.ndarray], np.ndarray]  # from (pairs, 2) rows to their exact similarities


def begin(exchange: Exchange, signatures: np.ndarray, compared: np.ndarray) -> None:
    """Store a block's signatures, and the rows that take part."""
    exchange.save("signatures", signatures)
    exchange.save("unresolved-0", compared)
    exchange.save("originals-0", np.full(exchange.size, -1, np.int64))


def originals_of(exchange: Exchange, rounds: int, rows: np.ndarray) -> np.ndarray:
    """Return the earlier, kept row that each of these is a near copy of, or -1."""
    return exchange.look_up(f"originals-{rounds}", np.int64, rows)


@dataclass(frozen=True)
class Round:
    number: int
    similarity: float

    @property
    def topics(self) -> list[str]:
        """One for each band of the signatures."""
        return [f"round-{self.number}-band-{band}" for band in range(HASHES // self._band.itemsize)]

    def announce(self, exchange: Exchange) -> None:
        rows = self._rows(exchange)
        bands = exchange.load("signatures", SIGNATURE).view(self._band)
        for band, topic in enumerate(self.topics):
            buckets.announce(exchange, topic, bands[rows - exchange.first_row, band], rows)

    def compare(self, exchange: Exchange, measure: Measure) -> None:
        """Store for each row the earliest similar one before it."""
        similarity, start = self.similarity, exchange.first_row
        min_agreeing = HASHES * (similarity + (1 - similarity) / 256)
        sure_agreeing = min_agreeing + SURE_MARGIN * math.sqrt(HASHES * similarity * (1 - similarity))
        compared, table = self._rows(exchange), exchange.load("signatures", SIGNATURE)
        earliest = np.full(exchange.size, NONE)
        total = int(exchange.starts[-1])
        unsure_pairs = np.zeros(0, np.int64)  # each pair as one number
        for band, topic in enumerate(self.topics):
            found = buckets.earlier_rows(
                exchange, topic, table.view(self._band)[compared - start, band], compared
            )
            new_unsure = [unsure_pairs]
            for first in range(0, len(found.rows), PAIRS_PER_CHUNK):
                stopping.check()
                chunk = slice(first, first + PAIRS_PER_CHUNK)
                # A row is compared only with its bucket's first and its neighbour, so a huge bucket takes linear time.
                for others in (found.first[chunk], found.previous[chunk]):
                    rows = found.rows[chunk] - start
                    is_new = others < earliest[rows]
                    rows, others = rows[is_new], others[is_new]
                    agreeing = (table[rows] == _signatures(exchange, table, others)).sum(1)
                    similar = agreeing > sure_agreeing
                    unsure = (agreeing >= min_agreeing) & ~similar
                    earliest[rows[similar]] = others[similar]
                    new_unsure.append(rows[unsure] * total + others[unsure])
            unsure_pairs = np.unique(np.concatenate(new_unsure))

        rows, others = np.divmod(unsure_pairs, total)
        pairs = np.stack([rows + start, others], axis=1)[others < earliest[rows]]
        if len(pairs):
            rows, others = pairs[measure(pairs) >= similarity].T
            np.minimum.at(earliest, rows - start, others)
        exchange.save(f"earliest-{self.number}", earliest)

    def resolve(self, exchange: Exchange) -> bool:
        """Settle the rows whose earliest similar one stays, and return whether others need another round."""
        earliest = exchange.load(f"earliest-{self.number}", np.int64)
        matched = np.flatnonzero(earliest != NONE)
        is_settled = exchange.look_up(f"earliest-{self.number}", np.int64, earliest[matched]) == NONE
        originals = exchange.load(f"originals-{self.number}", np.int64).copy()
        originals[matched[is_settled]] = earliest[matched[is_settled]]
        following = self.number + 1
        exchange.save(f"originals-{following}", originals)
        exchange.save(f"unresolved-{following}", exchange.first_row + matched[~is_settled])
        stayed = np.unique(earliest[matched[is_settled]])
        exchange.send(f"stayed-{following}", stayed, exchange.blocks_of(stayed))
        return not is_settled.all()

    @property
    def _band(self) -> np.dtype:
        return np.dtype(np.uint32 if self.similarity < NARROW_BANDS_BELOW else np.uint64)

    def _rows(self, exchange: Exchange) -> np.ndarray:
        """Return the block's rows that take part in this round."""
        rows = exchange.load(f"unresolved-{self.number}", np.int64)
        return np.union1d(rows, exchange.receive(f"stayed-{self.number}", np.int64)) if self.number else rows


def _signatures(exchange: Exchange, own: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the signatures of rows in this block, whose own are `own`, or in earlier ones."""
    signatures = own.take(rows - exchange.first_row, axis=0, mode="clip")
    if (is_elsewhere := rows < exchange.first_row).any():
        signatures[is_elsewhere] = exchange.look_up("signatures", SIGNATURE, rows[is_elsewhere])
    return signatures
