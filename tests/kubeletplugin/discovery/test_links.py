"""What is read from sysfs about a GPU's PCIe link and its RDMA ports, and that no scan waits for it."""

import shutil
import tarfile
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from e2e.sandbox.waiting import until
from gpuyard.api.health import FaultKind
from gpuyard.domain.gpu import OFF_BUS, Gpu
from gpuyard.domain.links import AerCounters
from gpuyard.domain.pci import PciDevice
from gpuyard.kubeletplugin.discovery import links
from gpuyard.vendors.hardware import pcie, rdma_ports
from gpuyard.vendors.hardware.host import Host
from tests.support.checked_gpu import CheckedGpu

REAL_TREE = Path(__file__).parents[4] / "shared/data/kernel-logs/sys-class-infiniband-h100.tar.gz"
GPU = Gpu("nvidia", PciDevice("0000:18:00.0", 0x10DE))
SWITCH = "pci0000:15/0000:15:01.0/0000:16:00.0"
GPU_PORT = f"{SWITCH}/0000:17:00.0"


class Sysfs:
    def __init__(self, root):
        self.root = root
        (root / "sys").mkdir()
        self.host = Host(root)

    def write(self, folder, files):
        for name, text in files.items():
            (self.root / folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / folder / name).write_text(f"{text}\n")

    def link(self, path, target):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).symlink_to(target)

    def device(self, route, *, fatal=0, **files):
        folder = self.root / "sys/devices" / route
        aer = {
            "aer_dev_fatal": f"Undefined 0\nSDES {fatal}\nTOTAL_ERR_FATAL {fatal}",
            "aer_dev_nonfatal": "CmpltTO 0\nTOTAL_ERR_NONFATAL 0",
            "aer_dev_correctable": "RxErr 3\nTOTAL_ERR_COR 3",
        }
        self.write(folder, aer | files)
        self.link(f"sys/bus/pci/devices/{folder.name}", folder)
        return folder

    def nic(self, name, route, link_layer="InfiniBand"):
        folder = self.device(route)
        self.write(f"sys/class/infiniband/{name}/ports/1", {"state": "4: ACTIVE", "link_layer": link_layer})
        self.link(f"sys/class/infiniband/{name}/device", folder)
        return folder

    def sample(self, sensors=None, gpu=GPU):
        sensors = sensors or links.LinkSensors(self.host)

        def read():
            sample = sensors.add_to({}, [gpu], 5)[gpu.address]
            return sample.pcie and sample.rdma and sample

        return until("both readings", read)

    def ports(self):
        return [port.device for port in self.sample().rdma.ports]


@pytest.fixture
def sysfs(tmp_path):
    tree = Sysfs(tmp_path)
    tree.device(GPU_PORT, fatal=2)
    tree.gpu = tree.device(
        f"{GPU_PORT}/{GPU.address}", current_link_width=16, max_link_speed="32.0 GT/s PCIe"
    )
    return tree


def test_both_ends_of_the_link_are_read(sysfs):
    reading = sysfs.sample().pcie
    assert reading.card == (AerCounters(GPU.address, 0, 0, 3),)
    assert reading.port == AerCounters("0000:17:00.0", 2, 0, 3, "SDES 2")
    assert (reading.width, reading.generation) == (16, 5)


def test_the_port_is_still_read_after_the_card_has_left_the_bus(sysfs):
    sensors = links.LinkSensors(sysfs.host)
    sysfs.sample(sensors)
    shutil.rmtree(sysfs.gpu)
    (sysfs.root / "sys/bus/pci/devices" / GPU.address).unlink()
    reading = sysfs.sample(sensors, replace(GPU, problem=OFF_BUS)).pcie
    assert (reading.card, reading.port.fatal, reading.width) == ((), 2, None)


def test_an_intel_cards_link_is_above_the_switch_inside_it(tmp_path):
    sysfs = Sysfs(tmp_path)
    route = "pci0000:15"
    for address, width in (("0000:15:01.0", 8), ("0000:16:00.0", 8), ("0000:17:01.0", 1), (GPU.address, 1)):
        route += f"/{address}"
        sysfs.device(route, vendor="0x8086", current_link_width=width)
    reading = sysfs.sample().pcie
    assert (reading.width, reading.port.address) == (8, "0000:15:01.0")
    assert [device.address for device in reading.card] == [GPU.address, "0000:16:00.0"]


def test_no_register_of_a_suspended_gpu_is_read(sysfs, monkeypatch):
    sysfs.write(sysfs.gpu, {"power/runtime_status": "suspended"})
    opened = []
    open_file = Path.open
    monkeypatch.setattr(Path, "open", lambda path, *rest: opened.append(path.name) or open_file(path, *rest))
    assert pcie.PcieLink(sysfs.host, GPU.address, is_virtual=False).read().width is None
    assert {name for name in opened if not name.startswith("aer_dev_")} <= {"runtime_status", "vendor"}
    assert "aer_dev_fatal" in opened


def test_a_virtual_machine_has_no_width(sysfs):
    sysfs.write("proc", {"cpuinfo": "flags : fpu hypervisor"})
    assert sysfs.sample().pcie.width is None


@pytest.mark.parametrize("text", ["0", "63", "255", "", "x16"])
def test_values_that_make_no_sense_are_unknown(sysfs, text):
    sysfs.write(sysfs.gpu, dict.fromkeys(("current_link_width", "max_link_speed", "aer_dev_fatal"), text))
    reading = sysfs.sample().pcie
    assert (reading.card, reading.width, reading.generation) == ((), None, None)


def test_the_nearest_physical_nic_is_the_one_next_to_the_gpu(sysfs):
    sysfs.nic("other_socket", "pci0000:97/0000:97:01.0/0000:98:00.0")
    sysfs.nic("onboard", "pci0000:15/0000:15:02.0/0000:20:00.0", "Ethernet")
    assert sysfs.ports() == []
    sysfs.nic("same_root", "pci0000:15/0000:15:03.0/0000:21:00.0")
    assert sysfs.ports() == ["same_root"]
    physical = sysfs.nic("same_switch", f"{SWITCH}/0000:17:01.0/0000:19:00.0")
    sysfs.link(sysfs.nic("virtual", f"{SWITCH}/0000:17:01.0/0000:19:00.2") / "physfn", physical)
    sysfs.nic("storage", f"{SWITCH}/0000:17:02.0/0000:1a:00.0", "Ethernet")
    assert sysfs.ports() == ["same_switch"]


@pytest.mark.parametrize(
    "table",
    [
        {"route": "Iface\tDestination\nbond0\t00000000\t0100000A\t0003\t0\t0\t0\t00000000\t0\t0\t0"},
        {"ipv6_route": f"{0:032} 00 {0:032} 00 fe80{1:028} 00000400 00000001 00000000 00000003    bond0"},
    ],
)
def test_a_roce_port_counts_unless_it_carries_the_default_route(sysfs, table):
    for number in (0, 1):
        nic = sysfs.nic(f"roce{number}", f"{SWITCH}/0000:17:01.0/0000:19:00.{number}", "Ethernet")
        (nic / f"net/eth{number}").mkdir(parents=True)
    sysfs.write("proc/1/net", {"route": "eth1\t0000A8C0\t00000000\t0001\t0\t0\t0\t00FFFFFF\t0\t0\t0"})
    assert sysfs.ports() == ["roce0", "roce1"]
    sysfs.write("proc/1/net", table)
    sysfs.write("sys/class/net/bond0", {"lower_eth0": ""})
    assert sysfs.ports() == ["roce1"]


def test_a_nic_that_hangs_delays_no_scan_and_hides_no_pcie_error(sysfs, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    release, calls = threading.Event(), []
    monkeypatch.setattr(links, "time", clock)
    monkeypatch.setattr(rdma_ports, "read_ports", lambda *_: calls.append(1) or (release.wait() and {}))
    sensors = links.LinkSensors(sysfs.host)

    def fatal_errors():
        clock.now += 30
        reading = sensors.add_to({}, [GPU], 5)[GPU.address].pcie
        return reading and reading.card and reading.card[0].fatal

    try:
        until("the first reading", lambda: fatal_errors() == 0 and calls)
        sysfs.write(sysfs.gpu, {"aer_dev_fatal": "TOTAL_ERR_FATAL 1"})
        until("the error", fatal_errors)
        assert len(calls) == 1
    finally:
        release.set()


def test_another_card_does_not_get_the_reading_of_the_last(sysfs):
    sensors = links.LinkSensors(sysfs.host)
    sysfs.sample(sensors)
    assert sensors.add_to({}, [replace(GPU, uuid="GPU-new")], 5)[GPU.address].pcie is None


def test_a_real_h100_node_has_no_finding_until_a_port_goes_down(tmp_path):
    if not REAL_TREE.exists():
        pytest.skip("the real InfiniBand tree in ../shared is absent")
    sysfs = Sysfs(tmp_path)
    nics = tmp_path / "sys/class/infiniband"
    with tarfile.open(REAL_TREE) as archive:
        archive.extractall(nics, filter="data")
    # The archive has no links, so each NIC gets a PCIe switch with a GPU. The ninth joins the first.
    routes = {}
    names = sorted(nic.name for nic in nics.iterdir())
    assert names[8:] == ["mlx5_bond_0"]
    for number, name in enumerate(names):
        bus = number % 8 + 1
        switch = f"pci0000:{bus}0/0000:{bus}0:01.0/0000:{bus}1:00.0"
        sysfs.link(nics / name / "device", sysfs.device(f"{switch}/0000:{bus}2:01.0/0000:{bus}4:0{number}.0"))
        routes[f"0000:{bus}3:00.0"] = f"{switch}/0000:{bus}2:00.0/0000:{bus}3:00.0".split("/")
    gpus = {address: CheckedGpu() for address in routes}

    def check():
        readings = rdma_ports.read_ports(sysfs.host, routes)
        assert [[port.device for port in near.ports] for near in readings.values()] == [
            [name] for name in names[:8]
        ]
        return [
            gpu.check(after=240, rdma=lambda time, a=address: replace(readings[a], time=time))
            for address, gpu in gpus.items()
        ]

    assert check() == check() == check() == [set()] * 8
    # This port's count of lost links is full, at 255.
    sysfs.write(nics / "mlx5_1/ports/1", {"state": "1: DOWN", "phys_state": "2: Polling"})
    check()
    assert check() == [set(), {FaultKind.RDMA_PORT_DOWN}, *[set()] * 6]
