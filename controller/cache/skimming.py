"""Takes a numerous kind's events off its watch, since kopf spends a task and a queue on each."""

import json
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any

from aiohttp import StreamReader
from pydantic_core import from_json

from gpuyard.controller.cache.index import Index
from gpuyard.kube import kinds

NUMEROUS = (kinds.PHYSICAL_GPU, kinds.NODE, kinds.RESOURCE_SLICE, kinds.RESOURCE_CLAIM, kinds.POD)


class Skimmed:
    """An answer's content. kopf gets a bookmark for each change, and anything else as it is."""

    def __init__(self, content: StreamReader, indexes: Sequence[Index[Any]]) -> None:
        self._content = content
        self._indexes = indexes

    def __getattr__(self, name: str) -> object:
        return getattr(self._content, name)

    async def iter_chunked(self, size: int) -> AsyncIterator[bytes]:
        unfinished = b""
        async for chunk in self._content.iter_chunked(size):
            *lines, unfinished = (unfinished + chunk).split(b"\n")
            for line in lines:
                yield self._skim(line) + b"\n"
        yield unfinished

    def _skim(self, line: bytes) -> bytes:
        with suppress(ValueError, LookupError, TypeError):  # kopf then meets the same, and reports it.
            if (event := from_json(line))["type"] in ("ADDED", "MODIFIED", "DELETED"):
                for index in self._indexes:
                    index.take(event)
                place = {"resourceVersion": event["object"]["metadata"]["resourceVersion"]}
                return json.dumps({"type": "BOOKMARK", "object": {"metadata": place}}).encode()
        return line
