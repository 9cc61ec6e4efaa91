"""A model's loss on texts, questions, chats and vision samples. The first two are encoded as lm-eval encodes them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from lmcore.chat.turns import IGNORED
from lmcore.documents.items import Question
from lmcore.evaluation.entries import ChatItem, Entry, Loss, Losses, Search, VisionItem
from lmcore.evaluation.likelihoods import Likelihoods, TokenLosses, Window, windows_for
from lmcore.evaluation.ranking import rank
from lmcore.models.configs import TRAINED_LENGTH, context_of, has_vision
from lmcore.models.embedding import EmbeddingModel
from lmcore.tokenizer.tokenizer import Tokenizer
from lmcore.vision.encoder import pad_ids
from lmcore.vision.tensors import Sample, collate

MAX_TEXT_WINDOW = 2048  # tokens; also the context of a model that states none
# A text's loss is kept in stretches, to tell the noise of a set of few texts.
STRETCH_BYTES, MAX_STRETCHES = 128, 32
BYTES_AT_ONCE = 1 << 20

OnProgress = Callable[[float], None]  # is told how many more bytes are scored


class Scorer:
    def __init__(self, model: Any, tokenizer: Tokenizer, trained_length: int | None = None) -> None:
        """`trained_length` is for a model from random weights whose config does not give it."""
        self.likelihoods = Likelihoods(model)
        self.tokenizer = tokenizer
        self.has_vision = has_vision(model.config)
        limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
        stated = getattr(model.config, TRAINED_LENGTH, None) or trained_length or max(limit, 0)
        self.context = stated or MAX_TEXT_WINDOW
        # What follows the end of a document is the start of one.
        self.text_start = tokenizer.begin_ids or [tokenizer.end_of_text or 0]

    def losses(self, entries: Sequence[Entry], on_progress: OnProgress = lambda bytes: None) -> Losses:
        """Return the loss on each entry. Samples that the model cannot take are left out."""
        losses: Losses = {}
        if any(isinstance(entry.item, Search) for entry in entries):
            losses |= rank(EmbeddingModel(self.likelihoods.model, self.tokenizer), entries, on_progress)
        for chunk in _chunks(entries):
            losses |= self._text_losses(
                [entry for entry in chunk if isinstance(entry.item, str)], on_progress
            )
            losses |= self._question_losses(
                [entry for entry in chunk if isinstance(entry.item, Question)], on_progress
            )
            losses |= self._chat_losses(chunk, on_progress)
            losses |= self._vision_losses(
                [entry for entry in chunk if isinstance(entry.item, VisionItem)], on_progress
            )
        return losses

    def answer_losses(
        self, questions: Sequence[Question], on_progress: OnProgress = lambda share: None
    ) -> list[list[TokenLosses]]:
        """Return the losses of each answer of each question. `on_progress` is told shares of the whole."""
        answers = [self._answer_windows(question) for question in questions]
        groups = [[window for windows in of_question for window in windows] for of_question in answers]
        results = iter(self._run(groups, True, on_progress))
        return [
            [_joined([next(results) for _ in windows]) for windows in of_question] for of_question in answers
        ]

    def _text_losses(self, entries: list[Entry], on_progress: OnProgress) -> Iterator[tuple[str, Loss]]:
        length, total = min(self.context, MAX_TEXT_WINDOW), sum(entry.bytes for entry in entries)
        encoded = self._encode([str(entry.item) for entry in entries])
        groups = [windows_for(self.text_start, ids, length) for ids in encoded]
        results = iter(self._run(groups, False, lambda share: on_progress(share * total)))
        for entry, windows in zip(entries, groups, strict=True):
            nats = _joined([next(results) for _ in windows]).nats
            stretches = np.array_split(nats, min(MAX_STRETCHES, -(-entry.bytes // STRETCH_BYTES)))
            yield entry.key, Loss(entry.bytes, [round(float(stretch.sum()), 5) for stretch in stretches])

    def _question_losses(self, entries: list[Entry], on_progress: OnProgress) -> Iterator[tuple[str, Loss]]:
        questions = [entry.item for entry in entries if isinstance(entry.item, Question)]
        total = sum(entry.bytes for entry in entries)
        results = self.answer_losses(questions, lambda share: on_progress(share * total))
        for entry, question, answers in zip(entries, questions, results, strict=True):
            nats = np.array([answer.nats.sum() for answer in answers])
            right = [round(float(nats[question.gold]), 5)]
            if len(answers) == 1:
                yield entry.key, Loss(entry.bytes, right, bool(answers[0].is_greedy.all()))
            else:
                lengths = [len(answer) - 1 for answer in question.answers]  # without the joining space
                chosen, by_length = int(nats.argmin()), int((nats / lengths).argmin())
                yield entry.key, Loss(entry.bytes, right, chosen == question.gold, by_length == question.gold)

    def _chat_losses(self, entries: list[Entry], on_progress: OnProgress) -> Iterator[tuple[str, Loss]]:
        items = [(entry, entry.item) for entry in entries if isinstance(entry.item, ChatItem)]
        if not items or items[0][1].dataset.tokenizer.vocab != self.tokenizer.vocab:
            return
        limit = context_of(self.likelihoods.model.config)
        items = [(entry, item) for entry, item in items if len(item.ids) <= limit]
        total = sum(entry.bytes for entry, _ in items)
        # One window reaches from the first answer to the last, and the questions between them are then left out.
        answers = [np.flatnonzero(item.is_answer) for _, item in items]
        groups = [
            [Window(item.ids[: at[-1]].tolist(), item.ids[at[0] : at[-1] + 1].tolist())]
            for (_, item), at in zip(items, answers, strict=True)
        ]
        results = self._run(groups, False, lambda share: on_progress(share * total))
        for (entry, _), at, losses in zip(items, answers, results, strict=True):
            yield entry.key, Loss(entry.bytes, [round(float(losses.nats[at - at[0]].sum()), 5)])

    def _vision_losses(self, entries: list[Entry], on_progress: OnProgress) -> Iterator[tuple[str, Loss]]:
        items = [(entry, entry.item) for entry in entries if isinstance(entry.item, VisionItem)]
        if not items or not self.has_vision or items[0][1].dataset.tokenizer.vocab != self.tokenizer.vocab:
            return
        pads = pad_ids(self.tokenizer)
        for entry, item in items:
            stored = item.reader.sample(item.number)
            inputs = collate([Sample(stored.encoded, stored.visuals, pads)])
            following = inputs.pop("labels")[0, 1:]
            (positions,) = (following != IGNORED).nonzero(as_tuple=True)
            nats = self.likelihoods.at(inputs, positions, following[positions]).nats
            on_progress(entry.bytes)
            yield entry.key, Loss(entry.bytes, [round(float(nats.sum()), 5)])

    def _answer_windows(self, question: Question) -> list[list[Window]]:
        """Encode each answer together with its context, since a token may span the space between them."""
        context = question.context.rstrip()
        start, *wholes = self._encode([context, *(question.context + answer for answer in question.answers)])
        before = self.tokenizer.begin_ids + start if start else self.text_start
        # An answer that merges into the context's last token leaves none of its own, and is then encoded alone.
        answers = [
            whole[len(start) :] or self._encode([answer])[0]
            for whole, answer in zip(wholes, question.answers, strict=True)
        ]
        return [windows_for(before, ids, self.context) for ids in answers]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return [one.ids for one in self.tokenizer.plain.encode_batch_fast(texts, add_special_tokens=False)]

    def _run(
        self, groups: list[list[Window]], share_starts: bool, on_progress: OnProgress
    ) -> list[TokenLosses]:
        """Return the losses of all the groups' windows, in order."""
        total = sum(len(window.targets) for group in groups for window in group)
        results = {}
        for number, losses in self.likelihoods.of(groups, share_starts):
            results[number] = losses
            on_progress(len(losses.nats) / total)
        return [results[number] for number in range(len(results))]


def _joined(pieces: list[TokenLosses]) -> TokenLosses:
    if not pieces:  # a tokenizer may drop every character of a text
        return TokenLosses(np.zeros(0), np.zeros(1, bool))
    return TokenLosses(*map(np.concatenate, zip(*pieces, strict=True)))


def _chunks(entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    """Cut entries into lists of about BYTES_AT_ONCE, since ids take many times the memory of their text."""
    chunk: list[Entry] = []
    size = 0
    for entry in entries:
        chunk.append(entry)
        size += entry.bytes + (len(entry.item.context) if isinstance(entry.item, Question) else 0)
        if size >= BYTES_AT_ONCE:
            yield chunk
            chunk, size = [], 0
    yield chunk
