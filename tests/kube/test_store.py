import pytest

from gpuyard.kube.store import Store


def item(name, version, colour="red"):
    return {"metadata": {"name": name, "resourceVersion": str(version)}, "colour": colour}


def relist(store, version, *items):
    store.begin_listing()
    store.add_page(items)
    store.finish_listing(version)


@pytest.fixture
def store():
    store = Store(lambda body: body["colour"])
    relist(store, 10, item("a", 5))
    return store


def test_a_store_is_not_synced_before_its_last_page():
    store = Store(lambda body: body["colour"])
    store.begin_listing()
    store.add_page([item("a", 1)])
    assert not store.has_synced
    assert store.get("a") is None


def test_a_listing_removes_what_was_deleted_while_nobody_watched(store):
    relist(store, 20, item("b", 15))
    assert store.get("a") is None
    assert store.get("b") == "red"


def test_a_change_outside_the_view_calls_no_handler(store):
    calls = []
    store.on_change(lambda: calls.append(store.get("a")))
    store.apply_event(item("a", 11), deleted=False)
    store.apply_event(item("a", 12, "blue"), deleted=False)
    assert calls == ["blue"]


def test_an_index_follows_its_objects(store):
    by_colour = store.add_index(lambda colour: [colour])
    assert list(by_colour) == ["red"]
    store.apply_event(item("a", 11, "blue"), deleted=False)
    assert list(by_colour) == ["blue"]
    store.apply_event(item("a", 12, "blue"), deleted=True)
    assert not by_colour


def test_an_older_event_does_not_undo_our_write(store):
    store.record_write(item("a", 12, "blue"))
    store.apply_event(item("a", 11, "green"), deleted=False)
    assert store.get("a") == "blue"


def test_a_newer_event_replaces_our_write(store):
    store.record_write(item("a", 12, "blue"))
    store.apply_event(item("a", 13, "green"), deleted=False)
    assert store.get("a") == "green"


def test_a_late_answer_does_not_bring_a_deleted_object_back(store):
    store.apply_event(item("a", 13), deleted=True)
    store.record_write(item("a", 12, "blue"))
    assert store.get("a") is None


def test_a_write_during_a_listing_outlives_that_listing(store):
    store.begin_listing()
    store.add_page([item("a", 5)])
    store.record_write(item("a", 21, "blue"))
    store.finish_listing(20)
    assert store.get("a") == "blue"


def test_a_listing_after_a_restore_of_etcd_replaces_our_write(store):
    store.record_write(item("a", 12, "blue"))
    relist(store, 3, item("a", 2, "green"))
    assert store.get("a") == "green"


def test_the_event_of_our_last_write_does_not_undo_our_deletion(store):
    store.record_write(item("a", 12, "blue"))
    store.record_deletion(item("a", 12, "blue"))
    store.apply_event(item("a", 12, "blue"), deleted=False)
    assert store.get("a") is None


def test_an_object_that_a_finalizer_keeps_returns_after_our_deletion(store):
    store.record_deletion(item("a", 5))
    store.apply_event(item("a", 11, "blue"), deleted=False)
    assert store.get("a") == "blue"
