"""The files by which sentence-transformers knows how a model embeds."""

import json
from pathlib import Path
from typing import Any

from lmcore.base.errors import InputError
from lmcore.retrieval.prompts import as_sentence
from lmcore.retrieval.settings import Conventions

POOLING = "1_Pooling"
POOLING_MODES = (
    "cls_token",
    "mean_tokens",
    "max_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
)
PROMPTS_FILE = "config_sentence_transformers.json"
STATES = {"method": "forward", "method_output_name": "last_hidden_state"}


def embedding_files(conventions: Conventions, width: int, has_vision: bool) -> dict[str, str]:
    """Return each file's text. They use that library's older names, which it still takes."""
    paths = {"Transformer": "", "Pooling": POOLING, "Normalize": "2_Normalize"}
    transformer: dict[str, Any] = {"max_seq_length": conventions.max_length, "do_lower_case": False}
    query = conventions.instruction or ""
    if has_vision:
        query = as_sentence(query)
        transformer |= {
            "modality_config": {"text": STATES, "message": STATES | {"format": "flat"}},
            "module_output_name": "token_embeddings",
            "processing_kwargs": {"chat_template": {"add_generation_prompt": True, "closed": True}},
        }
    files = {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{module}"}
            for index, (module, path) in enumerate(paths.items())
        ],
        "sentence_bert_config.json": transformer,
        f"{POOLING}/config.json": {"word_embedding_dimension": width}
        | {f"pooling_mode_{mode}": mode == "lasttoken" for mode in POOLING_MODES},
        PROMPTS_FILE: {"prompts": {"query": query, "document": ""}, "similarity_fn_name": "cosine"},
    }
    return {name: json.dumps(content, indent=2) for name, content in files.items()}


def query_prompt(folder: Path) -> str | None:
    return (_read(folder / PROMPTS_FILE) or {}).get("prompts", {}).get("query") or None


def check_pools_last_token(folder: Path) -> None:
    """Refuse a model that sentence-transformers would embed in another way, since its vectors would be wrong here."""
    for module in _read(folder / "modules.json") or []:
        kind = module["type"].rpartition(".")[2]
        config = _read(folder / module["path"] / "config.json") if kind == "Pooling" else None
        is_last = config and (
            config.get("pooling_mode_lasttoken") or config.get("pooling_mode") == "lasttoken"
        )
        if kind not in ("Transformer", "Normalize") and not is_last:
            raise InputError(
                f"This model's vector is not its last token's state, as its module {module['path']!r} says. "
                "Embed with it in sentence-transformers."
            )


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        raise InputError(f"{path} is not valid JSON.") from None
