"""Chat samples as text, in pieces that are trained on and pieces that are not."""

from itertools import groupby

from lmcore.dataset.dataset import Dataset
from lmcore.dataset.samples import SampleReader
from lmcore.sources.settings import Split
from lmcore.storage.store import Stored


class Piece(Stored):
    text: str
    trained: bool


class MarkedSample(Stored):
    source: str
    path: str
    line: int
    tokens: int
    pieces: list[Piece]

    @property
    def origin(self) -> str:
        return f"{self.source}: {self.path}, line {self.line}"


def marked_samples(
    dataset: Dataset, source: str, count: int, split: Split | None = None
) -> list[MarkedSample]:
    """Return the first samples of a chat source, with their control tokens."""
    reader = SampleReader(dataset.store, dataset.manifest, split, seed=None, source=source)
    samples = []
    for (ids, is_answer), _, path, line in map(reader.sample, range(min(count, len(reader)))):
        runs = groupby(zip(is_answer.tolist(), ids.tolist(), strict=True), lambda pair: pair[0])
        pieces = [
            Piece(text=dataset.tokenizer.decode([id for _, id in run], False), trained=flag)
            for flag, run in runs
        ]
        samples.append(MarkedSample(source=source, path=path, line=line, tokens=len(ids), pieces=pieces))
    return samples
