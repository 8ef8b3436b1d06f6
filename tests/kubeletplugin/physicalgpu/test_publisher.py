"""The publisher of PhysicalGPUs, in races that a real API server cannot be made to show."""

import asyncio
from contextlib import suppress
from http import HTTPStatus
from types import SimpleNamespace

from gpuyard.api.physicalgpu.names import EXCLUDE_LABEL, object_name
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import OFF_BUS, Gpu
from gpuyard.domain.pci import PciDevice
from gpuyard.kube.errors import ApiError
from gpuyard.kubeletplugin.physicalgpu.desired import DesiredPhysicalGpu
from gpuyard.kubeletplugin.physicalgpu.publisher import PhysicalGpuPublisher
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.vendors.registry import VENDORS

SLOT, EXCLUDED = "0000:18:00.0", {EXCLUDE_LABEL: "true"}


class Server:
    """It holds at most one PhysicalGPU. As in Kubernetes, an apply creates that unless it names a UID."""

    timeout = 1
    labels = None

    async def get_or_none(self, _path):
        return {"metadata": {"uid": "new-node"}}

    async def create(self, _path, body):
        if self.labels is not None:
            raise ApiError(HTTPStatus.CONFLICT, "it already exists")
        self.labels = body["metadata"]["labels"]

    async def apply(self, path, body, _manager):
        if self.labels is None and path.endswith("/status"):
            raise ApiError(HTTPStatus.NOT_FOUND, "it was not found")
        if self.labels is None and "uid" in body["metadata"]:
            raise ApiError(HTTPStatus.CONFLICT, "no object has that UID")
        self.labels = (self.labels or {}) | body["metadata"].get("labels", {})


def test_an_object_that_goes_with_its_old_node_just_after_the_listing_comes_back_with_its_labels():
    node, server = StateStore("node", AgentConfig(VENDORS)), Server()
    node.update(uid="new-node", custom_labels={SLOT: EXCLUDED})
    publisher = PhysicalGpuPublisher(SimpleNamespace(machine=lambda: None), node, server, {}, None)
    desired = DesiredPhysicalGpu({"labels": {}, "annotations": {}}, {"pciInfo": {"address": SLOT}})
    owners = [{"kind": "Node", "uid": "old-node"}]
    listed = {"metadata": {"uid": "gone", "labels": EXCLUDED, "ownerReferences": owners}}

    with suppress(ApiError):  # The control loop tries again, with a new listing.
        asyncio.run(publisher._apply("name", desired, listed))
    asyncio.run(publisher._apply("name", desired, None))
    assert server.labels == EXCLUDED


def test_a_lost_gpu_is_not_forgotten_when_its_object_goes_with_the_crd():
    async def forgotten_slots():
        forgotten = []
        hardware = SimpleNamespace(profile=SimpleNamespace(vendor="nvidia"), forget=forgotten.append)
        node = StateStore("node", AgentConfig())
        node.update(gpus={"nvidia": [Gpu("nvidia", PciDevice(SLOT, 0x10DE, None), problem=OFF_BUS)]})
        host = SimpleNamespace(machine=lambda: None)
        publisher = PhysicalGpuPublisher(host, node, Server(), {"driver": hardware}, None)
        owners = [{"kind": "Node", "uid": "new-node"}]
        publisher._last_seen = {object_name("node", SLOT): {"metadata": {"ownerReferences": owners}}}

        publisher.informer.served = False
        await publisher._reconcile()
        await publisher._forget_emptied_slots({})  # This is the first listing once the CRD is back.
        return forgotten

    assert asyncio.run(forgotten_slots()) == []
