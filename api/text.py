"""Text that others wrote."""

import codecs


def decode(data: bytes) -> str:
    """UTF-8, or UTF-16 as PowerShell's `>` writes it. Bytes that are neither become U+FFFD."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif data[1:2] == b"\0":
        encoding = "utf-16-le"
    elif data[:1] == b"\0":
        encoding = "utf-16-be"
    else:
        encoding = "utf-8-sig"
    return data.decode(encoding, errors="replace")


def printable(text: str) -> str:
    """With no terminal escape in it: the text may come from anyone."""
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)


def url_host(host: str) -> str:
    return f"[{host}]" if ":" in host else host
