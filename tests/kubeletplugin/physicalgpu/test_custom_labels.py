"""The labels that people put on PhysicalGPUs outlive those objects."""

import asyncio

import pytest

from gpuyard.api.physicalgpu.names import EXCLUDE_LABEL
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.pci import PciDevice
from gpuyard.kubeletplugin.physicalgpu import custom_labels
from gpuyard.kubeletplugin.state import PhysicalGpuLabels, StateStore
from gpuyard.vendors.registry import VENDORS

SLOT, EXCLUDED = "0000:18:00.0", {EXCLUDE_LABEL: "true"}
GPU = Gpu("nvidia", PciDevice(SLOT, 1))


@pytest.mark.parametrize(("vendors", "kept"), [(["intel"], {SLOT: EXCLUDED}), (VENDORS, {})])
def test_labels_go_with_an_emptied_slot_but_not_with_a_vendor_that_is_left_out(tmp_path, vendors, kept):
    path = tmp_path / custom_labels.FILE_NAME

    def run_agent(vendors, gpus, physical_gpus):
        node = StateStore("node", AgentConfig(vendors))
        labels = custom_labels.CustomLabelStore(path, node, ())
        node.update(gpus={"nvidia": gpus, "intel": []}, physical_gpus=physical_gpus)
        asyncio.run(labels._save())

    run_agent(VENDORS, [GPU], {SLOT: PhysicalGpuLabels(EXCLUDED)})
    run_agent(vendors, [], {})
    assert custom_labels.load(path, "node", ()) == kept
