"""The stage that builds a vocabulary from the training text, unless one is kept or given."""

from collections.abc import Sequence
from dataclasses import dataclass

from lmcore.base.errors import InputError
from lmcore.cleaning.selection import Selection
from lmcore.dataset.manifest import Vocabulary
from lmcore.dataset.vocabulary import keep
from lmcore.preparation.build import Build
from lmcore.preparation.selecting import Kept
from lmcore.storage.jobs import Job
from lmcore.storage.store import Store
from lmcore.tokenizer.bpe import train_bpe
from lmcore.tokenizer.chars import build_char_tokenizer
from lmcore.tokenizer.sampling import sample_text
from lmcore.tokenizer.settings import DEFAULT_BPE_SIZE, TokenizerSettings

OUTGROWN = 10  # times the text that a vocabulary was built from


def build_vocabulary(build: Build, kept: Kept) -> Vocabulary:
    settings = build.recipe.tokenizer
    training = [selection for selection in kept.selections if selection.text_bytes]
    if not build.vocabulary:
        return build.cache.run([VocabularyJob(settings, training)])[0]
    then, now = build.vocabulary.built_from_bytes, sum(selection.text_bytes for selection in training)
    if then and then < settings.sample_bytes and now >= OUTGROWN * then and not settings.keep:
        raise InputError(
            f"The kept vocabulary was built from {then:,} bytes of text, and there are now {now:,}. Pass "
            "--rebuild-vocab for one that suits the text (models trained so far will not fit it), or set "
            "`tokenizer.keep: true` to carry on with this one."
        )
    return build.vocabulary


@dataclass(frozen=True)
class VocabularyJob(Job[Vocabulary]):
    """Not a cached job: a vocabulary is kept when the text changes, since models depend on its ids."""

    name = "build vocabulary"

    settings: TokenizerSettings
    selections: Sequence[Selection]

    def run(self, store: Store) -> Vocabulary:
        settings, selections = self.settings, self.selections
        if not any(len(texts) for selection in selections for texts in selection.training_texts(store)):
            raise InputError(
                "There is no training text to build a vocabulary from: every document is empty, dropped or held "
                "out. Add text, or lower split.validation."
            )
        if settings.type == "char":
            batches = (texts for selection in selections for texts in selection.training_texts(store))
            tokenizer = build_char_tokenizer(batches, settings.vocab_size)
        else:
            by_source: dict[str, list[Selection]] = {}
            for selection in selections:
                by_source.setdefault(selection.source, []).append(selection)
            sample = sample_text(store, by_source, settings.sample_bytes, settings.seed)
            tokenizer = train_bpe(sample, settings.vocab_size or DEFAULT_BPE_SIZE)
        return keep(store, settings, tokenizer, sum(selection.text_bytes for selection in selections))

    def preview(self, store: Store) -> Vocabulary:
        # No cached shard has this fingerprint, so every part counts as still to be tokenized.
        return Vocabulary(
            type="", fingerprint="", size=0, end_of_text=0, origin="", built_from_bytes=None, files={}
        )
