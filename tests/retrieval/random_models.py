"""Small models with random weights, large enough that a wrong input shows."""

import torch
import transformers

from lmcore.tokenizer.chars import char_tokenizer

from support import TINY_MODEL, write_files


def write_model(folder, model_type="llama", auto=transformers.AutoModelForCausalLM, **sizes):
    tokenizer = char_tokenizer(list("Document 0123456789"))
    sizes = (
        TINY_MODEL
        | {"intermediate_size": 32, "vocab_size": tokenizer.vocab_size, "initializer_range": 0.2}
        | sizes
    )
    torch.manual_seed(0)
    auto.from_config(transformers.AutoConfig.for_model(model_type, **sizes)).save_pretrained(folder)
    write_files(folder, tokenizer.files())
    return folder
