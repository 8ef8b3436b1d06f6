"""Claims for partitions, with crashes, on the simulated driver."""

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
from gpuyard.domain.agent_config import AgentConfig, HealthSettings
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


class Crash(BaseException):
    pass


class Agent:
    """All that it knows goes at a restart, but the NVML process, which is slow to start."""

    def __init__(self, host, folder, adapter):
        self.node = StateStore("node", AgentConfig(["nvidia"], mig_on_demand=True))
        self.node.update(mode=Mode.DRA)
        told = SimpleNamespace(
            host=Host(host.root), state_dir=folder, scan_interval=1, health=HealthSettings(1)
        )
        monitor = SimpleNamespace(examine=lambda *_: None, gated=list)
        self.hardware = VendorHardware(told, self.node, vendor_profiles()["nvidia"], monitor, [])
        self.hardware.backend, self.hardware.loop.run_and_wait = adapter, self.hardware._scan
        self.ledger = ClaimStore(folder, folder / "cdi", list, print)
        self.fitter = DeviceConfigurator(folder, self.node, self.holds, self.reserve)

    async def holds(self):
        return list(self.ledger.claims().values())

    async def reserve(self, hold, spec=None):
        if refused := self.ledger.prepare([(hold, spec)]):
            raise GpuyardError(refused[hold.key])

    async def prepare(self, uid, name):
        (gpu,) = await self.hardware.find_devices([name])
        wanted = device_request(
            self.hardware.profile, AllocationResult("gpu", name, False, False, None, ()), gpu
        )
        hold = PreparedClaim(NVIDIA, uid, None, None, (wanted.device,))
        (gpu,) = await self.fitter.configure(self.hardware, hold, [wanted])
        await self.reserve(hold, b"{}")
        return gpu.partition and gpu.partition.uuid

    async def unprepare(self, uid):
        self.ledger.unprepare([(NVIDIA, uid)])
        await self.fitter.undo_unused(self.hardware)


async def crashing(work, lines):
    """After that many lines of the fitting."""

    def trace(frame, event, _):
        nonlocal lines
        if "/fitting/" not in frame.f_code.co_filename or frame.f_code.co_name == "exclusive":
            return None
        if event == "line" and (lines := lines - 1) == 0:
            raise Crash
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        return await work
    finally:
        sys.settrace(before)


@pytest.fixture
def bench(simulate, scanner):
    host = simulate("h100")
    return host, scanner("nvidia", host)


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.sampled_from(DEVICES), st.booleans(), st.integers(0, 110), st.booleans()), max_size=14
    )
)
def test_no_sequence_of_claims_and_crashes_leaves_partitions_overlapping_or_behind(bench, tmp_path, steps):
    (host, scanner), folder = bench, tmp_path / "state"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()

    async def start():
        await (agent := Agent(host, folder, scanner.backend)).hardware.loop.run_and_wait()
        return agent

    def refuse_compute_instances(refuses):
        with host.change() as machine:
            machine.cards[0].nvml["nvmlGpuInstanceCreateComputeInstance"] = 23 * refuses

    async def play():
        agent, running = await start(), {}
        for name, ending, lines, half in steps:
            uid, before = f"uid{DEVICES.index(name)}", dict(running)
            refuse_compute_instances(half and not lines % 3)
            if ending:
                running.pop(name, None)
            try:
                with suppress(GpuyardError):
                    uuid = await crashing(agent.unprepare(uid) if ending else agent.prepare(uid, name), lines)
                    running |= {} if ending else {name: before.get(name, uuid)}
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
