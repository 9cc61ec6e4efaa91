"""Which values are masked, and that they then reach nothing that lmcore writes.

Tokens are put together here, so that no scanner takes this file for a leak.
"""

import base64
import json

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmcore import Dataset
from lmcore.commands.inspection import Amounts, inspect_recipe
from lmcore.errors import InputError
from lmcore.masking.masker import masker_for
from lmcore.masking.settings import PERSONAL_KINDS, SECRET_KINDS
from lmcore.recipe import load_recipe

from sample_documents import docx_of, news_page, pdf_of, zip_of
from support import prepare_folder, texts_by_path, words_of

RANDOM = "q7Xk2mP9vL4nR8tY3wB6zC1dF5gH0jS2aE4u"
BODY = "MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7VJTUt9Us8cKj"
BEGIN, END = (f"-----{mark} RSA PRIVATE KEY-----" for mark in ("BEGIN", "END"))


def masked(text, kinds=SECRET_KINDS + PERSONAL_KINDS):
    return masker_for(kinds).mask_text(text)[0]


@pytest.mark.parametrize(
    ("place", "value", "kind"),
    [
        ("id = {}.", "AKIA" + "IOSFODNN7EXAMPLE", "TOKEN"),
        ("令牌{}。", "ghp_" + RANDOM, "TOKEN"),
        ('client("{}")', "sk-proj-" + RANDOM, "TOKEN"),
        ("Authorization: Bearer {}", RANDOM, "TOKEN"),
        ("aws_secret_access_key = {}", "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY", "TOKEN"),
        ("https://a.test/?api_key={}&page=2", RANDOM, "TOKEN"),
        ("SECRET_KEY = '{}'", "django-insecure-7$k!2(m", "TOKEN"),
        ("postgres://app:{}@db:5432/app", "p@ss:w0rd", "PASSWORD"),
        ("redis://:{}@cache", "secret", "PASSWORD"),
        ("export DB_PASSWORD={}", "swordfish", "PASSWORD"),
        ("db:\n  password: {}  # change it", "swordfish", "PASSWORD"),
        ('{{"dbPassword": "{}", "port": 1}}', "Tr0ub4dor&3", "PASSWORD"),
        ('    password: str = "{}"', "swordfish", "PASSWORD"),
        ("passphrase = '{}'", "correct horse battery staple", "PASSWORD"),
        ("Server=db;Uid=me;Pwd={};Database=x", "hunter22", "PASSWORD"),
        ("define('DB_PASSWORD', '{}');", "swordfish", "PASSWORD"),
        ("- **Password:** `{}`", "swordfish", "PASSWORD"),
        ("The wifi password is {}.", "Summer2026!", "PASSWORD"),
        ("- name: DB_PASSWORD\n  value: {}", "hunter22", "PASSWORD"),
        ("machine a.test login ci password {}", "Velvet1838", "PASSWORD"),
        ("ENV API_KEY {}", RANDOM, "TOKEN"),
        ("?page_token=abc&access_token={}", RANDOM, "TOKEN"),
        ("?old_password={0}&new_password={0}", "hunter22", "PASSWORD"),
        ("curl -u a:{0} x; curl -u b:{0} y", "hunter22", "PASSWORD"),
        ('password: "{}"', "Zürich2024!", "PASSWORD"),
        (
            "| Host | Password | By |\n| --- | --- | --- |\n| nas | {0} | me |\n| db |  | me |\n|x|{0}|",
            "swordfish",
            "PASSWORD",
        ),
        ("Password:\xa0“{}”", "swordfish", "PASSWORD"),
        ("password: >\n  {}", "hunter22", "PASSWORD"),
        ("docker login -u ci -p {} registry.test", "swordfish", "PASSWORD"),
        ("tls.key: {}", base64.b64encode(f"{BEGIN}\n{BODY}".encode()).decode(), "PRIVATE_KEY"),
        ("An {} schreiben", "müller@example.org", "EMAIL"),
        ("mysql -u root -p{} shop", "hunter22", "PASSWORD"),
        ("<password>{}</password>", "swordfish", "PASSWORD"),
        ('"private_key": "{}\\n",', f"{BEGIN}\\n{BODY}\\nAb==\\n{END}", "PRIVATE_KEY"),
        ("Write to {}.", "jane.o'neil+x@mail.example.org", "EMAIL"),
        ("Call {} today", "+44 20 7946 0958", "PHONE"),
        ("or {}.", "(415) 555-0132", "PHONE"),
        ("电话：{}", "13800138000", "PHONE"),
        ("from {}:443", "203.0.113.7", "IP"),
        ("from {} on", "2001:db8::8a2e:370:7334", "IP"),
        ("Visa {} exp", "4111 1111 1111 1111", "CARD"),
        ("ssn {}", "219-09-9999", "SSN"),
        ("Pay {} now", "DE89 3704 0044 0532 0130 00", "IBAN"),
    ],
)
def test_the_value_goes_and_what_is_around_it_stays(place, value, kind):
    assert masked(place.format(value)) == place.format(f"[{kind}]")


@pytest.mark.parametrize(
    "text",
    [
        'password = os.environ["PASSWORD"]',
        "connect(user=user, password=password)",
        "    self.password = args.password",
        "def login(password: str):",
        "password: ${DB_PASSWORD}",
        'password: "<your password>"',
        "Password: at least eight letters.",
        "pass: files, and pass utf8mb4_bin to the password function",
        "password = password2",
        "{ password: form.password1, apiKey: apiKeyV2, private_key: ed25519.Ed25519PrivateKey }",
        "hmac.new(b'secret key', digestmod=hashlib.blake2s)",
        "const password: Base64String = x; 'password' => 'required|min:8'",
        "Mozilla/5.0 Chrome/120.0.0.0",
        'getpass("Password: ")',
        '["user", "password", "email"]',
        'PASSWORD_FIELD = "new_password"',
        "postgres://{user}:{password}@db and http://a.test:8080/@me",
        "token = next_token2; api_key = settings.api_key",
        'eos_token = "<|endoftext|>"',
        f'if text.startswith("{BEGIN}"):',
        "commit 2d5a1467fff1081b2d5a1467fff1081b2d5a1467 of scikit-learn, task-management-and-planning-tools",
        "version 1.2.3.4 on 127.0.0.1, 255.255.255.0 and 1.3.6.1.4.1",
        "2026-01-02 10:30:00, 4111 1111 1111 1112, 3.141592653589793 and icon@2x.png",
        "git@example.org:team/repo.git",
    ],
)
def test_what_only_looks_like_one_stays(text):
    assert masked(text) == text


@pytest.mark.parametrize(
    "key",
    [
        f"{BEGIN}\n{BODY}\n{BODY}\nAb==\n{END}",
        f"{BEGIN}\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,0A1B\n\n{BODY}\n{END}",
        f'{BEGIN}\\n" +\n    "{BODY}\\n" +\n    "{END}',
        f"{BEGIN}\n2026-01-02 12:00:00 INFO {BODY}\n2026-01-02 12:00:00 INFO {END}",
        f"{BEGIN}\n# {BODY}\n# {BODY}",
    ],
)
def test_a_key_goes_whole_and_later_lines_keep_their_numbers(key):
    text, masks = masker_for(SECRET_KINDS).mask_text(f"Before\n{key}\nAfter, pwd=hunter22")
    assert text == "Before\n[PRIVATE_KEY]" + "\n" * key.count("\n") + "\nAfter, pwd=[PASSWORD]"
    assert masks == [("private_key", 1), ("password", 2 + key.count("\n"))]


PIECES = [
    "password",
    "token",
    "=",
    ": ",
    '"',
    "\n",
    " ",
    "é明",
    "a1b2c3",
    "://",
    "@",
    "a.org",
    BEGIN,
    BODY,
    "1.",
    "+4",
    ";",
]


@given(st.lists(st.sampled_from(PIECES), max_size=20).map("".join))
def test_any_text_stays_valid_and_keeps_its_lines(text):
    result, masks = masker_for(SECRET_KINDS + PERSONAL_KINDS).mask(text.encode())
    lines = result.decode().split("\n")
    assert len(lines) == text.count("\n") + 1
    assert all(f"[{kind.upper()}]" in lines[line] for kind, line in masks)


def everything_in(folder):
    files = [file for file in folder.rglob("*") if file.is_file()]
    tables = [str(pq.read_table(file).to_pydict()).encode() for file in files if file.suffix == ".parquet"]
    return b"".join([*tables, *(file.read_bytes() for file in files)])


def test_loose_files_are_masked_by_default_and_records_on_request(tmp_path):
    line = "Connect to postgres://app:hunter22@db/app now."
    loose = {
        "a.py": f"import os\n\n# {line}",
        "b.html": news_page([line * 9]),
        "c.docx": docx_of(line),
        "d.pdf": pdf_of([[line]]),
        "e.zip": zip_of({"f.md": line}),
    }
    summary = prepare_folder(tmp_path, loose, clean={"dedup": "exact"})
    assert summary["documents"]["masked"] == {"password": 13}
    assert b"hunter22" not in everything_in(tmp_path / "out")
    assert "hunter22" not in "".join(Dataset.open(tmp_path / "out").documents())
    assert "app:[PASSWORD]@" in str(inspect_recipe(load_recipe(tmp_path / "recipe.yaml"), Amounts()))
    first = (tmp_path / "out/dataset/masks.jsonl").read_text().splitlines()[0]
    assert json.loads(first) == {"source": "docs", "path": "a.py", "line": 3, "kind": "password"}
    assert "Masked Passwords13" in words_of((tmp_path / "out/report.html").read_text())

    prepare_folder(tmp_path, {"g.jsonl": json.dumps({"text": line})})
    assert texts_by_path(tmp_path)["g.jsonl"] == line
    prepare_folder(tmp_path, {}, clean={"secrets": "mask"}, keep_versions=1)
    assert b"hunter22" not in everything_in(tmp_path / "out")
    prepare_folder(tmp_path, {}, clean={"secrets": "off"})
    assert texts_by_path(tmp_path)["c.docx"] == line


def test_personal_data_is_masked_in_kept_fields_and_messages_too(tmp_path):
    rows = [
        {"text": "Ask\njane@a.org on 203.0.113.7", "by": {"jane@a.org": {"password": "hunter22"}}},
        {"text": {"jane@a.org": 1}},
    ]
    files = {"a.jsonl": "\n".join(map(json.dumps, rows))}
    source = {"keep": "by", "filters": False}
    summary = prepare_folder(
        tmp_path, files, source, clean={"pii": "email", "secrets": True}, bad_records="skip"
    )
    assert texts_by_path(tmp_path) == {"a.jsonl": "Ask\n[EMAIL] on 203.0.113.7"}
    assert summary["documents"]["masked"] == {"email": 2, "password": 1}
    assert {json.loads(line)["line"] for line in (tmp_path / "out/dataset/masks.jsonl").open()} == {1}
    assert b"jane@" not in everything_in(tmp_path / "out")
    with pytest.raises(InputError, match=r"b\.csv: its first row holds personal data[^']*$"):
        prepare_folder(tmp_path, {"b.csv": "bob,219-09-9999\nann,219-09-9998\n"}, bad_records="skip")
