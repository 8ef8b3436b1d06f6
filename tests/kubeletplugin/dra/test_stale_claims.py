"""What a claim keeps from being offered once it is prepared and no longer allocated."""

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

HOLD = PreparedClaim(NVIDIA, "uid", "tenant", "claim", (PreparedDevice(GPU[0]),))


@pytest.mark.parametrize(
    ("device", "left"),
    [
        (PreparedDevice(NAMES[0]), NAMES[1:]),
        (PreparedDevice(GPU[0]), []),
        (PreparedDevice(NAMES[0], admin=True), NAMES),
    ],
)
def test_only_what_a_prepare_would_refuse_is_withheld_and_no_tenant_is_named(device, left):
    known = {"cordons": (), "layouts": (), "classes": (), "entries": {}, "foreign": ()}
    held = {"claims": [replace(HOLD, devices=(device,))], "stale_claims": frozenset([HOLD.key])}
    state = NodeState(AgentConfig(["nvidia"]), Mode.DRA, {"nvidia": [CARD]}, **known, **held)
    nvidia = vendor_profiles()["nvidia"]
    assert list(map(nvidia.device_name, allocatable_devices(state, nvidia, Mode.DRA))) == left
    said = "\n".join(summary(state, nvidia))
    assert ("is withheld" in said, "tenant" in said) == (left != NAMES, False)


def allocated(device, uid="uid", node="node"):
    result = {"request": "gpu", "driver": NVIDIA, "pool": node, "device": device}
    return {"metadata": {"uid": uid}, "status": {"allocation": {"devices": {"results": [result]}}}}


@pytest.mark.parametrize(
    ("listed", "answers", "stale"),
    [
        (True, [], []),
        (False, [allocated(GPU[0]), {"metadata": {"uid": "uid"}}, allocated(GPU[0])], [False, True, False]),
        (False, [allocated(GPU[1]), allocated(GPU[0], "new"), allocated(GPU[0], node="other")], [True] * 3),
        (False, [GpuyardError("no answer"), None, GpuyardError("no answer")], [False, True, True]),
    ],
)
def test_a_claim_is_stale_while_the_kubelet_does_not_list_it_and_it_is_not_allocated_here(
    listed, answers, stale
):
    asked, node = [], StateStore("node", AgentConfig(["nvidia"]))

    async def find(path):
        asked.append(path)
        if isinstance(answer := answers[len(asked) - 1], GpuyardError):
            raise answer
        return answer

    async def holds():
        node.update(claims=[HOLD])

    async def verdicts():
        node.update(usage=KubeletUsage(claims=frozenset([HOLD.key] * listed)))
        chore, found = StaleClaimDetector(node, SimpleNamespace(find=find, timeout=1), holds, 600).loop, []
        assert node.state.stale_claims is None
        running = asyncio.create_task(chore.run())
        for _ in range(3):
            await chore.run_and_wait()
            found.append(bool(node.state.stale_claims))
        running.cancel()
        return found

    assert (asyncio.run(verdicts()), len(asked)) == (stale or [False] * 3, len(answers))
