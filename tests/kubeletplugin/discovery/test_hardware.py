"""When the agent asks a driver, and what it shows of a slot."""

import os
from types import SimpleNamespace

import pytest

from e2e.sandbox.names import SLOTS
from e2e.sandbox.processes import children
from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.health import FaultKind
from gpuyard.api.modes import Mode
from gpuyard.controller.clusterpolicy.components.agent_pod import arguments
from gpuyard.domain.agent_config import AgentConfig, HealthSettings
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
def agent(scanner, tmp_path, monkeypatch):
    """Starts the part of an agent that scans, on a clock that the test moves."""

    def start(host, mode=Mode.DRA, *, vendors=("nvidia", "intel"), check_interval=5, remembered=()):
        node, others = StateStore("node", AgentConfig(vendors)), set(children(os.getpid()))
        node.update(mode=mode)
        health = HealthSettings(check_interval)
        settings = SimpleNamespace(host=Host(host.root), state_dir=tmp_path, scan_interval=5, health=health)
        monitor = SimpleNamespace(examine=lambda *_: None, gated=list, hear=lambda _: True)
        hardware = {
            name: VendorHardware(settings, node, d, monitor, remembered)
            for name, d in vendor_profiles().items()
        }
        for vendor, part in hardware.items():
            scanning = scanner(vendor, host, may_load_modules=True)
            part.backend = scanning.backend

        def scan(*order, after=0):
            """Returns when each GPU was last measured."""
            clock.now += after
            for vendor in order or hardware:
                scanning.run(hardware[vendor]._scan())
            return [sample.time for part in hardware.values() for sample in part.backend.samples().values()]

        return SimpleNamespace(
            node=node,
            hardware=hardware,
            scan=scan,
            problems=lambda: [gpu.problem and gpu.problem.kind for gpu in node.state.whole_gpus],
            processes=lambda: set(children(os.getpid())) - others,
        )

    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(hardware_module, "time", clock)
    return start


def test_a_long_check_interval_is_kept_while_scans_still_find_what_changes(simulate, agent):
    host = simulate("l4:2,b60")
    started = agent(host, check_interval=600)
    first = started.scan()
    assert (all(first), started.scan(after=595)) == (True, first)
    second = started.scan(after=5)
    assert all(new > old for new, old in zip(second, first, strict=True))

    host.fault(SLOTS[0], "lost")
    assert (started.scan(after=5)[1:], started.problems()) == (second[1:], [None, "Lost", None])
    host.fault(SLOTS[0], "clear")
    assert started.scan(after=5)[0] > second[0]
    third = started.scan()
    started.hardware["nvidia"]._on_driver_event(DriverEvent(SLOTS[1], FaultKind.XID, "Xid 79"))
    assert started.scan()[1] > third[1]


def test_an_observer_opens_the_driver_twice_a_minute_leaves_it_closed_and_loads_no_module(simulate, agent):
    host = simulate("l4:2", uvm_loaded=False)
    observer = agent(host, Mode.NONE)
    first = observer.scan()
    assert [bool(gpu.serial) and not gpu.problem for gpu in observer.node.state.cards] == [True, True]
    assert (observer.processes(), host.machine.modprobe_runs) == (set(), 0)

    host.fault(SLOTS[0], "lost")
    assert (observer.scan(after=25), observer.problems()) == (first, [None, None])
    assert (observer.scan(after=5)[1] > first[1], observer.problems()) == (True, ["Lost", None])
    host.fault(SLOTS[0], "clear")
    observer.scan(after=30)
    assert (observer.problems(), observer.processes()) == ([None, None], set())


def test_an_observer_has_the_rate_of_the_nvlinks_though_each_check_is_a_new_process(simulate, agent):
    observer = agent(simulate("h100:2"), Mode.NONE)
    observer.scan()
    observer.scan(after=30)
    assert observer.hardware["nvidia"].backend.samples()[SLOTS[0]].values["link_throughput"] == 0


def test_a_vendor_that_is_left_out_has_its_driver_left_closed(simulate, agent):
    started = agent(simulate("l4,b60"), vendors=["intel"])
    started.scan()
    assert ([gpu.vendor for gpu in started.node.state.cards], started.processes()) == (["intel"], set())


@pytest.mark.parametrize(
    ("mode", "labels", "problem"),
    [(Mode.NONE, PAUSED, "Released"), (Mode.DRA, UPGRADING, "Released"), (Mode.DRA, PAUSED, None)],
)
def test_the_driver_is_not_opened_while_nvidias_operator_replaces_it(simulate, agent, mode, labels, problem):
    started = agent(simulate("l4"), mode)
    started.node.update(labels=labels)
    started.scan()
    assert (started.problems(), bool(started.processes())) == ([problem], not problem)
    started.node.update(labels=dict.fromkeys(labels, "true"))
    started.scan()
    assert started.problems() == [None]


def test_only_names_that_the_policy_asks_for_outright_are_served_by_observers():
    def flags(**metrics):
        spec = PolicySpec.model_validate({"resourceRegistration": "none", "metrics": metrics})
        return [flag for flag in arguments(spec) if "vendor-metrics" in flag]

    assert flags() == []
    assert flags(dcgmNames=True, xpuNames=False) == ["--vendor-metrics=nvidia", "--no-vendor-metrics=intel"]


@pytest.mark.parametrize("order", [("nvidia", "intel"), ("intel", "nvidia")])
@pytest.mark.parametrize(("old", "new", "model"), [("nvidia", "intel", "b60"), ("intel", "nvidia", "l4")])
def test_a_card_of_another_vendor_takes_over_its_slot(simulate, agent, order, old, new, model):
    remembered = [Gpu(old, PciDevice(slot, 0, 0), serial=slot) for slot in SLOTS[:2]]
    started = agent(simulate(model), remembered=remembered)
    started.scan(*order)
    found = {(gpu.address, gpu.vendor, gpu.on_bus) for gpu in started.node.state.cards}
    assert found == {(SLOTS[0], new, True), (SLOTS[1], old, False)}
