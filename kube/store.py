"""An in-memory copy of one collection, which keeps a small view of each object and not the whole object."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Generic, TypeVar

from gpuyard.kube.objects import ObjectT

ViewT = TypeVar("ViewT")
IndexKeyT = TypeVar("IndexKeyT", bound=Hashable)
_Key = tuple[str | None, str]


class Store(Generic[ObjectT, ViewT]):
    """An informer fills the store. Handlers run only when a view changes, so other fields cost no work."""

    def __init__(self, make_view: Callable[[ObjectT], ViewT | None], *on_change: Callable[[], None]) -> None:
        """`make_view` returns what is kept of an object, or None to leave the object out."""
        self.sync_count = 0
        """The number of complete listings so far."""
        self._make_view = make_view
        self._change_handlers = list(on_change)
        self._sync_handlers: list[Callable[[], None]] = []
        self._update_handlers: list[Callable[[_Key, ViewT | None, ViewT | None], None]] = []
        self._views: dict[_Key, ViewT] = {}
        self._listed: dict[_Key, ViewT] = {}
        self._last_seen_version = 0
        self._unseen_writes: dict[_Key, int] = {}

    @property
    def has_synced(self) -> bool:
        """Until the first listing, an object that the store lacks may still exist."""
        return self.sync_count > 0

    @property
    def size(self) -> int:
        return len(self._views)

    def get(self, name: str, namespace: str | None = None) -> ViewT | None:
        return self._views.get((namespace, name))

    def values(self) -> list[ViewT]:
        return list(self._views.values())

    def on_change(self, handler: Callable[[], None]) -> None:
        """Call `handler` after each listing, and whenever a view is added, changed or removed."""
        self._change_handlers.append(handler)

    def on_sync(self, handler: Callable[[], None]) -> None:
        """Call `handler` after each listing."""
        self._sync_handlers.append(handler)

    def on_view(self, handler: Callable[[ViewT], object]) -> None:
        """Call `handler` with the old and the new view of each object that changes."""

        def call_handler(_: _Key, old: ViewT | None, new: ViewT | None) -> None:
            for view in (old, new):
                if view is not None:
                    handler(view)

        self._update_handlers.append(call_handler)

    def add_index(
        self,
        index_keys: Callable[[ViewT], Iterable[IndexKeyT]],
        on_membership_change: Callable[[IndexKeyT], None] | None = None,
    ) -> Mapping[IndexKeyT, Mapping[_Key, ViewT]]:
        """Return the views grouped by key. The mapping stays current, so no change costs a full scan."""
        index: dict[IndexKeyT, dict[_Key, ViewT]] = {}

        def update_index(key: _Key, old: ViewT | None, new: ViewT | None) -> None:
            old_keys = set() if old is None else set(index_keys(old))
            new_keys = set() if new is None else set(index_keys(new))
            for index_key in old_keys - new_keys:
                del index[index_key][key]
                if not index[index_key]:
                    del index[index_key]
            if new is not None:
                for index_key in new_keys:
                    index.setdefault(index_key, {})[key] = new
            if on_membership_change:
                for index_key in old_keys ^ new_keys:
                    on_membership_change(index_key)

        for key, view in self._views.items():
            update_index(key, None, view)
        self._update_handlers.append(update_index)
        return index

    def record_write(self, written: ObjectT) -> None:
        """Show the server's answer to our own write at once, and ignore older events for that object.

        A reader then never repeats a write because the watch lags. The object must be one that the
        informer's selectors match.
        """
        key = _key(written)
        version = _version(written)
        if version > max(self._last_seen_version, self._unseen_writes.get(key, 0)):
            self._unseen_writes[key] = version
            self._update(key, self._make_view(written))

    def record_deletion(self, item: ObjectT) -> None:
        """Drop an object that we have deleted, and ignore its events up to the version that we deleted."""
        key = _key(item)
        self._unseen_writes[key] = _version(item) + 1
        self._update(key, None)

    def apply_event(self, item: ObjectT, *, deleted: bool) -> None:
        key = _key(item)
        version = _version(item)
        # kopf keeps the order of one object's events, but not the order between objects.
        self._last_seen_version = max(self._last_seen_version, version)
        if version < self._unseen_writes.get(key, 0):
            return
        self._unseen_writes.pop(key, None)
        self._update(key, None if deleted else self._make_view(item))

    def begin_listing(self) -> None:
        # A listing includes every earlier write. Versions may also have gone back, if etcd was restored.
        self._listed = {}
        self._unseen_writes = {}
        self._last_seen_version = 0

    def add_page(self, items: Iterable[ObjectT]) -> None:
        for item in items:
            view = self._make_view(item)
            if view is not None:
                key = _key(item)
                # Sharing an unchanged view keeps a second listing from doubling the memory in use.
                old = self._views.get(key)
                self._listed[key] = old if old is not None and old == view else view

    def finish_listing(self, resource_version: int) -> None:
        """Replace the contents with the pages that were added. Objects that no page had are removed."""
        listed = self._listed
        self._listed = {}
        self._last_seen_version = resource_version
        self._unseen_writes = {
            key: version for key, version in self._unseen_writes.items() if version > resource_version
        }
        for key in [*(self._views.keys() - listed.keys()), *listed]:
            if key not in self._unseen_writes:
                self._set(key, listed.get(key))
        self.sync_count += 1
        for handler in (*self._sync_handlers, *self._change_handlers):
            handler()

    def _update(self, key: _Key, view: ViewT | None) -> None:
        if self._set(key, view):
            for handler in self._change_handlers:
                handler()

    def _set(self, key: _Key, view: ViewT | None) -> bool:
        """Return whether the view changed."""
        old = self._views.get(key)
        if view is old or view == old:
            return False
        if view is None:
            del self._views[key]
        else:
            self._views[key] = view
        for handler in self._update_handlers:
            handler(key, old, view)
        return True


def _key(item: ObjectT) -> _Key:
    return item["metadata"].get("namespace"), item["metadata"]["name"]


def _version(item: ObjectT) -> int:
    # Within one kind, resource versions are decimal numbers that grow (KEP-5504).
    return int(item["metadata"]["resourceVersion"])
