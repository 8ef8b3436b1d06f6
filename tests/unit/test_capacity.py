"""Consumable capacity, which the sandbox's scheduler cannot be trusted with."""

from dataclasses import replace

import pytest

from gpuyard.api.gpu import Gpu, PciDevice, Sharing
from gpuyard.cli.kubectl.scheduling.demand import Demand, Need
from gpuyard.cli.kubectl.scheduling.devices import Device
from gpuyard.cli.kubectl.scheduling.search import Search
from gpuyard.cli.kubectl.scheduling.stock import Stock
from gpuyard.kubeletplugin import slices
from gpuyard.kubeletplugin.claims import Result
from gpuyard.kubeletplugin.fitting.wishes import wish
from gpuyard.vendors.registry import dialects
from tests.names import GPU, NVIDIA, SLOTS

CARD = Gpu("nvidia", PciDevice(SLOTS[0], 0x10DE), memory_mib=16384)
BY_COUNT, BY_MEMORY = Sharing(shares=4), Sharing(memory_mib=4096)


@pytest.mark.parametrize(
    ("sharing", "taken", "asked", "most", "portion"),
    [
        (BY_COUNT, {"shares": "1", "memory": "0"}, {}, 3, 0.25),
        (BY_COUNT, {"shares": "3", "memory": "0"}, {"shares": "2"}, 0, 0.75),
        (BY_MEMORY, {"memory": "2Gi"}, {}, 3, 0.125),
        (BY_MEMORY, {"memory": "2Gi"}, {"memory": "7Gi"}, 2, 0.125),
        (BY_MEMORY, {"memory": "2Gi"}, {"memory": str(7 * 2**30 + 1)}, 1, 0.125),
        (BY_MEMORY, {"memory": "2Gi"}, {"shares": "1"}, 0, 0.125),
    ],
)
def test_what_is_left_of_a_shared_gpu_and_what_a_claim_is_billed(sharing, taken, asked, most, portion):
    (item,) = slices.desired("node", dialect := dialects()["nvidia"], [replace(CARD, sharing=sharing)])
    (stock := Stock({}, {})).add(device := Device(NVIDIA, "node", "node", *item["spec"]["devices"]))
    stock.take(device, taken)
    search = Search(stock, Demand([[need := Need("claim", "gpu", NVIDIA, lambda _: True, capacity=asked)]]))
    assert (search.most(need, "node"), search.fits("node")) == (most, bool(most))
    assert (
        wish(dialect, Result("gpu", GPU[0], False, True, None, (), taken), CARD, sharing).device.portion
        == portion
    )
