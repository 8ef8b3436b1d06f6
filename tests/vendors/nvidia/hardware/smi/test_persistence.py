"""Resets and passthrough beside nvidia-persistenced, which has every GPU open."""

import subprocess
import sys
from pathlib import Path

import pytest

from e2e.sandbox.names import SLOTS
from e2e.sandbox.processes import why_no_namespaces
from gpuyard.api.errors import GpuyardError
from gpuyard.simulator.nvidia import persistence
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.nvidia.hardware.driver.installation import find_driver
from gpuyard.vendors.nvidia.hardware.smi.daemon_sockets import socket_folders

# The driver's root, and the daemon's.
INSTALLATIONS = {
    "on the host": ("/", "/"),
    "in a driver container": ("/run/nvidia/driver", "/run/nvidia/driver"),
    "in a folder, with the daemon on the host": ("/home/kubernetes/bin/nvidia", "/"),
    "in a folder, with the daemon in a pod": ("/home/kubernetes/bin/nvidia", persistence.PRIVATE_ROOT),
}
everywhere = pytest.mark.parametrize("installation", INSTALLATIONS)


@pytest.fixture
def installation():
    return "on the host"


@pytest.fixture
def host(simulate, running_kernel, installation):
    if reason := why_no_namespaces():
        pytest.skip(f"showing nvidia-smi the daemon's socket needs a mount namespace ({reason})")
    driver_root, daemon_root = INSTALLATIONS[installation]
    host = simulate("l4:2", driver_root=driver_root)
    with host.change() as machine:
        persistence.start_daemon(machine, daemon_root)
    return running_kernel(host)


def modes(host):
    return [
        "daemon" if persistence.DAEMON in card.open_in else "legacy" if card.legacy_persistence else None
        for card in host.machine.cards
    ]


@everywhere
def test_a_reset_suspends_persistence_for_its_duration(host, gpuyard):
    host.fault(SLOTS[0], "xid=79")
    done = gpuyard("reset", "--host-root", host.root, SLOTS[0])
    assert done.returncode == 0
    assert done.stderr == ""
    assert host.machine.cards[0].faults == []
    assert modes(host) == ["daemon", "daemon"]


def test_a_reset_reaches_a_host_that_is_mounted_under_run(host):
    """An agent from the wheel has a driver container's files there, beside the socket's usual place."""
    host.fault(SLOTS[0], "xid=79")
    script = 'mount -t tmpfs none /run && mkdir /run/host && mount --rbind "$1" /run/host && shift && "$@"'
    command = [Path(sys.executable).with_name("gpuyard"), "reset", "--host-root=/run/host", SLOTS[0]]
    subprocess.run(["unshare", "--mount", "sh", "-c", script, "sh", host.root, *command], check=True)
    assert host.machine.cards[0].faults == []
    assert modes(host) == ["daemon", "daemon"]


def test_a_refused_reset_changes_nothing(host, gpuyard):
    host.fault(SLOTS[0], "xid=79")
    with host.change() as machine:
        machine.cards[1].open_in = ["python3"]
    done = gpuyard("reset", "--host-root", host.root, *SLOTS[:2])
    assert done.returncode == 1
    assert "In use by another client" in done.stderr
    assert host.machine.cards[0].faults == ["reset"]
    assert modes(host) == ["daemon", None]


def test_the_agent_resets_several_gpus_in_legacy_persistence_mode(host, scanner):
    with host.change() as machine:
        persistence.stop_daemon(machine)
        machine.cards[0].legacy_persistence = True
    host.fault(SLOTS[1], "xid=79")
    nvidia = scanner("nvidia", host)
    assert [gpu.problem for gpu in nvidia.run(nvidia.backend.reset(nvidia.scan()))] == [None, None]
    assert host.machine.cards[1].faults == []
    assert modes(host) == ["legacy", None]


@everywhere
def test_a_gpu_returns_from_vfio_in_legacy_persistence_mode(host, scanner):
    nvidia = scanner("nvidia", host)
    gpu, neighbour = nvidia.run(nvidia.backend.bind_to_vfio(nvidia.scan()[0]))
    assert gpu.pci.on_vfio is True
    assert neighbour.problem is None
    assert modes(host) == [None, "daemon"]
    nvidia.run(nvidia.backend.close())
    restarted = scanner("nvidia", host)
    gpu, _ = restarted.run(restarted.backend.rebind_to_host(restarted.scan()[0], "nvidia"))
    assert gpu.problem is None
    assert modes(host) == ["legacy", "daemon"]


def test_passthrough_leaves_each_gpu_with_the_persistence_that_it_had(host, scanner):
    with host.change() as machine:
        machine.cards[0].open_in = []
        machine.cards[1].open_in = ["python3", persistence.DAEMON]
    nvidia = scanner("nvidia", host, driver_timeout=2)
    gpu, busy = nvidia.run(nvidia.backend.bind_to_vfio(nvidia.scan()[0]))
    nvidia.run(nvidia.backend.rebind_to_host(gpu, "nvidia"))
    with pytest.raises(GpuyardError, match="is open in 'python3'"):
        nvidia.run(nvidia.backend.bind_to_vfio(busy))
    assert modes(host) == [None, "daemon"]


@pytest.mark.parametrize("installation", ["in a folder, with the daemon in a pod"])
@pytest.mark.parametrize(("file", "text"), [("status", "CapEff:\t00000000a80425fb"), ("uid_map", "0 1000 1")])
def test_an_unprivileged_process_with_the_daemons_name_is_not_taken_for_it(host, file, text):
    driver = find_driver(Host(host.root))
    (process,) = (folder.parent for folder in host.root.glob("proc/*/root"))
    assert socket_folders(driver) == {"nvidia-persistenced": process / "root/var/run/nvidia-persistenced"}
    (process / file).write_text(text)
    assert socket_folders(driver) == {}
