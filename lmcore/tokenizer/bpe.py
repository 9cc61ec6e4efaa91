"""Training a byte-level BPE on a sample of text."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import tokenizers

from lmcore.base import stopping
from lmcore.base.errors import LmcoreError
from lmcore.tokenizer.settings import END_OF_TEXT, RESERVED_TOKENS
from lmcore.tokenizer.tokenizer import Tokenizer

SEPARATOR = END_OF_TEXT.encode()
MAX_PIECE_BYTES = 2048
# The trainer prints to stdout and cannot be interrupted, so it gets a process of its own.
TRAINER_SCRIPT = """
import json, sys, gigatoken
sample, separator, size, result = sys.argv[1:]
source = gigatoken.TextFileSource([sample], separator=separator)
_, merges = gigatoken.train_bpe(source, int(size), [])
with open(result, "w") as file:
    json.dump([[left.hex(), right.hex()] for left, right in merges], file)
"""


def byte_alphabet() -> list[str]:
    """Return the visible character that stands for each byte in a byte-level vocabulary."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    stand_ins = iter(range(0x100, 0x200))
    return [chr(byte if byte in visible else next(stand_ins)) for byte in range(256)]


def train_bpe(sample: Iterable[bytes], vocab_size: int) -> Tokenizer:
    """Train a vocabulary of bytes, then merges, then the reserved tokens. Little text gives a smaller one."""
    alphabet = byte_alphabet()
    merges = [
        ("".join(alphabet[byte] for byte in left), "".join(alphabet[byte] for byte in right))
        for left, right in _find_merges(sample, vocab_size - len(RESERVED_TOKENS))
    ]
    tokens = dict.fromkeys([*alphabet, *(left + right for left, right in merges)])
    vocab = {token: index for index, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(RESERVED_TOKENS))
    return Tokenizer(backend, END_OF_TEXT)


def _split_document(document: bytes) -> Iterator[bytes]:
    """Cut a document, at spaces if it can. The trainer's time grows with the square of a word's length."""
    start = 0
    while len(document) - start > MAX_PIECE_BYTES:
        end = document.rfind(b" ", start + 1, start + MAX_PIECE_BYTES)
        if end < 0:
            end = start + MAX_PIECE_BYTES
        while document[end] & 0xC0 == 0x80:  # within a character
            end -= 1
        yield document[start:end]
        start = end
    yield document[start:]


def _find_merges(sample: Iterable[bytes], size: int) -> list[tuple[bytes, bytes]]:
    with tempfile.TemporaryDirectory() as folder:
        text, result, log = (Path(folder, name) for name in ("sample.txt", "merges.json", "log"))
        with text.open("wb") as file:
            file.writelines(piece + SEPARATOR for document in sample for piece in _split_document(document))
        command = [sys.executable, "-P", "-c", TRAINER_SCRIPT, str(text), END_OF_TEXT, str(size), str(result)]
        with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as trainer:
            while trainer.poll() is None:
                time.sleep(0.02)
                if stopping.requested.is_set():
                    trainer.kill()
        stopping.check()
        if trainer.returncode:
            detail = log.read_text(errors="replace").strip()[-300:]
            raise LmcoreError(f"Training the vocabulary failed with status {trainer.returncode}: {detail}")
        return [(bytes.fromhex(left), bytes.fromhex(right)) for left, right in json.loads(result.read_text())]
