"""When the agent calls a vendor's driver, and which GPUs it then lists."""

import os
from types import SimpleNamespace

import pytest

from e2e.sandbox.names import SLOTS
from e2e.sandbox.processes import children
from gpuyard.api.health import FaultKind
from gpuyard.api.modes import Mode
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.health import DriverEvent
from gpuyard.domain.pci import PciDevice
from gpuyard.kubeletplugin.discovery import hardware as hardware_module
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.registry import vendor_profiles

PAUSED = {"nvidia.com/gpu.deploy.dcgm-exporter": "paused-for-driver-upgrade"}
UPGRADING = {"nvidia.com/gpu-driver-upgrade-state": "pod-restart-required"}


@pytest.fixture
def start_agent(scanner, tmp_path, monkeypatch):
    """Start the part of an agent that scans, on a clock that the test moves."""

    def start(host, mode=Mode.DRA, *, remembered=(), **config):
        earlier_processes = set(children(os.getpid()))
        store = StateStore("node", AgentConfig(**config))
        store.update(mode=mode)
        settings = SimpleNamespace(host=Host(host.root), state_dir=tmp_path, scan_interval=5)
        monitor = SimpleNamespace(
            process_scan=lambda *_: None, with_fabric_problems=list, process_driver_event=lambda _: True
        )
        hardware = {}
        for vendor, profile in vendor_profiles().items():
            scanning = scanner(vendor, host, may_load_modules=True)
            hardware[vendor] = VendorHardware(settings, store, profile, monitor, remembered)
            hardware[vendor].backend = scanning.backend

        def scan(*vendors, after=0):
            """Return when each GPU was last measured."""
            clock.now += after
            for vendor in vendors or hardware:
                scanning.run(hardware[vendor]._scan())
            return [sample.time for each in hardware.values() for sample in each.backend.samples().values()]

        return SimpleNamespace(
            store=store,
            hardware=hardware,
            scan=scan,
            problems=lambda: [gpu.problem and gpu.problem.kind for gpu in store.state.whole_gpus],
            processes=lambda: set(children(os.getpid())) - earlier_processes,
        )

    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(hardware_module, "time", clock)
    return start


def test_gpus_are_measured_only_once_in_each_check_interval(simulate, start_agent):
    agent = start_agent(simulate("l4:2,b60"), check_interval_seconds=600)
    first = agent.scan()
    assert all(first)
    assert agent.scan(after=595) == first
    assert all(new > old for new, old in zip(agent.scan(after=5), first, strict=True))


def test_a_scan_between_checks_still_follows_a_gpu_that_is_lost_for_a_while(simulate, start_agent):
    host = simulate("l4:2,b60")
    agent = start_agent(host, check_interval_seconds=600)
    first = agent.scan()
    host.fault(SLOTS[0], "lost")
    assert agent.scan(after=5)[1:] == first[1:]
    assert agent.problems() == [None, "Lost", None]
    host.fault(SLOTS[0], "clear")
    assert agent.scan(after=5)[0] > first[0]


def test_a_driver_event_starts_a_check_at_once(simulate, start_agent):
    agent = start_agent(simulate("l4:2"), check_interval_seconds=600)
    first = agent.scan()
    agent.hardware["nvidia"]._on_driver_event(DriverEvent(SLOTS[1], FaultKind.XID, "Xid 79"))
    assert agent.scan()[1] > first[1]


def test_an_observer_reads_the_gpus_without_leaving_a_trace(simulate, start_agent):
    host = simulate("l4:2", uvm_loaded=False)
    observer = start_agent(host, Mode.NONE)
    observer.scan()
    assert all(gpu.serial for gpu in observer.store.state.whole_gpus)
    assert observer.problems() == [None, None]
    assert observer.processes() == set()
    assert host.machine.modprobe_runs == 0


def test_an_observer_opens_the_driver_twice_a_minute(simulate, start_agent):
    host = simulate("l4:2", uvm_loaded=False)
    observer = start_agent(host, Mode.NONE)
    first = observer.scan()
    host.fault(SLOTS[0], "lost")
    assert observer.scan(after=25) == first
    assert observer.problems() == [None, None]
    assert observer.scan(after=5)[1] > first[1]
    assert observer.problems() == ["Lost", None]
    host.fault(SLOTS[0], "clear")
    observer.scan(after=30)
    assert observer.problems() == [None, None]
    assert observer.processes() == set()


def test_an_observer_has_the_rate_of_the_nvlinks_though_each_check_is_a_new_process(simulate, start_agent):
    observer = start_agent(simulate("h100:2"), Mode.NONE)
    observer.scan()
    observer.scan(after=30)
    assert observer.hardware["nvidia"].backend.samples()[SLOTS[0]].values["link_throughput"] == 0


def test_a_vendor_that_is_left_out_has_its_driver_left_closed(simulate, start_agent):
    agent = start_agent(simulate("l4,b60"), vendors=["intel"])
    agent.scan()
    assert [gpu.vendor for gpu in agent.store.state.whole_gpus] == ["intel"]
    assert agent.processes() == set()


@pytest.mark.parametrize(
    ("mode", "labels", "problem"),
    [(Mode.NONE, PAUSED, "Released"), (Mode.DRA, UPGRADING, "Released"), (Mode.DRA, PAUSED, None)],
)
def test_the_driver_is_not_opened_while_nvidias_operator_replaces_it(
    simulate, start_agent, mode, labels, problem
):
    agent = start_agent(simulate("l4"), mode)
    agent.store.update(labels=labels)
    agent.scan()
    assert agent.problems() == [problem]
    assert bool(agent.processes()) == (problem is None)
    agent.store.update(labels=dict.fromkeys(labels, "true"))
    agent.scan()
    assert agent.problems() == [None]


@pytest.mark.parametrize("order", [("nvidia", "intel"), ("intel", "nvidia")])
@pytest.mark.parametrize(("old", "new", "model"), [("nvidia", "intel", "b60"), ("intel", "nvidia", "l4")])
def test_a_card_of_another_vendor_takes_over_its_slot(simulate, start_agent, order, old, new, model):
    remembered = [Gpu(old, PciDevice(slot, 0, 0), serial=slot) for slot in SLOTS[:2]]
    agent = start_agent(simulate(model), remembered=remembered)
    agent.scan(*order)
    found = {(gpu.address, gpu.vendor, gpu.on_bus) for gpu in agent.store.state.whole_gpus}
    assert found == {(SLOTS[0], new, True), (SLOTS[1], old, False)}
