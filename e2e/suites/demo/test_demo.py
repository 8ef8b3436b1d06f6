import re
import subprocess
import sys
from pathlib import Path

import pytest

from e2e.sandbox.processes import why_no_namespaces
from e2e.sandbox.programs import PROJECT
from e2e.sandbox.waiting import until


def machine():
    """What a sandbox might leave behind."""
    folders = (
        "/tmp/gpuyard-*",
        "/var/lib/*",
        "/var/log/*/",
        "/run/*/",
        "/opt/*",
        "/etc/*/",
        "/usr/libexec/*",
    )
    return {
        "files": {str(path) for pattern in folders for path in Path("/").glob(pattern[1:])},
        "cgroups": {str(path) for path in Path("/sys/fs/cgroup").glob("**/k8s.io/*/")},
        "mounts": Path("/proc/self/mounts").read_text(),
        "links": {path.name for path in Path("/sys/class/net").iterdir()},
        "sysctls": [
            Path(f"/proc/sys/{name}").read_text() for name in ("vm/overcommit_memory", "kernel/panic")
        ],
    }


def working_in(folder):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            found += [process] if str((process / "cwd").readlink()).startswith(folder) else []
        except OSError:
            continue
    return found


def e2e(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "e2e", *arguments], cwd=PROJECT, capture_output=True, text=True
    )


def test_the_demo_can_stay_up_and_leaves_nothing_when_taken_down():
    if (PROJECT / "build/demo").exists():
        pytest.skip("a demo cluster is up; remove it with `make down`")
    before = machine()
    shown = e2e("demo", "--keep")
    try:
        assert shown.returncode == 0, shown.stderr
        folder = str((PROJECT / "build/demo").resolve())
        assert working_in(folder)
        listed = subprocess.check_output([PROJECT / "build/kubectl", "get", "pods", "-o", "name"], text=True)
        assert listed.split() == ["pod/by-serial", "pod/intel-gpu", "pod/nvidia-gpu"]
        assert "H100" in subprocess.check_output([PROJECT / "build/kubectl", "gpu", "free"], text=True)
    finally:
        e2e("down")
    assert "H100 80GB HBM3, serial 1659852486069" in shown.stdout
    if why_no_namespaces():
        assert shown.stdout.count("the agent prepared") == 3
    else:
        nodes = re.findall(r"^/dev/(nvidia[0-9]+|dri/card[0-9]+)$", shown.stdout, re.MULTILINE)
        assert nodes == ["nvidia0", "dri/card1", "nvidia3"]
    until("its processes to end", lambda: not working_in(folder))
    after = machine()
    assert after.pop("cgroups") <= before.pop("cgroups")
    assert after == before
