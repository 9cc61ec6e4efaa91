"""A tokenizer as users hold it, and the files it is saved as."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import tokenizers

from lmcore.base.errors import InputError
from lmcore.base.hashing import digest
from lmcore.tokenizer.plain import plain_spec
from lmcore.tokenizer.vocab_txt import format_vocab_txt

if TYPE_CHECKING:
    import torch

END_OF_TEXT_KEY = "lmcore_end_of_text"  # eos_token may instead be what ends a chat turn


def added_tokens(backend: tokenizers.Tokenizer) -> list[str]:
    return [token.content for token in backend.get_added_tokens_decoder().values()]


class Tokenizer:
    """A `tokenizers` tokenizer that never truncates or pads, and knows what ends a document.

    `config` holds the keys of tokenizer_config.json that a saved copy should keep.
    """

    def __init__(
        self, backend: tokenizers.Tokenizer, end_of_text: str | None, config: Mapping[str, Any] | None = None
    ) -> None:
        backend.no_truncation()
        backend.no_padding()
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None  # ids must not be random
        self.backend = backend
        self.config = dict(config or {})
        self.end_of_text_token = end_of_text
        self.end_of_text: int | None = None if end_of_text is None else self.token_id(end_of_text)

    @cached_property
    def vocab(self) -> dict[str, int]:
        return self.backend.get_vocab(with_added_tokens=True)

    @cached_property
    def vocab_size(self) -> int:
        """One more than the largest id."""
        return max(self.vocab.values()) + 1

    @cached_property
    def begin_ids(self) -> list[int]:
        """The ids that the tokenizer puts before every text, as its model expects."""
        encoding = self.backend.encode("a")
        sequences = encoding.sequence_ids
        return encoding.ids[: sequences.index(0)] if 0 in sequences else []

    @cached_property
    def end_ids(self) -> list[int]:
        """The ids that the tokenizer puts after every text."""
        encoding = self.backend.encode("a")
        return encoding.ids[len(self.begin_ids) + encoding.sequence_ids.count(0) :]

    def ending_texts(self) -> "Tokenizer":
        """Return a copy that puts the end-of-text token after every text."""
        assert self.end_of_text is not None
        backend = tokenizers.Tokenizer.from_str(self.json)
        names = {
            id: f"special{id}" for id in (*self.begin_ids, self.end_of_text)
        }  # a template splits at any colon
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=[*map(names.__getitem__, self.begin_ids), "$A", names[self.end_of_text]],
            special_tokens=[
                {"id": name, "ids": [id], "tokens": [backend.id_to_token(id)]} for id, name in names.items()
            ],
        )
        return Tokenizer(backend, self.end_of_text_token, self.config)

    @cached_property
    def json(self) -> str:
        return self.backend.to_str()

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that decides a document's ids."""
        return digest(self.json, self.end_of_text)

    @cached_property
    def plain_spec(self) -> dict[str, Any]:
        """The content of tokenizer.json, changed so that no text can spell a special token."""
        return plain_spec(json.loads(self.json), self.end_of_text_token)

    @cached_property
    def plain(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(json.dumps(self.plain_spec))

    def token_id(self, token: str) -> int:
        index = self.backend.token_to_id(token)
        if index is None:
            raise InputError(f"The tokenizer has no token {token}.")
        return index

    def encode(self, text: str, add_special_tokens: bool = True, parse_special: bool = True) -> list[int]:
        """Return the ids of a text. With `parse_special=False`, a special token's spelling gets ordinary ids."""
        if not isinstance(text, str):
            raise InputError(f"encode takes one string, but got a {type(text).__name__}.")
        backend = self.backend if parse_special else self.plain
        return backend.encode(text, add_special_tokens=add_special_tokens).ids

    def encode_tensor(
        self,
        text: str,
        device: "torch.device | str | None" = None,
        add_special_tokens: bool = True,
        parse_special: bool = True,
    ) -> "torch.Tensor":
        import torch

        ids = self.encode(text, add_special_tokens, parse_special)
        return torch.tensor([ids], dtype=torch.long, device=device)  # (1, n)

    def decode(
        self, ids: "Sequence[int] | np.ndarray | torch.Tensor", skip_special_tokens: bool = True
    ) -> str:
        """Return the text of ids in a list, an array or a tensor, shaped (n,) or (1, n)."""
        flat: Any = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        if len(flat) == 1 and isinstance(flat[0], list):
            flat = flat[0]
        if flat and (isinstance(flat[0], list) or max(flat) >= self.vocab_size):
            raise InputError(
                f"decode takes one row of ids below {self.vocab_size}, but got {str(flat)[:60]}."
            )
        if min(flat, default=0) < 0:  # labels hold -100
            flat = [id for id in flat if id >= 0]
        return self.backend.decode(flat, skip_special_tokens=skip_special_tokens)

    def files(self) -> dict[str, bytes]:
        """Return the files of a folder that `load_tokenizer`, tokenizers and AutoTokenizer all load."""
        config = {
            "eos_token": self.end_of_text_token,
            "pad_token": self.end_of_text_token,
            **self.config,
            # A model's own class would replace the rules for splitting text with its own.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            END_OF_TEXT_KEY: self.end_of_text_token,
        }
        return {
            "tokenizer.json": self.json.encode(),
            "tokenizer_config.json": json.dumps(config, indent=2, sort_keys=True).encode(),
            "vocab.txt": format_vocab_txt(self.vocab, self.vocab_size).encode(),
        }
