"""Loading a tokenizer that someone else built, from a folder, a file or the Hugging Face hub."""

import json
import os
from pathlib import Path
from typing import Any

import tokenizers
import webencodings
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from lmcore.base.errors import InputError, unknown_name
from lmcore.base.hub import hub_folder
from lmcore.tokenizer.tokenizer import END_OF_TEXT_KEY, Tokenizer, added_tokens

FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
)
NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
# The usual spellings of the token that ends a document, and of the one that ends a turn of a chat.
DOCUMENT_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")
TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>", "<|return|>")
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
ROBERTA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
# The classes whose vocab.json and merges.txt can be loaded, and the default special tokens of each.
CLASS_TOKENS = {
    "GPT2Tokenizer": {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"},
    "GPTNeoXTokenizer": {"eos_token": "<|endoftext|>", "pad_token": "<|padding|>"},
    "Qwen2Tokenizer": {"eos_token": "<|endoftext|>"},
    "RobertaTokenizer": {**ROBERTA_TOKENS, "mask_token": "<mask>"},
    "BartTokenizer": {**ROBERTA_TOKENS, "mask_token": "<mask>"},
}
CLASS_BY_MODEL_TYPE = {"gpt2": "GPT2Tokenizer", "roberta": "RobertaTokenizer", "bart": "BartTokenizer"}


def load_tokenizer(folder_or_hub_name: str | os.PathLike[str], end_of_text: str | None = None) -> Tokenizer:
    """Load tokenizer.json, else vocab.json and merges.txt. `end_of_text` names what ends a document."""
    path = Path(folder_or_hub_name).expanduser()
    if not path.exists():
        path = hub_folder(str(folder_or_hub_name), [*FILES, "config.json"], "tokenizer")
    folder = path if path.is_dir() else path.parent
    config = _read_config(folder)
    json_file = path if path.is_file() and path.name not in FILES else folder / "tokenizer.json"
    if json_file.exists():
        try:
            backend = tokenizers.Tokenizer.from_str(_read_text(json_file))
        except Exception as error:  # tokenizers raises nothing narrower
            raise InputError(
                f"{json_file} is not a tokenizer.json that tokenizers can load: {error}"
            ) from None
    else:
        backend = _from_vocab_and_merges(folder, config)
    _add_missing_tokens(backend, config, folder)
    if end_of_text is not None and backend.token_to_id(end_of_text) is None:
        added = added_tokens(backend)[:20]
        raise InputError(f"tokenizer.end_of_text: {unknown_name('token', end_of_text, added)}")
    kept_keys = (*NAMED_TOKENS, "chat_template", "model_max_length")
    return Tokenizer(
        backend,
        end_of_text or _choose_end_of_text(backend, config),
        {key: config[key] for key in kept_keys if config.get(key) is not None},
    )


def _read_text(path: Path) -> str:
    try:
        return webencodings.decode(path.read_bytes(), "utf-8", errors="strict")[0]
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from None


def _read_json(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        content = json.loads(_read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: it is not valid JSON ({error.msg}).") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object.")
    return content


def _read_config(folder: Path) -> dict[str, Any]:
    config = {
        **_read_json(folder / "chat_template.json"),
        **_read_json(folder / "special_tokens_map.json"),
        **_read_json(folder / "tokenizer_config.json"),
    }
    if (folder / "chat_template.jinja").exists():
        config["chat_template"] = _read_text(folder / "chat_template.jinja")
    for key in NAMED_TOKENS:
        if isinstance(config.get(key), dict):
            config[key] = config[key]["content"]
    return config


def _from_vocab_and_merges(folder: Path, config: dict[str, Any]) -> tokenizers.Tokenizer:
    if missing := [name for name in ("vocab.json", "merges.txt") if not (folder / name).exists()]:
        raise InputError(
            f"{folder} has no tokenizer.json and no {' or '.join(missing)}. "
            "A tokenizer needs tokenizer.json, or else vocab.json, merges.txt and tokenizer_config.json."
        )
    model_type = _read_json(folder / "config.json").get("model_type", "")
    name = str(config.get("tokenizer_class") or CLASS_BY_MODEL_TYPE.get(model_type, "")).removesuffix("Fast")
    if name not in CLASS_TOKENS:
        problem = (
            unknown_name("tokenizer_class", name, CLASS_TOKENS)
            if name
            else "it is missing or names no class."
        )
        raise InputError(
            f"{folder / 'tokenizer_config.json'}: {problem} vocab.json and merges.txt do not say how text is "
            "split first; tokenizer_class does. Or save a tokenizer.json with AutoTokenizer's save_pretrained."
        )
    for key, token in CLASS_TOKENS[name].items():
        config.setdefault(key, token)

    vocab = _read_json(folder / "vocab.json")
    lines = _read_text(folder / "merges.txt").replace("\r\n", "\n").split("\n")
    merges: Any = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
    try:
        backend = tokenizers.Tokenizer(models.BPE(vocab, merges))
    except Exception as error:
        raise InputError(f"{folder}: merges.txt does not fit vocab.json: {error}") from None
    is_qwen = name == "Qwen2Tokenizer"
    byte_level = pre_tokenizers.ByteLevel(bool(config.get("add_prefix_space")), use_regex=not is_qwen)
    if is_qwen:
        split = pre_tokenizers.Split(Regex(QWEN_PATTERN), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level])
    else:
        backend.pre_tokenizer = byte_level
    backend.decoder = decoders.ByteLevel()
    if is_qwen or name == "GPTNeoXTokenizer":
        backend.normalizer = normalizers.NFC()

    _add_missing_tokens(backend, config, folder)
    wraps = name in ("RobertaTokenizer", "BartTokenizer")  # these put <s> and </s> around a text
    before = [config["bos_token"]] if config.get("add_bos_token", wraps) and config.get("bos_token") else []
    after = [config["eos_token"]] if config.get("add_eos_token", wraps) and config.get("eos_token") else []
    if before or after:
        backend.post_processor = processors.TemplateProcessing(
            single=[*before, "$A", *after],
            special_tokens=[(token, backend.token_to_id(token)) for token in {*before, *after}],
        )
    return backend


def _add_missing_tokens(backend: tokenizers.Tokenizer, config: dict[str, Any], folder: Path) -> None:
    """Add the tokens that only the other files name. tokenizers picks their ids, so those are checked."""
    named = [config.get(key) for key in NAMED_TOKENS] + list(config.get("additional_special_tokens") or [])
    special = [token["content"] if isinstance(token, dict) else token for token in named if token]
    declared: dict[int, Any] = {}
    for content, index in _read_json(folder / "added_tokens.json").items():
        declared[index] = {"content": content, "special": content in special}
    for index, token in (config.get("added_tokens_decoder") or {}).items():
        declared[int(index)] = token
    present = set(added_tokens(backend))
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    backend.add_tokens(
        [
            AddedToken(token["content"], **{flag: token[flag] for flag in flags if flag in token})
            for _, token in sorted(declared.items())
            if token["content"] not in present
        ]
    )
    for index, token in declared.items():
        if (actual := backend.token_to_id(token["content"])) != index:
            raise InputError(
                f"{folder}: the added token {token['content']!r} should have id {index}, but the vocabulary "
                f"leaves it {actual}. Do tokenizer_config.json and the vocabulary belong together?"
            )
    present |= {token["content"] for token in declared.values()}
    # A single character that ends documents, such as a line break, must stay usable as text.
    present.add(config.get(END_OF_TEXT_KEY, ""))
    missing = [token for token in special if token not in present and backend.token_to_id(token) is not None]
    backend.add_special_tokens(missing)


def _choose_end_of_text(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> str | None:
    """Return the token that ends documents. A chat model's eos_token ends turns, so it comes last."""
    added = set(added_tokens(backend))
    usual = [token for token in DOCUMENT_ENDS if token in added]
    declared = config.get("eos_token")
    choices = [config.get(END_OF_TEXT_KEY), None if declared in TURN_ENDS else declared, *usual, declared]
    return next((token for token in choices if token and backend.token_to_id(token) is not None), None)
