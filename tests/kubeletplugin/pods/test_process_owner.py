"""Which pod a blamed process is in."""

import os
import time

import pytest

from gpuyard.domain.health import GpuProcess
from gpuyard.kubeletplugin.pods.process_owner import ProcessOwner, process_owner
from gpuyard.vendors.hardware.host import Host

UID = "2c48913c-b29f-11e7-9350-020968147796"
OTHER = "aaaaaaaa-b29f-11e7-9350-020968147796"
STATIC = "0123456789abcdef0123456789abcdef"
ESCAPED = UID.replace("-", "_")
PYTHON = GpuProcess(42, "python")


def make_host(root):
    (root / "sys").mkdir()
    return Host(root)


def add_process(host, pid, cgroups, name="python"):
    folder = host.path(f"/proc/{pid}")
    folder.mkdir(parents=True)
    (folder / "cgroup").write_text(f"{cgroups}\n")
    (folder / "comm").write_text(f"{name}\n")


@pytest.fixture
def host(tmp_path):
    return make_host(tmp_path)


@pytest.mark.parametrize(
    ("cgroups", "uid"),
    [
        (f"0::/kubepods/burstable/pod{UID}/9bca8d", UID),
        (f"0::/kubepods.slice/kubepods-pod{ESCAPED}.slice/crio-9bca8d.scope", UID),
        (f"0::/../../kubepods-besteffort-pod{ESCAPED}.slice/cri-containerd-9bca8d.scope", UID),
        (f"0::/../../../pod{UID}/9bca8d", UID),
        (f"0::/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod{ESCAPED}.slice/a.scope", UID),
        (
            f"1:cpu:/system.slice/containerd.service/kubepods-burstable-pod{ESCAPED}.slice:cri-containerd:9b",
            UID,
        ),
        (f"4:rdma:/\n3:memory:/kubepods/pod{UID}/9b\n2:cpu,cpuacct:/kubepods/pod{UID}/9b\n0::/", UID),
        (f"0::/kubepods/burstable/pod{STATIC}/9bca8d", STATIC),
        pytest.param(f"0::/kubepods/pod{UID}/9bca8d/kubepods/pod{OTHER}/x", UID, id="nested"),
        ("0::/system.slice/dcgm.service", None),
    ],
)
def test_the_cgroup_names_the_pod(host, cgroups, uid):
    add_process(host, 42, cgroups)
    assert process_owner(host, PYTHON) == ProcessOwner(uid)


def test_cgroups_that_disagree_name_nobody(host):
    add_process(host, 42, f"2:cpu:/kubepods/pod{UID}/a\n1:memory:/kubepods/pod{OTHER}/b")
    assert process_owner(host, PYTHON) is None


@pytest.mark.parametrize(
    "process", [None, GpuProcess(None, "python"), GpuProcess(7, "python"), GpuProcess(42, "sh")]
)
def test_a_process_that_has_gone_or_has_another_name_is_unknown(host, process):
    add_process(host, 42, f"0::/kubepods/pod{UID}/a")
    assert process_owner(host, process) is None


def test_a_process_that_started_after_an_old_error_did_not_cause_it(host):
    add_process(host, 42, f"0::/kubepods/pod{UID}/a")
    host.path("/proc/uptime").write_text("5000.00 100.00\n")
    ticks = 4000 * os.sysconf("SC_CLK_TCK")
    host.path("/proc/42/stat").write_text(f"42 (a) b) S {'0 ' * 18}{ticks} 0 0\n")
    assert process_owner(host, PYTHON, time.time() - 100) == ProcessOwner(UID)
    assert process_owner(host, PYTHON, time.time() - 2000) is None
