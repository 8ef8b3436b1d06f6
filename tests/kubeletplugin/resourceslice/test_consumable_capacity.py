"""Consumable capacity, which the sandbox's scheduler cannot be trusted with."""

import asyncio
import json
from contextlib import aclosing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from e2e.sandbox.names import GPU, NVIDIA, SLOTS
from gpuyard.allocator.device import Device
from gpuyard.allocator.requests import DeviceRequest, PodRequests
from gpuyard.allocator.search import Search
from gpuyard.allocator.snapshot import Snapshot
from gpuyard.api.modes import Mode
from gpuyard.domain import resourceslices
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import Gpu, Sharing
from gpuyard.domain.partitions.layouts import Layout
from gpuyard.domain.pci import PciDevice
from gpuyard.kube.client import Client
from gpuyard.kube.credentials import ClientConfig
from gpuyard.kubeletplugin.allocatable.devices import allocatable_devices
from gpuyard.kubeletplugin.allocations import PreparedClaim, PreparedDevice
from gpuyard.kubeletplugin.deviceconfig.request import device_request
from gpuyard.kubeletplugin.resourceclaim import AllocationResult
from gpuyard.kubeletplugin.resourceslice.feature_probe import ALL_FEATURES, FeatureProbe
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors.registry import vendor_profiles
from tests.support.http_servers import Responder

T4 = Gpu("nvidia", PciDevice(SLOTS[0], 0x10DE), memory_mib=16384)
BY_COUNT = Sharing(shares=4)
BY_MEMORY = Sharing(memory_mib=4096)
PROFILE = vendor_profiles()["nvidia"]


@pytest.mark.parametrize(
    ("sharing", "taken", "asked", "most"),
    [
        (BY_COUNT, {"shares": "1", "memory": "0"}, {}, 3),
        (BY_COUNT, {"shares": "3", "memory": "0"}, {"shares": "2"}, 0),
        (BY_MEMORY, {"memory": "2Gi"}, {}, 3),
        (BY_MEMORY, {"memory": "2Gi"}, {"memory": "7Gi"}, 2),
        (BY_MEMORY, {"memory": "2Gi"}, {"memory": str(7 * 2**30 + 1)}, 1),
        (BY_MEMORY, {"memory": "2Gi"}, {"shares": "1"}, 0),
    ],
)
def test_only_what_is_left_of_a_shared_gpu_can_be_allocated(sharing, taken, asked, most):
    (item,) = resourceslices.build_slices("node", PROFILE, [replace(T4, sharing=sharing)])
    device = Device(NVIDIA, "node", "node", *item["spec"]["devices"])
    snapshot = Snapshot({}, {})
    snapshot.add(device)
    snapshot.mark_allocated(device, taken)
    request = DeviceRequest("claim", "gpu", NVIDIA, lambda _: True, capacity=asked)
    search = Search(snapshot, PodRequests([[request]]))
    assert search.max_allocatable(request, "node") == most
    assert search.fits("node") == bool(most)


@pytest.mark.parametrize(
    ("sharing", "taken", "portion"),
    [
        (BY_COUNT, {"shares": "1", "memory": "0"}, 0.25),
        (BY_COUNT, {"shares": "3", "memory": "0"}, 0.75),
        (BY_MEMORY, {"memory": "2Gi"}, 0.125),
    ],
)
def test_a_claim_is_billed_for_the_capacity_that_it_consumes(sharing, taken, portion):
    result = AllocationResult("gpu", GPU[0], False, True, None, (), taken)
    assert device_request(PROFILE, result, T4, sharing).device.portion == portion


def published(server, prepared=(), sharing=BY_COUNT, gpu_count=1):
    """Return each slice's device names, from an API server of that version which keeps every field."""
    gpus = [replace(T4, pci=PciDevice(slot, 0x10DE)) for slot in SLOTS[:gpu_count]]
    group = {"shares": sharing.shares} if sharing.shares else {"memoryMiB": sharing.memory_mib}
    state = NodeState(
        AgentConfig(vendors=["nvidia"]),
        mode=Mode.DRA,
        is_leader=True,
        cordons=(),
        layouts=[Layout("layout", 1, "", {}, [{"sharing": group}])],
        classes=(),
        physical_gpus={},
        external_allocations=(),
        gpus={"nvidia": gpus},
        claims=[
            PreparedClaim(NVIDIA, f"uid-{n}", None, None, (device,)) for n, device in enumerate(prepared)
        ],
    )

    return [[device["name"] for device in item["spec"]["devices"]] for item in slices_of(state, server)]


def slices_of(state, server):
    """Return the slices that an agent in that state publishes to an API server of that version."""

    def answer(method, path, headers, body):
        return 200, {}, json.dumps({"gitVersion": server}).encode() if path == "/version" else body

    async def load():
        return ClientConfig(host=f"http://127.0.0.1:{responder.server_port}")

    async def compose():
        async with aclosing(await Client.from_loader(load, 30)) as client:
            node = SimpleNamespace(name="node", state=state)
            warnings = SimpleNamespace(set=lambda *_: None)
            probe = FeatureProbe(node, client, warnings)
            devices = allocatable_devices(state, PROFILE, Mode.DRA, ALL_FEATURES, tainted=True)
            return await probe.supported_slices(PROFILE, devices)

    with Responder(answer) as responder:
        items, _ = asyncio.run(compose())
    return items


def replicas(*numbers):
    return [f"{GPU[0]}-share-{number}" for number in numbers]


def amount(portion):
    return PreparedDevice(GPU[0], shared=True, portion=portion)


@pytest.mark.parametrize(
    ("server", "prepared", "sharing", "advertised"),
    [
        ("v1.34.9-eks-1", [], BY_COUNT, replicas(0, 1, 2, 3)),
        ("v1.35.0+k3s1", [], BY_COUNT, [GPU[0]]),
        ("v1.35.0", [amount(0.25)], BY_COUNT, [GPU[0]]),
        ("v1.35.0", [PreparedDevice(*replicas(2))], BY_COUNT, replicas(0, 1, 2, 3)),
        ("v1.34.3", [amount(0.25), amount(0.25), PreparedDevice(*replicas(3))], BY_COUNT, replicas(0, 3)),
        ("v1.34.3", [amount(0.3)], BY_MEMORY, replicas(0, 1)),
        ("v1.34.3", [amount(None)], BY_COUNT, []),
        ("v1.34.3", [PreparedDevice(GPU[0])], BY_COUNT, []),
    ],
)
def test_the_form_follows_the_schedulers_version_without_giving_a_share_twice(
    server, prepared, sharing, advertised
):
    assert [name for names in published(server, prepared, sharing) for name in names] == advertised


def test_no_slice_has_fewer_replicas_than_one_request_may_ask_for():
    assert list(map(len, published("v1.34.3", sharing=Sharing(shares=33), gpu_count=2))) == [33, 33]


@pytest.mark.parametrize(
    ("other", "conflicts"),
    [(amount(0.5), False), (PreparedDevice(*replicas(0)), False), (PreparedDevice(GPU[0]), True)],
)
def test_an_amount_of_a_gpu_is_prepared_only_beside_other_shares_of_it(other, conflicts):
    assert amount(0.25).conflicts_with(other) == conflicts
    assert other.conflicts_with(amount(0.25)) == conflicts
