"""Summaries of one collection's objects."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Generic, TypeVar

from gpuyard.api.json_types import Json
from gpuyard.kube.kinds import Kind

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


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
        self.sync_count = 0
        self.when_listed: Callable[[], None] = lambda: None
        self._summarize = summarize
        self._listeners = list(listeners)
        self._followers: list[Callable[[str, T | None, T | None], None]] = []
        self._items: dict[str, T] = {}
        self._loading: dict[str, T] = {}

    def on_change(self, listener: Callable[[], None]) -> None:
        self._listeners.append(listener)

    def on_view(self, follower: Callable[[T], object]) -> None:
        """It is given each summary that comes, and each that goes or is replaced."""

        def tell(_: str, before: T | None, after: T | None) -> None:
            for own in (before, after):
                if own is not None:
                    follower(own)

        self._followers.append(tell)

    def add_index(
        self, keys: Callable[[T], Iterable[K]], resized: Callable[[K], None] = lambda _: None
    ) -> Mapping[K, Mapping[str, T]]:
        """A view that stays current, so that nobody has to look at a whole fleet for one change."""
        groups: dict[K, dict[str, T]] = {}

        def regroup(uid: str, before: T | None, after: T | None) -> None:
            old, new = (set() if own is None else set(keys(own)) for own in (before, after))
            for key in old - new:
                del groups[key][uid]
                if not groups[key]:
                    del groups[key]
            if after is not None:
                for key in new:
                    groups.setdefault(key, {})[uid] = after
            for key in old ^ new:
                resized(key)

        self._followers.append(regroup)
        return groups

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
            loaded, self._loading = self._loading, {}
            for uid in [*self._items.keys() - loaded.keys(), *loaded]:
                self._set(uid, loaded.get(uid))
            self.sync_count += 1
            self.when_listed()
            self._changed()

    def take(self, event: Json) -> None:
        """One of a watch's."""
        body = event["object"]
        if self._set(body["metadata"]["uid"], None if event["type"] == "DELETED" else self._summarize(body)):
            self._changed()

    def _set(self, uid: str, summary: T | None) -> bool:
        if summary is (before := self._items.get(uid)) or summary == before:
            return False
        if summary is None:
            del self._items[uid]
        else:
            self._items[uid] = summary
        for follower in self._followers:
            follower(uid, before, summary)
        return True

    def _changed(self) -> None:
        for listener in self._listeners:
            listener()
