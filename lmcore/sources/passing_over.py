"""The files that lie among data and are not data, as far as their names tell. Each has a reason, which is listed."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

from lmcore.sources.kinds import MEDIA_SUFFIXES, NOT_TEXT, is_container, suffix_of
from lmcore.sources.registry import reader_for_suffix

EXCLUDED, COMPANION = "excluded", "not data, but about the data or left by a tool"
CREDENTIALS, MINIFIED = "keys or credentials", "a minified bundle"
DATASET_CARD = "a README about data files"

# Whole names only: __local_c4_builder-train.tfrecord and license_plates.csv are data.
README = re.compile(r"readme([._-][a-z]{2}([_-][a-z]{2})?)?(\.(md|txt|rst))?", re.IGNORECASE)
ABOUT_THE_FOLDER = re.compile(r"(licen[cs]e(-\w+)?|copying|notice|changelog)(\.(md|txt|rst))?")
# Endings are tested apart, since a pattern that starts with .* is slow over many files.
CHECKSUM_ENDINGS = (".crc", ".md5", ".sha1", ".sha256")
LEFTOVER_ENDINGS = (":zone.identifier", ".lock", ".crdownload", ".bak", ".orig", ".tmp", "~", ".egg-info")
MINIFIED_ENDINGS = (".min.js", ".min.mjs", ".min.css", ".bundle.js", ".chunk.js", ".js.map", ".css.map")
CREDENTIAL_ENDINGS = (
    *(
        ".pem",
        ".key",
        ".p8",
        ".p12",
        ".pfx",
        ".ppk",
        ".jks",
        ".keystore",
        ".keytab",
        ".kdbx",
        ".ovpn",
        ".gpg",
    ),
    *(".env", ".tfstate", ".tfstate.backup", ".tfvars", ".kubeconfig"),
)
TOOLS_FILE = re.compile(
    r"""_success | _(common_)?metadata | _(started|committed)_\d+ | _delta_log | _temporary
    | dataset_(info|infos|dict)\.json | citation\.cff | (md5|sha\d+)sums(\.txt)?
    | thumbs\.db | desktop\.ini | __macosx | __pycache__ | lost\+found | ~\$.*
    | node_modules | (package|package-lock|composer|[tj]sconfig(\.\w+)?)\.json | pnpm-lock\.yaml | go\.sum""",
    re.VERBOSE,
)
CREDENTIAL_FILE = re.compile(
    r"""id_(rsa|dsa|ecdsa|ed25519)([_-]\w+)?(\.pub)? | ssh_host_\w+_key | htpasswd | _netrc | kubeconfig
    | (credentials|secrets)(\.(json|ya?ml|toml|ini|cfg|properties))? | (client_secret|service[_-]account).*\.json""",
    re.VERBOSE,
)
# These are companions only beside a dataset_info.json, in a dataset saved by Hugging Face or TFDS.
DATASET_COMPANION = re.compile(r"state\.json|features\.json|cache-[0-9a-f_of]+\.arrow")
SPLIT_NAME = re.compile(r"(?<![a-z])(train|valid|validation)(?![a-z])[^/]*\.(txt|tokens|raw)")
SCRIPT_SUFFIXES = (".py", ".sh", ".ipynb")
MAX_SCRIPTS = 5  # that come with a dataset. With more, the folder is one of source code


def reason_to_pass_over(
    name: str, is_folder: bool, siblings: Collection[str], keeps_media: bool
) -> str | None:
    name = name.lower()
    if name.startswith("."):
        return CREDENTIALS if name.startswith(".env") else "hidden"
    if name.endswith(CHECKSUM_ENDINGS + LEFTOVER_ENDINGS) or TOOLS_FILE.fullmatch(name):
        return COMPANION
    if is_folder:
        return None
    if name.endswith(CREDENTIAL_ENDINGS) or CREDENTIAL_FILE.fullmatch(name):
        return CREDENTIALS
    if name.endswith(MINIFIED_ENDINGS):
        return MINIFIED
    if ABOUT_THE_FOLDER.fullmatch(name):
        return COMPANION
    if "dataset_info.json" in siblings and DATASET_COMPANION.fullmatch(name):
        return COMPANION
    suffix = name[name.rfind(".") :]
    return None if keeps_media and suffix in MEDIA_SUFFIXES else NOT_TEXT.get(suffix)


def is_readme(path: str) -> bool:
    return bool(README.fullmatch(path, path.rfind("/") + 1))


def dataset_cards(readmes: Iterable[str], others: Iterable[str]) -> set[str]:
    """Return the READMEs that describe data. The others stand among prose or code, and are documents.

    Each is judged by the other files in and below its folder, or if there are none, the nearest folder above.
    """
    counts = Counter((path.rpartition("/")[0], _role(path)) for path in others)
    below: dict[str, Counter[str]] = {}
    for (folder, role), count in counts.items():
        for ancestor in _and_those_above(folder):
            below.setdefault(ancestor, Counter())[role] += count
    cards = set()
    for readme in readmes:
        around = (below[folder] for folder in _and_those_above(readme.rpartition("/")[0]) if folder in below)
        roles = next(around, Counter())
        if roles["data"] and not roles["prose"] and roles["script"] <= MAX_SCRIPTS:
            cards.add(readme)
    return cards


def _and_those_above(folder: str) -> list[str]:
    parts = folder.split("/")
    return ["/".join(parts[:end]) for end in range(len(parts), -1, -1)]


def _role(path: str) -> str:
    suffix = suffix_of(path)
    reader = reader_for_suffix(suffix)
    if suffix in SCRIPT_SUFFIXES:
        return "script"
    is_records = reader is not None and (not reader.is_loose or reader.name == "warc")
    if is_records or not suffix or is_container(path) or suffix in MEDIA_SUFFIXES or SPLIT_NAME.search(path):
        return "data"
    return "prose"
