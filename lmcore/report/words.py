"""Numbers, times and codes in plain words."""

from datetime import UTC, datetime

DROP_REASONS = {
    "empty": "Empty, or only white space",
    "bad_record": "A broken record, which could not be read",
    "duplicate": "An exact copy of another document",
    "near_duplicate": "Nearly the same as another document",
    "contaminated": "Overlaps an evaluation set",
    "held_out": "Repeats what is held out for validation",
    "too_short": "Shorter than clean.min_chars",
    "too_long": "Longer than clean.max_chars, or than a chat's max_length",
    "other": "Another reason of one of your filters",
    "language": "In a language that is not listed",
    "no_match": "A pair whose label says that it does not match",
    "no_answer": "A conversation whose answers all have weight 0",
    "scan": "A scan with no text in it, which needs OCR",
    "locked": "Locked by a password or by DRM",
    "too_large": "Past the limit on size or memory for one file",
    "too_slow": "Past the limit on time for one file",
    "no_main_text": "A page with no main text",
    "not_a_page": "An error, a redirect or another kind of file in a crawl",
    "bad_page": "A crawled page that cannot be decoded",
    "code_data": "Mostly numbers or encoded data",
    "code_few_letters": "Code with few letters or digits",
    "code_generated": "Says that it is generated",
    "code_long_lines": "Code with very long lines",
    "docs_garbled": "Garbled, as by a wrong encoding",
    "docs_links": "Little but links",
    "docs_notice": "Only says that it has moved, is missing or is to come",
    "docs_stub": "Headings with almost nothing under them",
    "c4_curly_bracket": "Has a curly bracket, as code does",
    "c4_few_sentences": "Too few sentences",
    "c4_lorem_ipsum": "Has placeholder text",
    "gopher_bullets": "Mostly bullet points",
    "gopher_ellipses": "Too many ellipses",
    "gopher_few_letters": "Too many words with no letter",
    "gopher_few_words": "Too few words",
    "gopher_hashes": "Too many # signs",
    "gopher_lines_trail_off": "Too many lines end in an ellipsis",
    "gopher_many_words": "Too many words",
    "gopher_repeated_lines": "Repeats its lines",
    "gopher_repeated_ngrams": "Repeats long phrases",
    "gopher_repeated_paragraphs": "Repeats its paragraphs",
    "gopher_stop_words": "Lacks common English words",
    "gopher_top_ngram": "One phrase fills much of it",
    "gopher_word_length": "Its words are oddly short or long",
}
MASK_KINDS = {
    "private_key": "Private keys",
    "token": "Tokens and API keys",
    "password": "Passwords",
    "email": "Email addresses",
    "phone": "Phone numbers",
    "ip": "IP addresses",
    "card": "Card numbers",
    "ssn": "Social security numbers",
    "iban": "Bank accounts",
}


def mask_kind(kind: str) -> str:
    return MASK_KINDS.get(kind, kind)


def drop_reason(reason: str) -> str:
    return DROP_REASONS.get(reason) or f"Dropped by a filter: {reason}"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def signed(count: int) -> str:
    return f"{count:+,}".replace("-", "−")


def short_number(value: float) -> str:
    """Return a number in a few characters, such as 12.3M or 3e-4."""
    for limit, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e4, "k")):
        if abs(value) >= (limit if suffix == "k" else limit * 0.9995):
            return f"{value / (1e3 if suffix == 'k' else limit):.3g}{suffix}"
    if 0 < abs(value) < 0.001:
        return f"{value:.1e}".replace(".0e", "e").replace("e-0", "e-")
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def share(part: float, whole: float) -> str:
    """Return a percentage that never rounds a few to none, or most to all."""
    ratio = part / whole if whole else 0
    if 0 < ratio < 0.001:
        return "<0.1%"
    if 0.999 < ratio < 1:
        return ">99.9%"
    return f"{ratio:.1%}".replace(".0%", "%")


def duration(seconds: float) -> str:
    """Return a time in at most two units, such as "2 h 5 min"."""
    if seconds < 9.95:
        return f"{max(0, round(seconds, 1)):g} s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24) if hours >= 48 else (0, hours)
    amounts = [(days, "days"), (hours, "h"), (minutes, "min"), (seconds, "s")]
    first = next(number for number, (amount, _) in enumerate(amounts) if amount)
    return " ".join(f"{amount} {unit}" for amount, unit in amounts[first : first + 2] if amount)


def date(time: datetime) -> str:
    time = time.astimezone()
    year = f" {time.year}" if time.year != datetime.now().year else ""
    return f"{time.day} {time:%b}{year}"


def moment(time: datetime) -> str:
    """Return a time in this machine's zone, such as "2 Jan, 14:05"."""
    return f"{date(time)}, {time.astimezone():%H:%M}"


def from_now(time: datetime) -> str:
    seconds = (time - datetime.now(UTC)).total_seconds()
    if abs(seconds) < 60:
        return "just now" if seconds <= 0 else "in under a minute"
    minutes = round(abs(seconds) / 60)
    span = f"{minutes} min" if minutes < 90 else f"{round(minutes / 60)} h"
    if minutes >= 36 * 60:
        span = f"{round(minutes / 1440)} days"
    return f"in {span}" if seconds > 0 else f"{span} ago"
