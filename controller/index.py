"""Summaries of one collection's objects."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from gpuyard.kube.client import Json
from gpuyard.kube.kinds import Kind

T = TypeVar("T")


class Index(Generic[T]):
    """Not kopf's own: when a watch has lost its place, those keep what was deleted meanwhile."""

    def __init__(
        self,
        kind: Kind,
        summarize: Callable[[Json], T | None],
        *listeners: Callable[[], None],
        labels: str = "",
        fields: str = "",
    ) -> None:
        self.kind, self.labels, self.fields = kind, labels, fields
        self.listings = 0
        self._summarize = summarize
        self._listeners = list(listeners)
        self._items: dict[str, T] = {}
        self._loading: dict[str, T] = {}

    def listen(self, listener: Callable[[], None]) -> None:
        self._listeners.append(listener)

    @property
    def size(self) -> int:
        return len(self._items)

    def values(self) -> list[T]:
        return list(self._items.values())

    def load(self, page: Iterable[Json], *, first: bool, last: bool) -> None:
        """A listing replaces what was there once it is whole. What has not changed is not kept twice."""
        self._loading = {} if first else self._loading
        for body in page:
            if (summary := self._summarize(body)) is not None:
                before = self._items.get(uid := body["metadata"]["uid"])
                self._loading[uid] = before if before and before == summary else summary
        if last:
            self._items, self._loading = self._loading, {}
            self.listings += 1
            self._changed()

    def put(self, body: Json) -> None:
        uid, summary = body["metadata"]["uid"], self._summarize(body)
        if summary is None:
            self.remove(body)
        elif summary != self._items.get(uid):
            self._items[uid] = summary
            self._changed()

    def remove(self, body: Json) -> None:
        if self._items.pop(body["metadata"]["uid"], None) is not None:
            self._changed()

    def _changed(self) -> None:
        for listener in self._listeners:
            listener()
