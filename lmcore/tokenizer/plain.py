"""Making a tokenizer treat the spelling of its special tokens as ordinary text."""

import secrets
from typing import Any

from lmcore.tokenizer.settings import RESERVED_TOKENS

UNSPELLABLE = f"\U0010fffd{secrets.token_hex(8)}"


def plain_spec(spec: dict[str, Any], end_of_text: str | None) -> dict[str, Any]:
    """Rename the special tokens in a tokenizer.json, in place, to what no text holds. Every id stays.

    Only turning off their matching is not enough: T5's model, for one, finds </s> among its own pieces.
    """
    model = spec["model"]
    renames = {}
    for token in spec["added_tokens"]:
        if token["special"] or token["content"] in (end_of_text, *RESERVED_TOKENS):
            renamed = f"{UNSPELLABLE}{token['id']};"
            renames[token["content"]] = renamed
            token.update(content=renamed, special=True)

    if model["type"] == "Unigram":
        unknown = None if model["unk_id"] is None else model["vocab"][model["unk_id"]][0]
    else:
        unknown = model.get("unk_token")
    # The model keeps its unknown token, since any text without a piece must still come out as that.
    if renamed_unknown := renames.pop(unknown, None):
        # It stays an added token only if the model lacks its id, or the ids after it would shift.
        spec["added_tokens"] = [
            token
            for token in spec["added_tokens"]
            if token["content"] != renamed_unknown or token["id"] >= len(model["vocab"])
        ]
    if model["type"] == "Unigram":
        model["vocab"] = [[renames.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {renames.get(token, token): index for token, index in model["vocab"].items()}
    if model["type"] == "BPE":
        model["merges"] = [
            [a, b] for a, b in model["merges"] if not (a in renames or b in renames or a + b in renames)
        ]
    return spec
