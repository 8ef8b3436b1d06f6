"""Pods with `hostUsers: false`. The sandbox's containerd is too old for them, so runc is run directly."""

import json
import os
import secrets
import shutil
import stat
import tempfile
from pathlib import Path

import pytest

from e2e.sandbox import programs
from e2e.sandbox.names import FLEX, GPU, INTEL, NVIDIA, SLOTS
from e2e.sandbox.processes import why_no_namespaces
from e2e.sandbox.waiting import until
from e2e.suites.agent.node_stand_ins import DeviceManager

pytestmark = pytest.mark.skipif(bool(why_no_namespaces()), reason=str(why_no_namespaces()))

STANDARD_NODES = {
    "null": (1, 3),
    "zero": (1, 5),
    "full": (1, 7),
    "random": (1, 8),
    "urandom": (1, 9),
    "tty": (5, 0),
}
OPENED = "ok"
DENIED = "Permission denied"
RENDER = "/dev/dri/renderD128"


@pytest.fixture
def bundle():
    """The container's root user has to reach its files, so they are not in pytest's private folder."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "rootfs/bin").mkdir(parents=True)
        shutil.copy(programs.find("busybox"), folder / "rootfs/bin/sh")
        for path in (folder / "rootfs", folder / "rootfs/bin"):
            os.chown(path, 65536, 65536)
        yield folder


def run(node_env, bundle, paths, *, hooks=True, user_namespace=True):
    """Gives a non-root user all that the agent's specs name, as a runtime would, and opens `paths`.

    The simulated host's /dev stands in for this machine's. It returns how each open went.
    """
    parts = [
        part.get("containerEdits", {}) for spec in node_env.cdi_specs() for part in (spec, *spec["devices"])
    ]
    nodes, mounts, runtime_hooks = (
        [x for part in parts for x in part.get(key, ())] for key in ("deviceNodes", "mounts", "hooks")
    )
    nodes = list({node["path"]: node for node in nodes}.values())
    mapping = [{"containerID": 0, "hostID": 65536, "size": 65536}]
    namespaces = ["mount", "pid", "network", "ipc", "uts", *(["user"] if user_namespace else [])]
    script = "".join(f"(: <{path}) 2>&1 && echo ok; " for path in paths) + "true"
    name = f"gpuyard-test-{secrets.token_hex(4)}"
    config = {
        "ociVersion": "1.1.0",
        "root": {"path": "rootfs", "readonly": True},
        "process": {"args": ["/bin/sh", "-c", script], "cwd": "/", "user": {"uid": 1234, "gid": 1234}},
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            {"destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": ["mode=755"]},
            *(
                {"destination": m["containerPath"], "source": m["hostPath"], "options": m["options"]}
                for m in mounts
            ),
        ],
        "hooks": {"createRuntime": runtime_hooks if hooks else []},
        "linux": {
            "namespaces": [{"type": name} for name in namespaces],
            **({"uidMappings": mapping, "gidMappings": mapping} if user_namespace else {}),
            "cgroupsPath": f"/{name}",
            "devices": nodes,
            "resources": {
                "devices": [
                    {"allow": False, "access": "rwm"},
                    *({"allow": True, "access": "rw", **n} for n in nodes),
                ]
            },
        },
    }
    (bundle / "config.json").write_text(json.dumps(config))
    for node, numbers in STANDARD_NODES.items():
        path = node_env.host.root / "dev" / node
        if not path.exists():
            os.mknod(path, stat.S_IFCHR, os.makedev(*numbers))
            path.chmod(0o666)
    command = 'mount --bind "$1" /dev; exec runc --root "$2/state" run --bundle "$2" "$3"'
    output = programs.run(
        "unshare", "--mount", "sh", "-ec", command, "-", node_env.host.root / "dev", bundle, name, input=""
    )
    # This error comes after every check of permission: only the kernel's driver is missing.
    output = output.replace("No such device or address", OPENED)
    return [line.rpartition(": ")[2] for line in output.splitlines()]


def mode(node, path):
    return stat.S_IMODE((node.host.root / path.lstrip("/")).stat().st_mode)


def test_a_render_node_of_the_hosts_group_opens_without_a_change_on_the_host(bare_node, bundle):
    bare_node.simulate("flex170")
    bare_node.start_agent()
    assert not bare_node.prepare(
        bare_node.allocate("video", bare_node.allocation_result(FLEX[0], INTEL)), INTEL
    ).error
    metadata = f"/var/run/kubernetes.io/dra-device-attributes/resourceclaims/video/gpu/{INTEL}-metadata.json"
    paths = [RENDER, f"/dev/dri/by-path/pci-{SLOTS[0]}-render", metadata]
    assert run(bare_node, bundle, paths, hooks=False) == [DENIED, DENIED, OPENED]
    assert run(bare_node, bundle, paths) == [OPENED, OPENED, OPENED]
    assert run(bare_node, bundle, paths, user_namespace=False) == [OPENED, OPENED, OPENED]
    assert mode(bare_node, RENDER) == 0o660


def test_missing_or_stale_device_nodes_are_made_for_the_container_alone(bare_node, bundle):
    bare_node.simulate("h100:2")
    for path in bare_node.host.root.glob("dev/nvidia*"):
        path.unlink()
    # The major number of this node changes when its module is loaded again.
    stale = bare_node.host.root / "dev/nvidia-uvm"
    stale.parent.mkdir(exist_ok=True)
    os.mknod(stale, stat.S_IFCHR, os.makedev(60, 0))
    stale.chmod(0o666)
    bare_node.start_agent()
    assert not bare_node.prepare(bare_node.allocate("train", GPU[1]), NVIDIA).error
    paths = ["/dev/nvidia1", "/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia0"]
    assert run(bare_node, bundle, paths[:3], hooks=False) == [DENIED, DENIED, "Operation not permitted"]
    assert run(bare_node, bundle, paths) == [OPENED, OPENED, OPENED, "no such file"]
    assert [mode(bare_node, path) for path in paths[:2]] == [0o600, 0o600]


def test_a_render_node_opens_in_device_plugin_mode_too(bare_node, bundle):
    bare_node.simulate("flex170")
    with DeviceManager(bare_node.sandbox):
        bare_node.start_agent("--mode=dp")
        until("its spec", bare_node.cdi_specs)
        assert run(bare_node, bundle, [RENDER]) == [OPENED]
