"""Text that others wrote."""

import codecs
from collections.abc import Sequence


def decode(data: bytes) -> str:
    """UTF-8, or UTF-16 as PowerShell's `>` writes it. Bytes that are neither become U+FFFD."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif data[1:2] == b"\0":
        encoding = "utf-16-le"
    elif data[:1] == b"\0":
        encoding = "utf-16-be"
    else:
        data, encoding = data.removeprefix(codecs.BOM_UTF8), "utf-8"
    return data.decode(encoding, errors="replace")


def printable(text: str) -> str:
    """With no terminal escape in it: the text may come from anyone."""
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)


def join_truncated(names: Sequence[str], most: int, between: str = ", ") -> str:
    return between.join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def escape_csv_formula(text: str) -> str:
    """What a spreadsheet would take for one gets an apostrophe."""
    return f"'{text}" if text[:1] in ("\t", "\r") or text.lstrip().startswith(("=", "+", "-", "@")) else text


def url_host(host: str) -> str:
    return f"[{host}]" if ":" in host else host
