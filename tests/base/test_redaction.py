import re

import pytest

from lmcore.base.redaction import public_url, redact, without_quotations


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://me:word@example.invalid/a.jsonl?sig=1", "https://example.invalid/a.jsonl"),
        ("s3://me:word@bucket/part-?.jsonl", "s3://bucket/part-?.jsonl"),
    ],
)
def test_a_public_url_has_no_user_and_on_the_web_no_query(url, expected):
    assert public_url(url) == expected


def test_a_message_hides_secrets_but_not_short_values(monkeypatch):
    monkeypatch.setenv("DATA_TOKEN", "hunter2-hunter2")
    monkeypatch.setenv("USE_AUTH", "true")
    message = "true: hunter2-hunter2 at https://me@example.invalid/a?sig=1."
    assert redact(message) == "true: *** at https://***@example.invalid/a?***."


@pytest.mark.parametrize(
    "text", ["plain", "it's", 'a "b" it\'s', "back\\slash\\", "two\nlines", b"bytes", ["a", "b"]]
)
@pytest.mark.parametrize("length", [6, 100])
def test_what_a_message_quotes_can_be_left_out(text, length):
    message = without_quotations(f"bob's file, line 3: this is {repr(text)[:length]}")
    assert re.fullmatch(r"bob's file, line 3: this is \[?'…'(, ?('…')?)?\]?", message)


def test_a_quote_mark_in_a_files_name_lets_no_text_through():
    assert (
        without_quotations("/d/the '90s.json, line 2: this is 'private'. Mend it.") == "/d/the '…'. Mend it."
    )
