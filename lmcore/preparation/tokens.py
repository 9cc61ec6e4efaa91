"""The stage that tokenizes the kept documents into shards."""

from lmcore.dataset.manifest import Vocabulary
from lmcore.preparation.build import Build
from lmcore.preparation.chats import encode_chats
from lmcore.preparation.pairs import write_pairs
from lmcore.preparation.selecting import Kept
from lmcore.preparation.shards import Encoded, encode
from lmcore.preparation.token_shards import TokenizeJob


def tokenize_shards(build: Build, kept: Kept, vocabulary: Vocabulary) -> list[Encoded]:
    texts = [one for one in kept.selections if one.part.is_of_text]
    engine, fields = build.recipe.tokenizer.engine, kept.documents.kept_fields
    shards = encode(build, [TokenizeJob(text, vocabulary, engine, fields) for text in texts])
    return shards + encode_chats(build, kept, vocabulary) + write_pairs(build, kept, vocabulary)
