"""Sampling text from a trained model."""

from pathlib import Path
from typing import Any

import torch
import transformers

from lmcore.errors import InputError
from lmcore.tokenizer.loading import load_tokenizer
from lmcore.training.models import choose_device
from lmcore.training.runs import LATEST_MODEL


def find_model(output: str | Path) -> Path:
    """Takes an output, a run or a model's own folder."""
    root = Path(output).expanduser()
    for folder in (root / LATEST_MODEL, root):
        if (folder / "config.json").exists():
            return folder.resolve()
    raise InputError(f"There is no finished model in {output}. Train one with `lmcore run RECIPE`.")


def generate(
    output: str | Path,
    prompt: str = "",
    max_tokens: int = 200,
    temperature: float = 0.8,
    top_k: int = 50,
    seed: int | None = None,
    device: str = "auto",
) -> str:
    """What the model writes after `prompt`, up to the end of a document. Temperature 0 is greedy."""
    folder = find_model(output)
    tokenizer = load_tokenizer(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False)
    model.to(choose_device(device))
    ids = tokenizer.begin_ids + tokenizer.encode(prompt, add_special_tokens=False, parse_special=False)
    ids = ids or [tokenizer.end_of_text or 0]  # what follows the end of a document is the start of one
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or len(ids) + max_tokens
    if len(ids) >= limit:
        raise InputError(f"The prompt has {len(ids)} tokens, but this model takes fewer than {limit}.")

    torch.manual_seed(seed) if seed is not None else torch.seed()
    sampling: dict[str, Any] = {"temperature": temperature, "top_k": top_k} if temperature else {}
    rows = model.get_output_embeddings().out_features
    written = model.generate(
        input_ids=torch.tensor([ids], device=model.device),
        attention_mask=torch.ones(1, len(ids), dtype=torch.long, device=model.device),
        max_new_tokens=min(max_tokens, limit - len(ids)),
        min_new_tokens=0 if prompt else 1,
        do_sample=temperature > 0,
        eos_token_id=tokenizer.end_of_text,
        pad_token_id=tokenizer.end_of_text,
        suppress_tokens=list(range(tokenizer.vocab_size, rows)) or None,
        **sampling,
    )[0].tolist()
    # Some decoders drop the space that starts a text, so the prompt is decoded with it and then cut off.
    whole, start = tokenizer.decode(written), tokenizer.decode(ids)
    return whole.removeprefix(start) if whole.startswith(start) else tokenizer.decode(written[len(ids) :])
