"""The cache stays true when events come out of order, or when a watch has gone silent."""

import asyncio
import json
from types import SimpleNamespace

from gpuyard.controller.cache.cluster import ClusterCache
from gpuyard.controller.cache.kopf_source import CustomResourceFeed, KopfSource
from gpuyard.kube import kinds
from gpuyard.kube.control_loop import cancel_and_wait
from gpuyard.kube.store import Store


def item(uid, version, **fields):
    metadata = {"name": "a", "uid": uid, "resourceVersion": str(version), "creationTimestamp": "1"}
    return {"metadata": metadata, **fields}


class SilentWatches:
    """A client whose listings show `items` for one kind, and whose watches never bring an event."""

    timeout = 10

    def __init__(self, kind, items):
        self.items = items
        self._path = kind.path()

    async def list_pages(self, path, query, seconds, parse_json=json.loads):
        page = {"metadata": {"resourceVersion": "9"}, "items": self.items if path == self._path else []}
        yield parse_json(json.dumps(page).encode())

    async def watch(self, *_):
        yield None
        await asyncio.Event().wait()


async def start(cache, store, monkeypatch):
    """Run the cache without kopf, and return its task once `store` has been listed."""
    monkeypatch.setattr(KopfSource, "run", lambda _: asyncio.sleep(0))
    listed = asyncio.Event()
    store.on_sync(listed.set)
    running = asyncio.create_task(cache.run())
    async with asyncio.timeout(5):
        await listed.wait()
    return running


def test_a_late_deletion_does_not_remove_a_newer_object_of_that_name():
    store = Store(lambda body: body["metadata"]["uid"])
    feed = CustomResourceFeed(SimpleNamespace(timeout=10), kinds.GPU_DRIVER, [store])
    feed.apply_event(item("new", 8), deleted=False)
    feed.apply_event(item("old", 6), deleted=False)
    feed.apply_event(item("old", 7), deleted=True)
    assert store.get("a") == "new"


def test_a_refresh_shows_the_policy_that_a_silent_watch_has_missed(monkeypatch):
    async def scenario():
        client = SilentWatches(kinds.CLUSTER_POLICY, [item("old", 1)])
        cache = ClusterCache(client, "gpuyard", None)
        policies = cache.objects(kinds.CLUSTER_POLICY)
        running = await start(cache, policies, monkeypatch)
        client.items = [item("new", 2)]
        await cache.refresh_policies()
        await cancel_and_wait([running])
        return policies.get("a")["metadata"]["uid"]

    assert asyncio.run(scenario()) == "new"


def test_a_deeply_nested_claim_does_not_keep_the_claims_from_being_listed(monkeypatch):
    claim = item("claim", 1, spec=json.loads('{"a":' * 300 + "1" + "}" * 300))
    claim["metadata"]["namespace"] = "tenant"

    async def scenario():
        cache = ClusterCache(SilentWatches(kinds.RESOURCE_CLAIM, [claim]), "gpuyard", None)
        await cancel_and_wait([await start(cache, cache.claims, monkeypatch)])
        return cache.claims.has_synced

    assert asyncio.run(scenario())
