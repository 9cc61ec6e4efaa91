"""The names of everything in an output, relative to its root. docs/formats.md describes them for users."""

import re

MARKER = ".lmcore"
OWNER = "owner.json"
REPORT = "report.html"
CONTACT_SHEET = "contact_sheet.png"
LOCKS = ".locks"  # also the scratch folder of whoever writes without the dataset's lock

CURRENT = "dataset"
VERSIONS = "versions"
HISTORY = "history.txt"
ACCEPTED = "accepted.json"  # a loss of documents that someone has agreed to
# Folders with an empty file for each version that is marked so.
PINS = "pins"
REJECTED = "rejected"  # rolled back, and not to be published again
TRIALS = "trials"  # made by a sweep, and never current
VOCABULARIES = "vocabularies"

RUNS = "runs"
MODEL = "model"
PROMOTIONS = "promotions.json"
JOURNAL = "journal"
JOURNAL_FILE = re.compile(r"\d{8}T\d{12}-[0-9a-f-]{36}\.json")

CACHE = "cache"
SCRATCH = "cache/scratch"
CHECKSUMS = "cache/checked.json"
FINGERPRINTS = "cache/fingerprints.json"
MEDIA_FINGERPRINTS = "cache/media-fingerprints.json"
JOINED_BAD_RECORDS = "cache/bad_records.jsonl"
JOINED_DROPPED = "cache/dropped.jsonl"
JOINED_MASKS = "cache/masks.jsonl"
EXPORTS = "cache/exports.json"  # where the recipe has exported to, for `gc` and `find`
LAST_INPUTS = "cache/inputs.json"

# Within a version.
VOCAB = "vocab"
DROPPED = "dropped.jsonl"
BAD_RECORDS = "bad_records.jsonl"
MASKS = "masks.jsonl"
SHORT_KEY_CHARS = 12  # in a shard's name

# Only files whose names match these are ever removed.
VERSION_ID = re.compile(r"[0-9a-f]{16}")
VERSION_FILE = re.compile(
    r"manifest\.json|(bad_records|dropped|masks)\.jsonl|vocab/(tokenizer\.json|tokenizer_config\.json|vocab\.txt)"
    r"|evaluate/[0-9a-f]{12}\.jsonl"
    r"|(tokens|vision|chat|pairs)/(train|validation)/\d{6,}-[0-9a-f]{12}\.parquet|media/[0-9a-f]{32}\.parquet"
)
CACHE_FILE = re.compile(
    r"cache/\w+/(?P<key>[0-9a-f]{32}|[0-9a-f]{16})"
    r"((-\w+)*(\.\w+)+|/(tokenizer\.json|tokenizer_config\.json|vocab\.txt))"
)
SCRATCH_NAME = re.compile(r"[0-9a-f]{32}")


def version(id: str) -> str:
    return f"{VERSIONS}/{id}"


def manifest(folder: str = CURRENT) -> str:
    return f"{folder}/manifest.json"


def shard(folder: str, split: str, number: int, key: str) -> str:
    """Within a version. `folder` is tokens, chat, pairs or vision."""
    return f"{folder}/{split}/{number:06d}-{key[:SHORT_KEY_CHARS]}.parquet"


def key_of_shard(path: str) -> str:
    """Return the start of the key that `shard` was given."""
    return path.removesuffix(".parquet")[-SHORT_KEY_CHARS:]


def media_shard(key: str) -> str:
    """Within a version."""
    return f"media/{key}.parquet"


def evaluation_set(key: str) -> str:
    """Within a version."""
    return f"evaluate/{key[:12]}.jsonl"


def vocabulary(key: str) -> str:
    return f"{VOCABULARIES}/{key}"


def run(id: str) -> str:
    return f"{RUNS}/{id}"


def cached(folder: str, key: str, suffix: str) -> str:
    return f"{CACHE}/{folder}/{key}{suffix}"


def keys_used_by(version: str) -> str:
    return cached("builds", version, ".json")


def catalog(version: str) -> str:
    return cached("builds", version, "-catalog.json")


def catalog_media(version: str, part: int) -> str:
    return cached("builds", version, f"-media{part}.json")


def preview(version: str) -> str:
    return cached("builds", version, "-preview.json")
