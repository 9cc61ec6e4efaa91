"""An output's vocabulary: built or fetched once, and then kept, since models depend on its ids."""

import io
import os
import threading
from itertools import chain
from pathlib import Path

from lmcore.base.errors import DamagedError, InputError
from lmcore.base.hashing import checksum, digest
from lmcore.dataset import versions
from lmcore.dataset.manifest import Vocabulary
from lmcore.storage import layout
from lmcore.storage.store import Store
from lmcore.tokenizer.chars import char_tokenizer
from lmcore.tokenizer.loading import FILES, load_tokenizer
from lmcore.tokenizer.settings import DEFAULT_BPE_SIZE, TokenizerSettings
from lmcore.tokenizer.tokenizer import Tokenizer
from lmcore.tokenizer.vocab_txt import read_vocab_txt

_loaded: dict[str, Tokenizer] = {}
_loading = threading.Lock()


def origin_of(settings: TokenizerSettings) -> str:
    """Hash what a vocabulary is made from, text aside. Local files count by content, not by place."""
    content: object = settings.path
    if settings.path and os.path.exists(settings.path):
        path = Path(settings.path)
        folder = path if path.is_dir() else path.parent
        files = [_vocab_txt(path)] if settings.type == "char" else [path, *(folder / name for name in FILES)]
        content = [_checksum(file) for file in files if file.is_file()]
    size = settings.vocab_size or (DEFAULT_BPE_SIZE if settings.type == "bpe" else None)
    sample = (settings.sample_bytes, settings.seed) if settings.type == "bpe" else None
    return digest(settings.type, content, size, sample, settings.end_of_text)


def find_kept(store: Store, settings: TokenizerSettings, published: Vocabulary | None) -> Vocabulary | None:
    """Return the vocabulary that these settings last gave, if any."""
    origin = origin_of(settings)
    if kept := store.load_record(_record_name(origin), Vocabulary):
        return kept
    in_versions = (manifest.vocabulary for manifest in versions.stored_manifests(store))
    for vocabulary in chain([published] if published else [], in_versions):
        if vocabulary.origin == origin:
            return vocabulary
    # A damaged record may be of these very settings, and a new vocabulary would have other ids.
    may_be_lost = not published and versions.current_id(store) and not store.names(layout.VOCABULARIES)
    if not settings.path and (may_be_lost or store.exists(_record_name(origin))):
        raise lost_error(store)
    return None


def is_made_by(store: Store, settings: TokenizerSettings, vocabulary: Vocabulary) -> bool:
    """Return whether these settings give this vocabulary. Several can, as two sizes do for little text."""
    origin = origin_of(settings)
    kept = store.load_record(_record_name(origin), Vocabulary)
    return vocabulary.origin == origin or (kept is not None and kept.key == vocabulary.key)


def kept_vocabularies(store: Store) -> list[Vocabulary]:
    names = (layout.vocabulary(name) for name in store.names(layout.VOCABULARIES) if name.endswith(".json"))
    return list({found.key: found for found in store.load_records(names, Vocabulary) if found}.values())


def _record_name(origin: str) -> str:
    return f"{layout.vocabulary(origin)}.json"


def tokenizer_of(store: Store, vocabulary: Vocabulary) -> Tokenizer:
    """Return a vocabulary's tokenizer. It is loaded once in each process."""
    with _loading:
        if vocabulary.key not in _loaded:
            _loaded.clear()
            _loaded[vocabulary.key] = load_tokenizer(store.fetch(vocabulary.folder))
        return _loaded[vocabulary.key]


def restore(store: Store, vocabulary: Vocabulary) -> bool:
    """Repair the kept copy of a vocabulary from a published one. Return False if a file is lost for good."""
    folders = [layout.CURRENT, *map(layout.version, store.names(layout.VERSIONS))]
    copies = [vocabulary.folder, *(f"{folder}/{layout.VOCAB}" for folder in folders)]
    for name, expected in vocabulary.files.items():
        intact = next((copy for copy in copies if _has_checksum(store, f"{copy}/{name}", expected)), None)
        if intact is None:
            return False
        if intact != vocabulary.folder:
            store.copy(f"{intact}/{name}", f"{vocabulary.folder}/{name}")
    if not store.load_record(_record_name(vocabulary.origin), Vocabulary):
        store.save_record(_record_name(vocabulary.origin), vocabulary)
    return True


def _has_checksum(store: Store, name: str, expected: str) -> bool:
    try:
        return store.describe(name).checksum == expected
    except FileNotFoundError:
        return False


def lost_error(store: Store) -> DamagedError:
    return DamagedError(
        f"Every copy of the vocabulary in {store.root} is damaged or missing. Restore dataset/vocab, or pass "
        "--rebuild-vocab for a new one, whose ids may not suit the models trained so far."
    )


def fetch(store: Store, settings: TokenizerSettings) -> Vocabulary:
    """Load and keep the vocabulary that `settings.path` names."""
    assert settings.path
    if settings.type == "char":
        tokenizer = char_tokenizer(read_vocab_txt(_vocab_txt(Path(settings.path))))
    else:
        tokenizer = load_tokenizer(settings.path, settings.end_of_text)
    if tokenizer.end_of_text is None:
        example = tokenizer.config.get("sep_token")
        raise InputError(
            f"The tokenizer {settings.path} has no end-of-text token to put after each document. Name one of "
            f"its tokens in tokenizer.end_of_text{f', such as {example!r}' if example else ''}."
        )
    return keep(store, settings, tokenizer, None)


def _vocab_txt(path: Path) -> Path:
    return path / "vocab.txt" if path.is_dir() else path


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return checksum(file)


def keep(
    store: Store, settings: TokenizerSettings, tokenizer: Tokenizer, built_from: int | None
) -> Vocabulary:
    """Store a tokenizer as the vocabulary of these settings."""
    assert tokenizer.end_of_text is not None
    files = tokenizer.files()
    vocabulary = Vocabulary(
        type=settings.type,
        fingerprint=tokenizer.fingerprint,
        size=tokenizer.vocab_size,
        end_of_text=tokenizer.end_of_text,
        origin=origin_of(settings),
        built_from_bytes=built_from,
        files={name: checksum(io.BytesIO(content)) for name, content in files.items()},
    )
    for name, content in files.items():
        store.write(f"{vocabulary.folder}/{name}", content, durable=True)
    store.save_record(_record_name(vocabulary.origin), vocabulary)
    _loaded.clear()
    _loaded[vocabulary.key] = tokenizer
    return vocabulary
