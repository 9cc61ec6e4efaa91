"""An output's vocabulary: built or fetched once, and then kept, since models depend on its ids."""

import io
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from lmcore.base.errors import DamagedError, InputError
from lmcore.base.hashing import checksum, digest
from lmcore.dataset import versions
from lmcore.dataset.manifest import Vocabulary
from lmcore.storage.store import Store
from lmcore.tokenizer.bpe import train_bpe
from lmcore.tokenizer.chars import build_char_tokenizer, char_tokenizer
from lmcore.tokenizer.loading import FILES, load_tokenizer
from lmcore.tokenizer.sampling import TrainingText, sample_text
from lmcore.tokenizer.settings import DEFAULT_BPE_SIZE, TokenizerSettings
from lmcore.tokenizer.tokenizer import Tokenizer
from lmcore.tokenizer.vocab_txt import read_vocab_txt

OUTGROWN = 10
_at_hand: dict[str, Tokenizer] = {}
_loading = threading.Lock()


def origin_of(settings: TokenizerSettings) -> str:
    """A hash of what a vocabulary is made from, text aside. Local files count by content, not by place."""
    given: object = settings.path
    if settings.path and os.path.exists(settings.path):
        path = Path(settings.path)
        folder = path if path.is_dir() else path.parent
        files = [_vocab_txt(path)] if settings.type == "char" else [path, *(folder / name for name in FILES)]
        given = [_checksum(file) for file in files if file.is_file()]
    size = settings.vocab_size or (DEFAULT_BPE_SIZE if settings.type == "bpe" else None)
    sample = (settings.sample_bytes, settings.seed) if settings.type == "bpe" else None
    return digest(settings.type, given, size, sample, settings.end_of_text)


def find_kept(store: Store, settings: TokenizerSettings, published: Vocabulary | None) -> Vocabulary | None:
    """The vocabulary that these settings last gave, if any."""
    origin = origin_of(settings)
    if kept := store.load_record(_record_name(origin), Vocabulary):
        return kept
    in_versions = (manifest.vocabulary for manifest in versions.stored_manifests(store))
    for vocabulary in chain([published] if published else [], in_versions):
        if vocabulary.origin == origin:
            return vocabulary
    # A damaged record may be of these very settings, and a new vocabulary would have other ids.
    unknown = not published and versions.current_id(store) and not store.names("vocabularies")
    if not settings.path and (unknown or store.exists(_record_name(origin))):
        raise lost(store)
    return None


def is_made_by(store: Store, settings: TokenizerSettings, vocabulary: Vocabulary) -> bool:
    """Other settings may give the very same files, as a larger vocab_size does for little text."""
    origin = origin_of(settings)
    kept = store.load_record(_record_name(origin), Vocabulary)
    return vocabulary.origin == origin or (kept is not None and kept.key == vocabulary.key)


def _record_name(origin: str) -> str:
    return f"vocabularies/{origin}.json"


def tokenizer_of(store: Store, vocabulary: Vocabulary) -> Tokenizer:
    """Loaded once in each process, and not at all in the one that made it."""
    with _loading:
        if vocabulary.key not in _at_hand:
            _at_hand.clear()
            _at_hand[vocabulary.key] = load_tokenizer(store.fetch(vocabulary.folder))
        return _at_hand[vocabulary.key]


def restore(store: Store, vocabulary: Vocabulary) -> bool:
    """Mend the kept copy of a vocabulary from any published one. False if a file is lost for good."""
    places = [
        vocabulary.folder,
        "dataset/vocab",
        *(f"versions/{name}/vocab" for name in store.names("versions")),
    ]
    for name, expected in vocabulary.files.items():
        for place in places:
            with suppress(FileNotFoundError):
                if store.describe(f"{place}/{name}").checksum == expected:
                    if place != vocabulary.folder:
                        store.write(
                            f"{vocabulary.folder}/{name}", store.read(f"{place}/{name}"), durable=True
                        )
                    break
        else:
            return False
    if not store.load_record(_record_name(vocabulary.origin), Vocabulary):
        store.save_record(_record_name(vocabulary.origin), vocabulary)
    return True


def lost(store: Store) -> DamagedError:
    return DamagedError(
        f"Every copy of the vocabulary in {store.root} is damaged or missing. Restore dataset/vocab, or pass "
        "--rebuild-vocab for a new one, whose ids may not suit the models trained so far."
    )


def fetch(store: Store, settings: TokenizerSettings) -> Vocabulary:
    """Take in the vocabulary that `settings.path` names."""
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
    return _keep(store, settings, tokenizer, None)


@dataclass(frozen=True)
class VocabularyJob:
    store: Store
    settings: TokenizerSettings
    selections: Sequence[TrainingText]
    size = 0  # how long it takes is not known

    @property
    def label(self) -> str:
        return f"({self.settings.type})"


def build(job: VocabularyJob) -> Vocabulary:
    """Make a vocabulary from the training documents."""
    store, settings, selections = job.store, job.settings, job.selections
    training = [selection for selection in selections if selection.text_bytes]
    if not any(True for selection in training for _ in selection.training_texts(store)):
        raise InputError(
            "There is no training text to build a vocabulary from: every document is empty, dropped or held "
            "out. Add text, or lower split.validation."
        )
    if settings.type == "char":
        texts = (batch for part in training for batch in part.training_texts(store))
        tokenizer = build_char_tokenizer(texts, settings.vocab_size)
    else:
        sources: dict[str, list[TrainingText]] = {}
        for selection in training:
            sources.setdefault(selection.source, []).append(selection)
        sample = sample_text(store, sources, settings.sample_bytes, settings.seed)
        tokenizer = train_bpe(sample, settings.vocab_size or DEFAULT_BPE_SIZE)
    return _keep(store, settings, tokenizer, _text_bytes(selections))


def check_not_outgrown(
    kept: Vocabulary, settings: TokenizerSettings, selections: Sequence[TrainingText]
) -> None:
    then, now = kept.built_from_bytes, _text_bytes(selections)
    if then and then < settings.sample_bytes and now >= OUTGROWN * then and not settings.keep:
        raise InputError(
            f"The kept vocabulary was built from {then:,} bytes of text, and there are now {now:,}. Pass "
            "--rebuild-vocab for one that suits the text (models trained so far will not fit it), or set "
            "`tokenizer.keep: true` to carry on with this one."
        )


def _text_bytes(selections: Sequence[TrainingText]) -> int:
    return sum(selection.text_bytes for selection in selections)


def _vocab_txt(path: Path) -> Path:
    return path / "vocab.txt" if path.is_dir() else path


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return checksum(file)


def _keep(
    store: Store, settings: TokenizerSettings, tokenizer: Tokenizer, built_from: int | None
) -> Vocabulary:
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
    _at_hand.clear()
    _at_hand[vocabulary.key] = tokenizer
    return vocabulary
