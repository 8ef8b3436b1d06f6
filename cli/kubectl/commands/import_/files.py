"""Reads the files that `kubectl gpu import` is given into documents."""

import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.documents import load_yaml_stream
from gpuyard.vendors.importing.document import Document

MAX_FILE_MIB = 4
MAX_DOCUMENTS = 1000

_MAX_FILE_BYTES = MAX_FILE_MIB * 1024 * 1024
# `helm get values` prints one of these lines first, and then `null` if there are no values.
_HELM_HEADERS = ("USER-SUPPLIED VALUES", "COMPUTED VALUES")
_NO_HELM_VALUES = re.compile(rb"USER-SUPPLIED VALUES:\s+null\s*")


def read_documents(paths: Sequence[str]) -> list[Document]:
    documents = []
    for path in paths:
        source = "standard input" if path == "-" else path
        data = _read(path, source)
        bodies = [{}] if _NO_HELM_VALUES.fullmatch(data) else load_yaml_stream(data, source)
        if not bodies:
            raise GpuyardError(f"{source} has no YAML or JSON document")
        documents += [Document(source, body) for body in _objects(bodies, source)]
        if len(documents) > MAX_DOCUMENTS:
            raise GpuyardError(f"the files have more than {MAX_DOCUMENTS:,} documents")
    return documents


def _read(path: str, source: str) -> bytes:
    try:
        if path == "-":
            data = sys.stdin.buffer.read(_MAX_FILE_BYTES + 1)
        else:
            with Path(path).open("rb") as file:
                data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise GpuyardError(f"cannot read {source}: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise GpuyardError(f"{source} is larger than {MAX_FILE_MIB} MiB")
    return data


def _objects(bodies: Sequence[Any], source: str) -> Iterator[dict[str, Any]]:
    """Unpack the lists that `kubectl get` and `jq` print."""
    for body in bodies:
        if isinstance(body, list):
            yield from _objects(body, source)
        elif not isinstance(body, dict):
            raise GpuyardError(f"{source} has a document that is not a mapping of keys to values")
        elif str(body.get("kind")).endswith("List") and isinstance(body.get("items"), list):
            yield from _objects(body["items"], source)
        else:
            yield {key: value for key, value in body.items() if not (key in _HELM_HEADERS and value is None)}
