"""Private keys, tokens of well-known formats, and passwords in URLs and settings."""

import base64
import re

from lmcore.masking import assignments
from lmcore.masking.rule import Candidate, Rule

KEY_NAME = r"[A-Z0-9 ]*PRIVATE KEY(?: BLOCK)? ?----+"
# What may stand between a key's lines: escaped line breaks, quotes, and the marks of comments, mail and diffs.
GAP = r"""(?:\\+[nr]|<br ?/?>|[\s"'`+,#>*\\-]|//\s)"""
KEY_LINES = rf"(?:{GAP}*[A-Za-z0-9+/=\\]{{16,}})+"
KEY_HEADERS = rf"(?:{GAP}*(?:Proc-Type|DEK-Info|Version|Comment):[^\n\\]*)*"
KEY_END = rf"(?:{GAP}*[A-Za-z0-9+/=]{{1,15}}){{0,2}}{GAP}*----+ ?END {KEY_NAME}"

TOKENS = {
    "AWS": r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",
    "GitHub": r"gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{22,}",
    "GitLab": r"gl(?:pat|dt|rt|ptt)-[\w-]{20,}",
    "Slack": r"xox[abeprs]-[\w-]{10,}|xapp-\d-[\w-]{20,}",
    "Stripe": r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}|whsec_[A-Za-z0-9+/]{24,}",
    "OpenAI, Anthropic": r"\bsk-(?:(?:proj|ant|svcacct|admin|or)-[\w-]{20,}|[A-Za-z0-9]{20,})",
    "Google": r"AIza[\w-]{35,}|ya29\.[\w-]{20,}|GOCSPX-[\w-]{20,}",
    "Hugging Face, npm, Groq, Replicate": r"\b(?:hf|npm|gsk|r8)_[A-Za-z0-9]{30,}",
    "PyPI": r"pypi-Ag[\w-]{40,}",
    "SendGrid, Mailgun, Twilio": r"\bSG\.[\w-]{16,}\.[\w-]{16,}|\b(?:key-|SK)[0-9a-f]{32}\b",
    "DigitalOcean, Shopify, Databricks": r"\b(?:do[opr]_v1_|shp(?:at|ss|ca|pa)_|dapi)[0-9a-f]{32,}",
    "Docker, Linear, Prefect, Grafana": r"\b(?:dckr_pat|lin_api|pn[ub]|glsa)_[\w-]{24,}",
    "Vault, Atlassian, Square": r"\b(?:hv[sb]\.|ATATT3|sq0(?:atp|csp)-)[\w=-]{20,}",
    "Telegram": r"\d{8,10}:AA[\w-]{32,}",
    "JSON Web Token": r"eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,}",
}

WEBHOOK = r"(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/([\w/-]{20,})"
HEADER = (
    r"""(?:Bearer|Authorization: (?:Basic|[Tt]oken)|"auth": ?"|[?&]sig=|Signature=) ?([\w+/=.~%-]{16,})"""
)
PASSWORDS = {
    "URL": r"""://[^\s:/"'<>]*:([^\s/"'<>]+)@[\w\[${-]""",
    "curl": r"""curl\b.*? (?:-u|--user) ["']?[\w.@-]+:([^\s"']{4,})""",
    "mysql": r"""\bmysql(?:dump|admin)? (?:-[uhP] ?\S+ )+-p["']?([^\s"']{4,})""",
    "sshpass, docker": r"""(?:sshpass|docker login(?: \S+)*?) -p ["']?([^\s"']{4,})""",
    "SQL": r"(?i:(?:' identified by|(?:with|encrypted|login) password) '([^'\n]+)')",
    "chpasswd": r"""echo ["'][\w.-]+:([^\s"']+)["'] \| (?:sudo )?chpasswd""",
    "a login in code": r"""(?:auth=|\.login|BasicAuth)\(["'][^"'\n]+["'], ?["']([^"'\n]{4,})["']\)""",
    "a setter or a default": r"""(?:[sS]et_?[pP]assword\(|--password["'], default=)["']([^"'\n]{4,})["']""",
    "XML": r"(?i:<password>([^<\s]{3,})</)",
}


def _is_mostly_base64(found: Candidate) -> bool:
    return sum(map(len, re.findall("[A-Za-z0-9+/]{40,}", found.value))) * 3 > len(found.value)


def _decodes_to_a_key(found: Candidate) -> bool:
    return b"PRIVATE KEY" in base64.b64decode(found.value[:56])


# Where several match one value, the first names its kind.
RULES = [
    Rule("private_key", rf"----+ ?BEGIN {KEY_NAME}{KEY_HEADERS}{KEY_LINES}(?:{KEY_END})?"),
    # One whose lines each have more on them, as in a log or a numbered listing.
    Rule("private_key", rf"----+ ?BEGIN {KEY_NAME}(?:-{{0,3}}[^-])*----+ ?END {KEY_NAME}", _is_mostly_base64),
    Rule("private_key", r"LS0tLS1CRUdJTi[A-Za-z0-9+/]{42,}=*", _decodes_to_a_key),  # as Kubernetes stores it
    # The rest of a key that a `separator` cut at its blank line.
    Rule("private_key", rf"^\s*[A-Za-z0-9+/]{{60,}}(?:{KEY_LINES})?{KEY_END}"),
    Rule("private_key", r"Private-Lines: \d+\s+((?:[A-Za-z0-9+/=]+\r?\n)+)|(AGE-SECRET-KEY-1[0-9A-Z]{50,})"),
    Rule("token", "|".join(TOKENS.values())),
    Rule("token", WEBHOOK),
    Rule("token", HEADER, assignments.looks_random),
    Rule("password", "|".join(PASSWORDS.values()), assignments.is_literal),
    *assignments.RULES,
]
