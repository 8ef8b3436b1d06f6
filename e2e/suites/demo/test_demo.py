"""`make demo KEEP=1` and `make down`. Nothing else may run meanwhile, as this compares the whole machine."""

import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from e2e.sandbox.processes import why_no_namespaces
from e2e.sandbox.programs import PROJECT
from e2e.sandbox.waiting import until
from e2e.suites.scenario import Scenario

KEPT = PROJECT / "build/demo"
WATCHED_PATHS = ("tmp/gpuyard-*", "var/lib/*", "var/log/*/", "run/*/", "opt/*", "etc/*/", "usr/libexec/*")
WATCHED_SYSCTLS = ("vm/overcommit_memory", "kernel/panic")


def machine_state():
    """Return everything on this machine that a sandbox might change."""
    return {
        "files": {str(path) for pattern in WATCHED_PATHS for path in Path("/").glob(pattern)},
        "cgroups": {str(path) for path in Path("/sys/fs/cgroup").glob("**/k8s.io/*/")},
        "mounts": Path("/proc/self/mounts").read_text(),
        "links": {path.name for path in Path("/sys/class/net").iterdir()},
        "sysctls": [Path(f"/proc/sys/{name}").read_text() for name in WATCHED_SYSCTLS],
    }


def processes_working_in(folder):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if str((process / "cwd").readlink()).startswith(folder):
                found.append(process)
    return found


def run_e2e(*arguments):
    command = [sys.executable, "-m", "e2e", *arguments]
    return subprocess.run(command, cwd=PROJECT, capture_output=True, text=True)


def kubectl(*arguments):
    return subprocess.check_output([PROJECT / "build/kubectl", *arguments], text=True)


@pytest.fixture(scope="class")
def state_before():
    if KEPT.exists():
        pytest.skip("a demo cluster is up; remove it with `make down`")
    return machine_state()


@pytest.fixture(scope="class")
def demo(state_before):
    """The finished `make demo KEEP=1`, with its output."""
    yield run_e2e("demo", "--keep")
    if KEPT.exists():  # A step has failed before the one that takes the cluster down.
        run_e2e("down")


@pytest.mark.usefixtures("demo")
class TestDemo(Scenario):
    def test_each_example_gets_its_gpu(self, demo):
        assert demo.returncode == 0, demo.stderr
        assert "H100 80GB HBM3, serial 1659852486069" in demo.stdout
        if why_no_namespaces():
            assert demo.stdout.count("the agent prepared") == 3
        else:
            nodes = re.findall(r"^/dev/(nvidia[0-9]+|dri/card[0-9]+)$", demo.stdout, re.MULTILINE)
            assert nodes == ["nvidia0", "dri/card1", "nvidia3"]

    def test_the_cluster_stays_up(self):
        self.folder = str(KEPT.resolve())
        assert processes_working_in(self.folder)
        assert kubectl("get", "pods", "-o", "name").split() == [
            "pod/by-serial",
            "pod/intel-gpu",
            "pod/nvidia-gpu",
        ]
        assert "H100" in kubectl("gpu", "free")

    def test_taking_it_down_leaves_nothing_on_the_machine(self, state_before):
        run_e2e("down")
        until("its processes to end", lambda: not processes_working_in(self.folder))
        after = machine_state()
        assert after.pop("cgroups") <= state_before.pop("cgroups")
        assert after == state_before
