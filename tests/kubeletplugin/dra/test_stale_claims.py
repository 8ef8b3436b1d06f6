"""When a prepared claim counts as stale, and which devices it then keeps from being advertised."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from e2e.sandbox.names import GPU, NVIDIA
from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import Mode
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.kubeletplugin.allocatable.devices import allocatable_devices
from gpuyard.kubeletplugin.allocations import KubeletUsage, PreparedClaim, PreparedDevice
from gpuyard.kubeletplugin.dra.stale_claims import StaleClaimDetector
from gpuyard.kubeletplugin.events import summary
from gpuyard.kubeletplugin.state import NodeState, StateStore
from gpuyard.vendors.registry import vendor_profiles
from tests.vendors.nvidia.profile.test_xids import CARD, NAMES

CLAIM = PreparedClaim(NVIDIA, "uid", "tenant", "claim", (PreparedDevice(GPU[0]),))
PROFILE = vendor_profiles()["nvidia"]


def state_with_stale_claim(device):
    return NodeState(
        AgentConfig(["nvidia"]),
        Mode.DRA,
        {"nvidia": [CARD]},
        cordons=(),
        layouts=(),
        classes=(),
        physical_gpus={},
        external_allocations=(),
        claims=[replace(CLAIM, devices=(device,))],
        stale_claims=frozenset([CLAIM.key]),
    )


stale_devices = pytest.mark.parametrize(
    ("device", "left"),
    [
        (PreparedDevice(NAMES[0]), NAMES[1:]),
        (PreparedDevice(GPU[0]), []),
        (PreparedDevice(NAMES[0], admin=True), NAMES),
    ],
)


@stale_devices
def test_only_what_a_prepare_would_refuse_is_withheld(device, left):
    devices = allocatable_devices(state_with_stale_claim(device), PROFILE, Mode.DRA)
    assert list(map(PROFILE.device_name, devices)) == left


@stale_devices
def test_the_summary_reports_a_withheld_gpu_without_naming_the_tenant(device, left):
    text = "\n".join(summary(state_with_stale_claim(device), PROFILE))
    assert ("is withheld" in text) == (left != NAMES)
    assert "tenant" not in text


def allocated(device, uid="uid", node="node"):
    result = {"request": "gpu", "driver": NVIDIA, "pool": node, "device": device}
    return {"metadata": {"uid": uid}, "status": {"allocation": {"devices": {"results": [result]}}}}


def staleness_after_three_checks(listed_by_kubelet, api_answers):
    """Each answer must be asked for exactly once."""
    store = StateStore("node", AgentConfig(["nvidia"]))
    unused_answers = list(api_answers)

    async def get_or_none(_path):
        answer = unused_answers.pop(0)
        if isinstance(answer, GpuyardError):
            raise answer
        return answer

    async def refresh_claims():
        store.update(claims=[CLAIM])

    async def run_checks():
        store.update(usage=KubeletUsage(claims=frozenset(listed_by_kubelet)))
        client = SimpleNamespace(get_or_none=get_or_none, timeout=1)
        loop = StaleClaimDetector(store, client, refresh_claims, 600).loop
        assert store.state.stale_claims is None
        staleness = []
        async with asyncio.TaskGroup() as group:
            running = group.create_task(loop.run())
            for _ in range(3):
                await loop.run_and_wait()
                staleness.append(bool(store.state.stale_claims))
            running.cancel()
        return staleness

    staleness = asyncio.run(run_checks())
    assert unused_answers == []
    return staleness


def test_a_claim_that_the_kubelet_lists_is_not_even_fetched():
    assert staleness_after_three_checks([CLAIM.key], []) == [False, False, False]


def test_an_unlisted_claim_is_stale_only_while_it_is_not_allocated():
    answers = [allocated(GPU[0]), {"metadata": {"uid": "uid"}}, allocated(GPU[0])]
    assert staleness_after_three_checks([], answers) == [False, True, False]


def test_an_unlisted_claim_that_is_allocated_differently_is_stale():
    answers = [allocated(GPU[1]), allocated(GPU[0], "new"), allocated(GPU[0], node="other")]
    assert staleness_after_three_checks([], answers) == [True, True, True]


def test_a_claim_keeps_its_staleness_while_the_api_server_fails():
    answers = [GpuyardError("no answer"), None, GpuyardError("no answer")]
    assert staleness_after_three_checks([], answers) == [False, True, True]
