"""An in-memory API server, and a Context whose cache shows that server's objects with no delay."""

import json
from dataclasses import replace
from types import SimpleNamespace

from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.config import Installation
from gpuyard.controller.consumers import NodeConsumers
from gpuyard.controller.framework.reconciler_set import ReconcilerSet
from gpuyard.controller.framework.status import StatusWriter
from gpuyard.kube import kinds
from gpuyard.kube.consumers import GpuConsumer
from gpuyard.kube.errors import ApiError
from gpuyard.kube.pods import namespaced_name
from tests.controller.clusterpolicy.builders import spec
from tests.samples import SAMPLES

NAMESPACE = "gpuyard"
OWNED = {"ownerReferences": [{"kind": "ReplicaSet", "controller": True}]}


def merge_patch(old, change):
    if not isinstance(change, dict):
        return change
    old = old or {}
    new = old | {key: merge_patch(old.get(key), value) for key, value in change.items()}
    return {key: value for key, value in new.items() if value is not None}


def sample(plural, name="it", **fields):
    """Return the stored sample of a custom resource, with further fields in its spec."""
    item = json.loads((SAMPLES / f"resources/{plural}.json").read_text())
    item["metadata"] |= {
        "name": name,
        "uid": name,
        "creationTimestamp": "1",
        "generation": 1,
        "resourceVersion": "1",
    }
    item["spec"] = item.get("spec", {}) | fields
    item.pop("status", None)
    return item


def physical_gpu(driver="nvidia", os="ubuntu 24.04", faults=(), **gpu_fields):
    """Return the only GPU of the node `node`, which is bound to the kernel driver `driver`."""
    body = json.loads((SAMPLES / "resources/physicalgpus.json").read_text())
    body["metadata"]["generation"] = 1
    body["status"]["driverBinding"]["driver"] = driver
    body["status"]["nodeInfo"] |= {"os": os, "gpuCount": 1}
    body["status"]["faults"] = [{"kind": kind} for kind in faults]
    # The sample's GPU is in use, and a test's is idle unless the test gives it a pod.
    body["status"]["conditions"] = [
        entry for entry in body["status"]["conditions"] if entry["type"] != "InUse"
    ]
    view = PhysicalGpuView.from_object(body)
    return replace(view, node="node", gpu=replace(view.gpu, host_driver=False, **gpu_fields))


def pod(name, *volumes, **metadata):
    metadata = {"namespace": "default", "name": name, "uid": name} | metadata
    return {"metadata": metadata, "spec": {"volumes": list(volumes)}}


class FakeApi:
    """Stands in for the client. Of the selectors it knows only a pod's label `key=value`."""

    timeout = 1

    def __init__(self):
        self.objects = {}
        self.pods = []
        """The pods of the node, which an eviction does not remove."""
        self.evicted = []
        self.created = []
        self.deleted = []
        self.patched = []
        self.refused_name = None
        """A create fails if the object's name contains this."""

    def add(self, kind, item):
        self.objects[kind.path(item["metadata"].get("namespace"), item["metadata"]["name"])] = item

    def set_all(self, kind, items):
        for item in self.of_kind(kind):
            del self.objects[kind.path(item["metadata"].get("namespace"), item["metadata"]["name"])]
        for item in items:
            self.add(kind, item)

    def of_kind(self, kind):
        return [item for path, item in self.objects.items() if path.split("/")[-2] == kind.plural]

    async def get_or_none(self, path):
        return self.objects.get(path)

    async def list_or_none(self, path, query=None):
        if path != kinds.POD.path():
            return [item for key, item in self.objects.items() if key.startswith(f"{path}/")]
        key, _, value = query.get("labelSelector", "").partition("=")
        return [item for item in self.pods if not key or item["metadata"].get("labels", {}).get(key) == value]

    async def create(self, path, body, *, dry_run=False):
        name = body["metadata"]["name"]
        if path.endswith("/eviction"):
            self.evicted.append(name)
            return body
        if self.refused_name and self.refused_name in name:
            raise ApiError(403, "a webhook has refused it")
        self.created.append(body)
        return await self.replace(
            f"{path}/{name}",
            merge_patch(body, {"metadata": {"uid": name, "resourceVersion": "1", "creationTimestamp": "1"}}),
        )

    async def patch(self, path, change):
        self.patched.append(change)
        path = path.removesuffix("/status")
        return await self.replace(path, merge_patch(self.objects[path], change))

    async def replace(self, path, body):
        self.objects[path] = body
        return body

    async def delete(self, path, _):
        self.deleted.append(path.rpartition("/")[2])
        self.objects.pop(path, None)


class FakeStore:
    has_synced = True

    def __init__(self, read):
        self.values = lambda: list(read())

    @property
    def size(self):
        return len(self.values())

    def get(self, name):
        return next((item for item in self.values() if item["metadata"]["name"] == name), None)

    def on_change(self, handler):
        """A test calls `reconcile` itself."""


class FakeContext:
    """A test changes `api`, `gpus`, `driver_pods`, `runtime_pods`, `gpu_pods` and `cache.policy`."""

    def __init__(self, api=None, **policy):
        self.api = self.client = api or FakeApi()
        self.installation = Installation(NAMESPACE, "image")
        self.gpus = []
        self.driver_pods = []
        self.runtime_pods = []
        self.gpu_pods = []
        self.warnings = []
        self.cache = SimpleNamespace(
            policy=SimpleNamespace(
                spec=spec(**policy), terminating=False, has_synced=True, on_change=_ignore
            ),
            nodes=FakeStore(lambda: map(NodeView.from_object, self.api.of_kind(kinds.NODE))),
            physical_gpus=FakeStore(lambda: self.gpus),
            driver_pods=FakeStore(lambda: self.driver_pods),
            runtime_pods=FakeStore(lambda: self.runtime_pods),
            claims=FakeStore(list),
            claimed_gpus=(),
            objects=lambda kind: FakeStore(lambda: self.api.of_kind(kind)),
            on_spec_change=_ignore,
            record_write=_ignore,
            record_deletion=_ignore,
        )
        self.status = StatusWriter(self.api, self.cache)
        self.events = SimpleNamespace(
            normal=_ignore,
            queue_warning_once=_ignore,
            warning=lambda reason, message, _: self.warnings.append((reason, message)),
        )
        self.consumers = SimpleNamespace(on_node=self._consumers_on_node)
        self.reconcilers = ReconcilerSet()
        self.instances = {}

    def get(self, factory):
        if factory not in self.instances:
            self.instances[factory] = factory(self)
        return self.instances[factory]

    def add_node(self, name="node", labels=None, **status):
        status = {"conditions": [{"type": "Ready", "status": "True"}], **status}
        metadata = {"name": name, "resourceVersion": "0", "labels": labels or {}}
        node = {"metadata": metadata, "spec": {}, "status": status}
        self.api.add(kinds.NODE, node)
        return node

    def node(self, name="node"):
        return self.api.objects[kinds.NODE.path(name=name)]

    def add_gpu_pods(self, *pods):
        self.gpu_pods += pods
        self.api.pods += pods

    async def _consumers_on_node(self, node, *_, **__):
        return NodeConsumers(
            [GpuConsumer(namespaced_name(item), node, pod=item) for item in self.gpu_pods], None
        )


def _ignore(*_):
    pass
