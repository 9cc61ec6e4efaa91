"""Held-out pairs as searches: each query has to find its positives among a corpus. This does not load torch."""

from collections.abc import Iterable, Sequence
from itertools import islice, takewhile

from lmcore.base.hashing import digest
from lmcore.chat.values import RowError
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.pairs import PairReader, StoredPair
from lmcore.evaluation.entries import Corpus, Entry, Search
from lmcore.retrieval.items import Item, Medium, key_of
from lmcore.retrieval.rows import ItemReader, fields_by_role, is_pair, read_pairs
from lmcore.sources.files import InputFile
from lmcore.sources.readers import fault
from lmcore.sources.readers.records import Broken, Record, Request
from lmcore.sources.settings import FileSettings
from lmcore.vision.rows import Table

MIN_DOCUMENTS = 100  # among fewer, even a poor model finds the positive
MAX_FILLING_PAIRS = 1000


def searches_in(dataset: Dataset, source: str, pairs: Sequence[StoredPair]) -> list[Entry]:
    """Return the searches of a source's held-out pairs, with training documents to fill a small corpus."""
    if not pairs or dataset.manifest.sources[source].split == "validation":  # a fixed set stays as it is
        return searches_among(pairs)
    names = sorted(dataset.manifest.sources, key=lambda name: name != source)
    readers = (PairReader(dataset.store, dataset.manifest, "train", None, name) for name in names)
    filling = (reader.pair(number) for reader in readers for number in range(len(reader)))
    return searches_among(pairs, islice(filling, MAX_FILLING_PAIRS))


def searches_among(pairs: Sequence[StoredPair], filling: Iterable[StoredPair] = ()) -> list[Entry]:
    """Return a search for each different query. The corpus is all the pairs' documents, and if few, `filling`'s."""
    documents: dict[int, Item[Medium]] = {}
    relevant: dict[int, set[int]] = {}  # by query
    for stored in pairs:
        documents.update((key_of(item), item) for item in stored.pair.documents)
        relevant.setdefault(key_of(stored.pair.query), set()).add(key_of(stored.pair.positive))
    for stored in takewhile(lambda _: len(documents) < MIN_DOCUMENTS, filling):
        # Pairs that are split by their pictures may share a query. A trained positive is neither right nor wrong.
        if key_of(stored.pair.query) not in relevant:
            documents.update((key_of(item), item) for item in stored.pair.documents)

    keys = sorted(documents)
    corpus = Corpus([documents[key] for key in keys])
    numbers = {key: number for number, key in enumerate(keys)}
    corpus_key = digest(keys)  # a search's score depends on all that it could find
    entries = []
    for key, stored in {key_of(stored.pair.query): stored for stored in pairs}.items():
        wanted = sorted(numbers[positive] for positive in relevant[key])
        itself = numbers[key] if key in numbers and key not in relevant[key] else None
        search = Search(
            stored.pair.query, wanted, itself, corpus, stored.split_hash, f"{stored.path}, line {stored.line}"
        )
        entries.append(Entry(digest(key, wanted, corpus_key)[:16], search, stored.text_bytes or 1))
    return entries


def read_pair_files(files: Sequence[InputFile], settings: FileSettings) -> list[StoredPair]:
    """Return the pairs of text in some files, or none if their first record is no pair."""
    pairs: list[StoredPair] = []
    for file in files:
        table = Table(file, Request.of(settings, (), whole_rows=True))
        reader = ItemReader(table.format)
        for _, record in table:
            if not pairs and not (isinstance(record, Record) and is_pair(record.value)):
                return []
            if isinstance(record, Broken):
                raise fault(file, *record)
            if not isinstance(record.value, dict):
                raise fault(
                    file, None, "this is plain text, and the files before it are pairs. Narrow the path"
                )
            try:
                given = read_pairs(record.value, fields_by_role(record.value, {}), reader)
            except RowError as error:
                raise fault(file, record.line, str(error)) from None
            for pair in given:
                if any(item.media for item in pair.items):
                    way_out = "To score those, make the file a source with `split: validation`"
                    raise fault(file, record.line, f"it has a picture or clip. {way_out}")
                size = sum(len(item.text.encode()) for item in pair.items)
                pairs.append(
                    StoredPair(
                        pair.converted(lambda item: Item(item.text)), 0, size, file.name, record.line, 0
                    )
                )
    return pairs
