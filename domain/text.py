"""Makes text that others wrote safe for a terminal, a spreadsheet or a URL."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Replace control characters, so that the text cannot hold a terminal escape."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else "?" for character in text)


def join_truncated(names: Sequence[str], most: int, between: str = ", ") -> str:
    """Join the first `most` names, and count the rest: "a, b and 3 more"."""
    joined = between.join(names[:most])
    return f"{joined} and {len(names) - most} more" if len(names) > most else joined


def escape_csv_formula(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if text[:1] in ("\t", "\r") or text.lstrip().startswith(("=", "+", "-", "@")) else text


def url_host(host: str) -> str:
    """Put an IPv6 address in the brackets that a URL needs."""
    return f"[{host}]" if ":" in host else host
