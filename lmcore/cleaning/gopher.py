"""The quality and repetition rules of Gopher (Rae et al., 2021, arXiv:2112.11446, appendix A.1)."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmcore.base.arrays import offsets_of
from lmcore.cleaning.english import Words, as_numpy, first_reason, flatten_lists, per_document, split_words

STOP_WORDS = ["the", "be", "to", "of", "and", "that", "have", "with"]
# By n: the most of a document's characters that its commonest n-gram, or all repeated n-grams, may cover.
TOP_NGRAM_SHARES = {2: 0.20, 3: 0.18, 4: 0.16}
REPEATED_NGRAM_SHARES = {5: 0.15, 6: 0.14, 7: 0.13, 8: 0.12, 9: 0.11, 10: 0.10}


def _matches(text: pa.Array, pattern: str) -> np.ndarray:
    return as_numpy(pc.match_substring_regex(text, pattern))


def judge(text: pa.LargeStringArray, quality: bool = True, repetition: bool = True) -> np.ndarray:
    """Return each document's reason to be dropped, or "". Costly rules see only what the cheap ones keep."""
    reasons = _repeated_lines(text) if repetition else np.full(len(text), "", object)
    if not len(rows := np.flatnonzero(reasons == "")):
        return reasons
    text = text.take(rows)
    words = split_words(text)
    word_reasons = _quality(text, words) if quality else reasons[rows]
    if repetition and (passed := word_reasons == "").any():
        counts = np.diff(words.offsets)
        remaining = Words(offsets_of(counts[passed]), words.ids[np.repeat(passed, counts)], words.spellings)
        word_reasons[passed] = _repeated_ngrams(remaining, as_numpy(pc.utf8_length(text))[passed])
    reasons[rows] = word_reasons
    return reasons


def _quality(text: pa.LargeStringArray, words: Words) -> np.ndarray:
    def total(by_id: np.ndarray) -> np.ndarray:
        return per_document(by_id[words.ids], words.offsets)

    def count(pattern: str) -> np.ndarray:
        return as_numpy(pc.count_substring(text, pattern))

    is_word = _matches(words.spellings, r"[^\pP$+<=>^`|~]")
    token_count = np.diff(words.offsets)
    word_count = total(is_word)
    letters = total(np.where(is_word, as_numpy(pc.utf8_length(words.spellings)), 0))
    stop_words = sum(total(as_numpy(pc.equal(words.spellings, word))) > 0 for word in STOP_WORDS)
    offsets, lines = flatten_lists(pc.split_pattern(text, "\n"))
    line_count = np.diff(offsets) - as_numpy(pc.ends_with(text, "\n"))
    lines = pc.utf8_trim_whitespace(lines)
    bullets = as_numpy(pc.or_(pc.starts_with(lines, "•"), pc.starts_with(lines, "-")))
    trailing = as_numpy(pc.or_(pc.ends_with(lines, "..."), pc.ends_with(lines, "…")))
    return first_reason(
        {
            "gopher_few_words": word_count < 50,
            "gopher_many_words": word_count > 100_000,
            "gopher_word_length": (letters < 3 * word_count) | (letters > 10 * word_count),
            "gopher_hashes": count("#") > 0.1 * token_count,
            "gopher_ellipses": count("...") + count("…") > 0.1 * token_count,
            "gopher_bullets": per_document(bullets, offsets) > 0.9 * line_count,
            "gopher_lines_trail_off": per_document(trailing, offsets) > 0.3 * line_count,
            "gopher_few_letters": total(_matches(words.spellings, r"\pL")) < 0.8 * token_count,
            "gopher_stop_words": np.less(stop_words, 2),
        }
    )


def _factorize(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number the keys in order of first appearance, and say which have appeared before."""
    numbers = as_numpy(pa.array(keys).dictionary_encode().indices).astype(np.int64)
    return numbers, numbers <= np.maximum.accumulate(np.concatenate([[-1], numbers[:-1]]))[: len(numbers)]


def _has_many_repeats(text: pa.LargeStringArray, separator: str, chars: np.ndarray) -> np.ndarray:
    offsets, parts = flatten_lists(pc.split_pattern(text, separator))
    parts = pc.ascii_ltrim(parts, "\n")  # a longer run of line feeds is one separator too
    lengths = as_numpy(pc.utf8_length(parts))
    documents = np.repeat(np.arange(len(text)), np.diff(offsets))
    _, is_repeat = _factorize(documents * len(parts) + as_numpy(parts.dictionary_encode().indices))
    is_repeat &= lengths > 0
    many = per_document(is_repeat, offsets) > 0.3 * per_document(lengths > 0, offsets)
    return many | (per_document(np.where(is_repeat, lengths, 0), offsets) > 0.2 * chars)


def _repeated_lines(text: pa.LargeStringArray) -> np.ndarray:
    chars = as_numpy(pc.utf8_length(text))
    paragraphs = _has_many_repeats(pc.utf8_trim_whitespace(text), "\n\n", chars)
    return first_reason(
        {
            "gopher_repeated_paragraphs": paragraphs,
            "gopher_repeated_lines": _has_many_repeats(text, "\n", chars),
        }
    )


def _repeated_ngrams(words: Words, chars: np.ndarray) -> np.ndarray:
    top, repeated = np.zeros(len(chars), bool), np.zeros(len(chars), bool)
    offsets, ids = words.offsets, words.ids.astype(np.int64)
    documents = np.repeat(np.arange(len(chars)), np.diff(offsets))
    chars_before = np.concatenate([[0], np.cumsum(as_numpy(pc.utf8_length(words.spellings))[ids])])
    starts = np.arange(len(ids))
    grams, _ = _factorize(documents * len(words.spellings) + ids)
    for size in range(2, max(REPEATED_NGRAM_SHARES) + 1):
        fits = starts + size <= offsets[documents[starts] + 1]
        starts = starts[fits]
        grams, is_repeat = _factorize(grams[fits] * len(words.spellings) + ids[starts + size - 1])
        owners = documents[starts]
        lengths = chars_before[starts + size] - chars_before[starts]
        counts = np.bincount(grams)[grams]
        if size in TOP_NGRAM_SHARES:
            max_counts = np.zeros(len(chars), np.int64)
            np.maximum.at(max_counts, owners, counts)
            commonest = np.flatnonzero(counts == max_counts[owners])
            first = commonest[np.unique(owners[commonest], return_index=True)[1]]
            covered = (lengths[first] + size - 1) * counts[first]  # with the spaces between its words
            top[owners[first]] |= covered > TOP_NGRAM_SHARES[size] * chars[owners[first]]
        else:
            # Repeats are laid end to end along each repeated stretch, so that no character counts twice.
            repeat_starts = starts[is_repeat]
            opens_stretch = np.diff(repeat_starts, prepend=-2) != 1
            stretch_starts = np.maximum.accumulate(np.where(opens_stretch, repeat_starts, 0))
            counted = (repeat_starts - stretch_starts) % size == 0
            covered = np.bincount(owners[is_repeat][counted], lengths[is_repeat][counted], len(chars))
            repeated |= covered > REPEATED_NGRAM_SHARES[size] * chars
        # What occurs once cannot start a longer repeat.
        if size >= max(TOP_NGRAM_SHARES):
            starts, grams = starts[counts > 1], grams[counts > 1]
    return first_reason({"gopher_top_ngram": top, "gopher_repeated_ngrams": repeated})
