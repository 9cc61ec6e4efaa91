"""Conversations as ids, with a flag on each id of an answer. Their text can never become a control token."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lmcore.base.arrays import Ragged, offsets_of, string_bytes
from lmcore.base.errors import InputError
from lmcore.chat.answers import DropsData, Rendered
from lmcore.chat.messages import Chat, ToolCall
from lmcore.chat.rendering import Renderer
from lmcore.chat.template import TAG_END, TAG_START, ChatTemplate, without_tags
from lmcore.chat.values import RowError
from lmcore.tokenizer.encoder import PROBES
from lmcore.tokenizer.loading import NAMED_TOKENS
from lmcore.tokenizer.reference import Encode, ReferenceEngine
from lmcore.tokenizer.settings import Engine
from lmcore.tokenizer.tokenizer import Tokenizer

# A noncharacter. It is put inside a control token that a message spells, until the template's own are told from it.
BREAK = "\ufdd3"
SPOT_CHECKS = 4  # samples of each batch


class EncodedSamples(NamedTuple):
    offsets: np.ndarray
    ids: np.ndarray
    is_answer: np.ndarray


def template_of(tokenizer: Tokenizer) -> str | None:
    template = tokenizer.config.get("chat_template")
    if isinstance(template, list):  # of several, each with a name
        return next((one.get("template") for one in template if one.get("name") == "default"), None)
    return template


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, template: str, engine: Engine = "auto") -> None:
        self.tokenizer, self.engine = tokenizer, engine
        config = {"eos_token": tokenizer.end_of_text_token, **tokenizer.config}
        self.template = ChatTemplate(template, {key: config[key] for key in NAMED_TOKENS if config.get(key)})
        # The plain tokenizer knows each control token by a name that no text can spell.
        special = [token for token in tokenizer.plain_spec["added_tokens"] if token["special"]]
        self._plain_names = {
            str(tokenizer.backend.id_to_token(token["id"])): token["content"] for token in special
        }
        spellings = sorted((name for name in self._plain_names if len(name) > 1), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        # Looking for these is far quicker than a search for the tokens, and most conversations have none.
        starts = {name[:2] if name[0] in "[{" else name[0] for name in spellings}  # JSON itself has brackets
        self._signs = {json.dumps(start, ensure_ascii=False)[1:-1] for start in starts} | {
            TAG_START,
            TAG_END,
            BREAK,
        }
        self._renderer = Renderer(self.template, self._control)
        try:
            ending = self.template.turn_ending
        except RowError as error:
            raise InputError(f"A plain question and answer cannot be rendered: {error}.") from None
        token = self._control.search(ending)
        self.end_id = tokenizer.token_id(token[0]) if token else None  # of the token that ends an answer

    @cached_property
    def end_ids(self) -> list[int]:
        """The tokens that end an answer, and one that calls a tool."""
        ids = [self.end_id]
        call: ToolCall = {"id": "call00000", "name": "f", "arguments": {}}
        chat = Chat(
            [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": [call]}], []
        )
        with suppress(RowError, DropsData):
            (sample,) = self.render(chat)
            answer = sample.text[slice(*sample.answers[-1])]
            ids += [self.tokenizer.token_id(token) for token in self._plain_names if answer.endswith(token)]
        return [id for id in dict.fromkeys(ids) if id is not None]

    def render(self, chat: Chat, as_json: str | None = None) -> list[Rendered]:
        """Return a conversation's samples. Giving it `as_json` too saves time. Raises RowError or DropsData."""
        is_safe = as_json is not None and not any(map(as_json.__contains__, self._signs))
        return self._renderer.samples(chat if is_safe else self._escaped(chat))

    def prompt_ids(self, chat: Chat) -> list[int]:
        """Return the ids after which the model writes its next answer."""
        text = without_tags(self.template.render(*self._escaped(chat), for_an_answer=True))
        return self._by_offsets(Rendered(text, [], 0))[0].tolist()

    def encode(self, samples: Sequence[Rendered]) -> EncodedSamples:
        texts = pa.array([sample.text for sample in samples], pa.large_string())
        offsets, ids = self._engine(texts)
        # Where each id's bytes are in its text follows from their lengths, if the tokenizer loses and adds nothing.
        ends = np.concatenate([[0], np.cumsum(self._token_bytes[ids])])
        is_exact = np.diff(ends[offsets]) == np.diff(string_bytes(texts).offsets)
        bounds = []
        for row, (sample, start) in enumerate(zip(samples, ends[offsets].tolist(), strict=False)):
            if BREAK in sample.text:
                is_exact[row] = False
            elif is_exact[row]:
                bounds += [start + bound for bound in _byte_bounds(sample)]
        first, last = np.searchsorted(ends, bounds[::2], "right") - 1, np.searchsorted(ends, bounds[1::2])
        changes = np.bincount(first, minlength=len(ends)) - np.bincount(last, minlength=len(ends))
        is_answer = np.cumsum(changes)[:-1] > 0
        if is_exact.all():
            return EncodedSamples(offsets, ids, is_answer)
        spans = map(slice, offsets, offsets[1:])
        rows = [
            (ids[span], is_answer[span]) if exact else self._by_offsets(sample)
            for span, exact, sample in zip(spans, is_exact, samples, strict=True)
        ]
        return EncodedSamples(
            offsets_of([len(row[0]) for row in rows]), *map(np.concatenate, zip(*rows, strict=True))
        )

    def _escaped(self, chat: Chat) -> Chat:
        def escape(value: Any) -> Any:
            if isinstance(value, dict):
                return {escape(key): escape(inner) for key, inner in value.items()}
            if isinstance(value, list):
                return list(map(escape, value))
            if not isinstance(value, str):
                return value
            if not value.isascii():
                value = re.sub(f"[{TAG_START}{TAG_END}{BREAK}]", "\ufffd", value)
            while self._control.search(value):  # again, since two spellings may overlap
                value = self._control.sub(lambda token: token[0][0] + BREAK + token[0][1:], value)
            return value

        return Chat(escape(chat.messages), escape(chat.tools))

    def _by_offsets(self, sample: Rendered) -> tuple[np.ndarray, np.ndarray]:
        """Encode one sample with `tokenizers`, which tells each id's place in any text."""
        bounds = [0, *chain.from_iterable(sample.answers), len(sample.text)]
        pieces = [
            self._control.sub(lambda token: self._plain_names[token[0]], sample.text[start:end]).replace(
                BREAK, ""
            )
            for start, end in pairwise(bounds)
        ]
        encoding = self.tokenizer.plain.encode("".join(pieces), add_special_tokens=False)
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        is_answer = np.zeros(len(starts), bool)
        for start, end in offsets_of(list(map(len, pieces)))[1:-1].reshape(-1, 2):
            is_answer |= (starts < end) & ((ends > start) | (starts >= start))
        return np.array(encoding.ids, np.uint32), is_answer

    @cached_property
    def _token_bytes(self) -> np.ndarray:
        """The bytes that each id stands for. In a byte-level vocabulary, each character of a token is one."""
        is_byte_level = "ByteLevel" in json.dumps(self.tokenizer.plain_spec["pre_tokenizer"])
        if not is_byte_level or self.tokenizer.plain_spec["normalizer"] not in (None, {"type": "NFC"}):
            return np.zeros(self.tokenizer.vocab_size, np.int64)  # so that no sample counts as exact
        lengths = np.zeros(self.tokenizer.vocab_size, np.int64)
        lengths[list(self.tokenizer.vocab.values())] = list(map(len, self.tokenizer.vocab))
        for id, token in self.tokenizer.backend.get_added_tokens_decoder().items():
            lengths[id] = len(token.content.encode())
        return lengths

    def _engine(self, texts: pa.LargeStringArray) -> Ragged:
        if not self._token_bytes.any():
            return Ragged(np.zeros(len(texts) + 1, np.int64), np.zeros(0, np.uint32))
        some = texts[:: max(1, len(texts) // SPOT_CHECKS)]
        if self._fast and all(map(np.array_equal, self._fast(some), self._reference(some))):
            return self._fast(texts)
        return self._reference(texts)

    @cached_property
    def _reference(self) -> Encode:
        return ReferenceEngine(self.tokenizer.backend).encode

    @cached_property
    def _fast(self) -> Encode | None:
        """gigatoken, told to take the control tokens as it takes any added token."""
        if self.engine != "auto":
            return None
        from lmcore.tokenizer.fast import FastEngine

        spec = json.loads(self.tokenizer.json)
        spec["added_tokens"] = [token | {"special": False} for token in spec["added_tokens"]]
        probes = pa.array(
            [*PROBES, *(f"a {token}\n b{token}c" for token in self._plain_names)], pa.large_string()
        )
        with suppress(ValueError):
            encode = partial(FastEngine(spec).encode, reference=self._reference)
            if all(map(np.array_equal, encode(probes), self._reference(probes))):
                return encode
        return None


def _byte_bounds(sample: Rendered) -> list[int]:
    """Return the start and end of each answer in turn, in bytes."""
    bounds = list(chain.from_iterable(sample.answers))
    if sample.text.isascii():
        return bounds
    return list(accumulate(len(sample.text[start:end].encode()) for start, end in pairwise([0, *bounds])))
