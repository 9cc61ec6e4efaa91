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
    names = {}
    for token in spec["added_tokens"]:
        if token["special"] or token["content"] in (end_of_text, *RESERVED_TOKENS):
            renamed = f"{UNSPELLABLE}{token['id']};"
            names[token["content"]] = renamed
            token.update(content=renamed, special=True)

    if model["type"] == "Unigram":
        # Text may still come out as the unknown token, as any text without a piece does.
        unknown = None if model["unk_id"] is None else model["vocab"][model["unk_id"]][0]
        model["vocab"] = [[p if p == unknown else names.get(p, p), score] for p, score in model["vocab"]]
    else:
        unknown = model.get("unk_token")
        model["vocab"] = {t if t == unknown else names.get(t, t): i for t, i in model["vocab"].items()}
    if model["type"] == "BPE":
        gone = names.keys() - {unknown}
        model["merges"] = [
            [a, b] for a, b in model["merges"] if not (a in gone or b in gone or a + b in gone)
        ]
    if unknown in names:
        spec["added_tokens"] = _without(spec["added_tokens"], names[unknown], model)
    return spec


def _without(tokens: list[dict[str, Any]], content: str, model: dict[str, Any]) -> list[dict[str, Any]]:
    """Drop an added token if the model has its id. Otherwise the ids of those after it would shift."""
    return [token for token in tokens if token["content"] != content or token["id"] >= len(model["vocab"])]
