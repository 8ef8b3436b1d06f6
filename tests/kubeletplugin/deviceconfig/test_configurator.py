"""Prepares and unprepares claims for MIG instances on the simulated driver, and crashes at random lines."""

import shutil
import sys
from contextlib import suppress
from itertools import combinations
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from e2e.sandbox.names import GPU, NVIDIA, SLOTS
from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import Mode
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.partitions import names
from gpuyard.kubeletplugin.allocations import PreparedClaim
from gpuyard.kubeletplugin.checkpoint.claim_store import ClaimStore
from gpuyard.kubeletplugin.deviceconfig.configurator import DeviceConfigurator
from gpuyard.kubeletplugin.deviceconfig.request import device_request
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.resourceclaim import AllocationResult
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.simulator.partitions import read_mig
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.registry import vendor_profiles

PARTS = ("1g10gb-19-0-0", "1g10gb-19-6-6", "2g20gb-14-0-1", "3g40gb-9-0-3", "3g40gb-9-4-7", "7g80gb-0-0-7")
DEVICES = [GPU[0], *(f"{GPU[0]}-mig-{part}" for part in PARTS)]
NO_RESOURCES = 23
"""NVML_ERROR_INSUFFICIENT_RESOURCES"""


class Crash(BaseException):
    pass


class Agent:
    """A restart loses everything but the backend, whose NVML process is slow to start."""

    def __init__(self, host, folder, backend):
        self.store = StateStore("node", AgentConfig(["nvidia"], mig_on_demand=True))
        self.store.update(mode=Mode.DRA)
        node_settings = SimpleNamespace(host=Host(host.root), state_dir=folder, scan_interval=5)
        monitor = SimpleNamespace(process_scan=lambda *_: None, with_fabric_problems=list)
        self.hardware = VendorHardware(node_settings, self.store, vendor_profiles()["nvidia"], monitor, [])
        self.hardware.backend = backend
        self.hardware.loop.run_and_wait = self.hardware._scan
        self.claim_store = ClaimStore(folder, folder / "cdi", list, print)
        self.configurator = DeviceConfigurator(folder, self.store, self)

    async def refresh(self):
        return list(self.claim_store.claims().values())

    async def reserve(self, claim, spec=None):
        if refused := self.claim_store.prepare([(claim, spec)]):
            raise GpuyardError(refused[claim.key])

    async def prepare(self, uid, name):
        (gpu,) = await self.hardware.find_devices([name])
        request = device_request(
            self.hardware.profile, AllocationResult("gpu", name, False, False, None, ()), gpu
        )
        claim = PreparedClaim(NVIDIA, uid, None, None, (request.device,))
        (gpu,) = await self.configurator.configure(self.hardware, claim, [request])
        await self.reserve(claim, b"{}")
        return gpu.partition and gpu.partition.uuid

    async def unprepare(self, uid):
        self.claim_store.unprepare([(NVIDIA, uid)])
        await self.configurator.undo_unused(self.hardware)


async def crashing(work, lines):
    """Raise Crash after that many lines of the code that changes GPUs."""

    def trace(frame, event, _):
        nonlocal lines
        is_watched = any(part in frame.f_code.co_filename for part in ("/deviceconfig/", "/undo_log.py"))
        if not is_watched or frame.f_code.co_name == "exclusive":
            return None
        if event == "line":
            lines -= 1
            if lines == 0:
                raise Crash
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        return await work
    finally:
        sys.settrace(before)


@pytest.fixture
def h100(simulate, scanner):
    host = simulate("h100")
    return host, scanner("nvidia", host)


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.sampled_from(DEVICES), st.booleans(), st.integers(0, 140), st.booleans()), max_size=14
    )
)
def test_no_sequence_of_claims_and_crashes_leaves_partitions_overlapping_or_behind(h100, tmp_path, steps):
    host, scanner = h100
    folder = tmp_path / "state"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()

    async def start():
        agent = Agent(host, folder, scanner.backend)
        await agent.hardware.loop.run_and_wait()
        return agent

    def refuse_compute_instances(refuses):
        with host.change() as machine:
            machine.cards[0].nvml["nvmlGpuInstanceCreateComputeInstance"] = NO_RESOURCES if refuses else 0

    async def play():
        agent = await start()
        running = {}
        for name, ending, lines, may_fail in steps:
            uid = f"uid{DEVICES.index(name)}"
            refuse_compute_instances(may_fail and not lines % 3)
            if ending:
                running.pop(name, None)
            try:
                with suppress(GpuyardError):
                    uuid = await crashing(agent.unprepare(uid) if ending else agent.prepare(uid, name), lines)
                    if not ending:
                        running.setdefault(name, uuid)
            except Crash:
                agent = await start()
            (gpu,) = await scanner.backend.scan()
            assert not any(names.overlap(*pair) for pair in combinations(running, 2))
            assert {uuid for uuid in running.values() if uuid} <= {p.uuid for p in gpu.partitions}
            assert GPU[0] not in running or not gpu.partitioning.enabled
        refuse_compute_instances(False)
        for number in range(len(DEVICES)):
            await agent.unprepare(f"uid{number}")
        assert set(read_mig(host.root, SLOTS[0]).values()) <= {"0"}
        assert agent.hardware.undo_log.all() == []

    scanner.run(play())
