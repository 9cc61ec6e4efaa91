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
PINS = "pins"
VOCABULARIES = "vocabularies"

RUNS = "runs"
LATEST_MODEL = "model"

CACHE = "cache"
SCRATCH = "cache/scratch"
CHECKSUMS = "cache/checked.json"
FINGERPRINTS = "cache/fingerprints.json"
MEDIA_FINGERPRINTS = "cache/media-fingerprints.json"
JOINED_BAD_RECORDS = "cache/bad_records.jsonl"
LAST_INPUTS = "cache/inputs.json"

# Within a version.
VOCAB = "vocab"
DROPPED = "dropped.jsonl"
BAD_RECORDS = "bad_records.jsonl"

# Only files whose names match these are ever removed.
VERSION_ID = re.compile(r"[0-9a-f]{16}")
VERSION_FILE = re.compile(
    r"manifest\.json|(bad_records|dropped)\.jsonl|vocab/(tokenizer\.json|tokenizer_config\.json|vocab\.txt)"
    r"|(tokens|vision)/(train|validation)/\d{6,}-[0-9a-f]{12}\.parquet|media/[0-9a-f]{32}\.parquet"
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
    """Within a version. `folder` is tokens or vision."""
    return f"{folder}/{split}/{number:06d}-{key[:12]}.parquet"


def media_shard(key: str) -> str:
    """Within a version."""
    return f"media/{key}.parquet"


def vocabulary(key: str) -> str:
    return f"{VOCABULARIES}/{key}"


def run(id: str) -> str:
    return f"{RUNS}/{id}"


def cached(folder: str, key: str, suffix: str) -> str:
    return f"{CACHE}/{folder}/{key}{suffix}"


def keys_used_by(version: str) -> str:
    return cached("builds", version, ".json")


def report_part(name: str) -> str:
    return f"{CACHE}/report-{name}.json"
