"""The labels that people put on PhysicalGPUs outlive those objects."""

import asyncio
from contextlib import suppress
from http import HTTPStatus
from types import SimpleNamespace

import pytest

from gpuyard.api.physicalgpu.names import EXCLUDE_LABEL
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.pci import PciDevice
from gpuyard.kube.errors import ApiError
from gpuyard.kubeletplugin.physicalgpu import custom_labels
from gpuyard.kubeletplugin.physicalgpu.desired import DesiredPhysicalGpu
from gpuyard.kubeletplugin.physicalgpu.publisher import PhysicalGpuPublisher
from gpuyard.kubeletplugin.state import PhysicalGpuLabels, StateStore
from gpuyard.vendors.registry import VENDORS

SLOT, EXCLUDED = "0000:18:00.0", {EXCLUDE_LABEL: "true"}
CARD = Gpu("nvidia", PciDevice(SLOT, 1))


@pytest.mark.parametrize(("vendors", "kept"), [(["intel"], {SLOT: EXCLUDED}), (VENDORS, {})])
def test_labels_go_with_an_emptied_slot_but_not_with_a_vendor_that_is_left_out(tmp_path, vendors, kept):
    path = tmp_path / custom_labels.FILE_NAME

    def run_agent(vendors, cards, entries):
        node = StateStore("node", AgentConfig(vendors))
        labels = custom_labels.CustomLabelStore(path, node, ())
        node.update(gpus={"nvidia": cards, "intel": []}, physical_gpus=entries)
        asyncio.run(labels._save())

    run_agent(VENDORS, [CARD], {SLOT: PhysicalGpuLabels(EXCLUDED)})
    run_agent(vendors, [], {})
    assert custom_labels.load(path, "node", ()) == kept


class Server:
    """It holds at most one PhysicalGPU. As in Kubernetes, an apply creates that unless it names a UID."""

    timeout = 1
    labels = None

    async def find(self, _path):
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
    catalog = PhysicalGpuPublisher(SimpleNamespace(machine=lambda: None), node, server, {}, None)
    part = DesiredPhysicalGpu({"labels": {}, "annotations": {}}, {"pciInfo": {"address": SLOT}})
    owners = [{"kind": "Node", "uid": "old-node"}]
    listed = {"metadata": {"uid": "gone", "labels": EXCLUDED, "ownerReferences": owners}}

    with suppress(ApiError):  # The chore tries again, with a new listing.
        asyncio.run(catalog._apply("name", part, listed))
    asyncio.run(catalog._apply("name", part, None))
    assert server.labels == EXCLUDED
