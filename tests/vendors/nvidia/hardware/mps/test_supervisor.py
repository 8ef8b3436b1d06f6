"""The agent's orders for MPS, carried out by `gpuyard mps` with a node's control program."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from e2e.sandbox import nvidia_packages
from e2e.sandbox.names import SLOTS
from e2e.sandbox.processes import why_no_namespaces
from e2e.sandbox.waiting import until
from gpuyard.api.errors import GpuyardError
from gpuyard.domain.device_config import MPS_FOLDER, MpsConfig
from gpuyard.kubeletplugin.allocatable import variants
from gpuyard.simulator.partitions import write_mig
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.nvidia.hardware.mps.orders import MpsOrders
from gpuyard.vendors.nvidia.hardware.mps.supervisor import supervise
from tests.controller.clusterpolicy.components.test_mps import plan

PROGRAM = Path(sys.executable).with_name("gpuyard")
CONTROL = "usr/bin/nvidia-cuda-mps-control"
SERVER = "usr/sbin/nvidia-cuda-mps-server"
STAND_INS = {"stand-in 550": "550.163.01", "stand-in 570": "570.86.15"}
REAL = {"real 535": nvidia_packages.OLDER, "real 550": nvidia_packages.NEWER}


class Claim:
    """One claim on a simulated host, with the agent's side in this process and the pod's in another."""

    def __init__(self, stack, host, agent):
        self.host = host
        self._stack = stack
        self._agent = agent
        self.backend = agent.backend
        self.scan = agent.scan
        self.folder = host.root / MPS_FOLDER.lstrip("/") / "claim"
        self.folder.mkdir(parents=True)
        # A socket's path may have 107 bytes at most, so the pod knows the folder by a short name.
        self._short = Path(stack.enter_context(tempfile.TemporaryDirectory()), "mps")
        self._short.symlink_to(self.folder)

    def start_pod(self):
        self._start([PROGRAM, "mps", self._short, f"--host-root={self.host.root}"], signal.SIGTERM)

    def start_confined_pod(self, capabilities):
        """It has a process namespace of its own, and sees the host at /mnt, which any user may enter."""
        self.host.root.chmod(0o755)
        namespaces = "unshare", "--pid", "--mount-proc", "--fork", "--kill-child"
        mount = "sh", "-c", 'mount --bind "$0" /mnt && exec "$@"', self.host.root
        kept = "".join(f",+{name.lower()}" for name in capabilities)
        limits = "setpriv", "--no-new-privs", f"--bounding-set=-all{kept}", "--inh-caps=-all"
        pod = PROGRAM, "mps", f"/mnt{MPS_FOLDER}/claim", "--host-root=/mnt"
        self._start([*namespaces, *mount, *limits, *pod], signal.SIGKILL)  # unshare ignores SIGTERM.

    def _start(self, command, ending):
        pod = self._stack.enter_context(subprocess.Popen(command))
        self._stack.callback(pod.send_signal, ending)

    def prepare(self, mps, devices=None, group=0):
        daemons = self._agent.backend.mps_daemons
        self._agent.run(daemons.start("claim", group, devices or self._agent.scan(), mps))

    def ask(self, command):
        """Returns what the first group's daemon tells a client."""
        environment = {"CUDA_MPS_PIPE_DIRECTORY": str(self._short / "0/pipe")}
        program = [self.host.root / CONTROL]
        done = subprocess.run(program, input=f"{command}\n", env=environment, capture_output=True, text=True)
        return (done.stdout + done.stderr).strip()


def with_real_control_program(simulate, suite):
    try:
        packages = nvidia_packages.unpacked(suite)
    except nvidia_packages.Unavailable as error:
        pytest.skip(str(error))
    host = simulate("h100:2", driver_version=nvidia_packages.version(suite))
    shutil.copy(packages / CONTROL, host.root / CONTROL)
    return host


@pytest.fixture
def claim_on(simulate, scanner):
    with ExitStack() as stack:

        def make(program):
            if program in STAND_INS:
                host = simulate("h100:2", driver_version=STAND_INS[program])
            else:
                host = with_real_control_program(simulate, REAL[program])
            # A prepare that waited for its whole time would outlast the test's own limit.
            return Claim(stack, host, scanner("nvidia", host, driver_timeout=600))

        yield make


@pytest.mark.parametrize("program", ["stand-in 550", *REAL])
def test_an_older_driver_gets_its_limits(claim_on, program):
    claim = claim_on(program)
    claim.start_pod()
    claim.prepare(MpsConfig(25, 1500, {"1": 512}))
    assert claim.ask("get_default_active_thread_percentage") == "25.0"
    assert [claim.ask(f"get_default_device_pinned_mem_limit {device}") for device in (0, 1)] == ["1G", "512M"]


@pytest.mark.parametrize("program", ["stand-in 550", *REAL])
def test_a_setting_that_an_older_driver_refuses_fails_the_prepare(claim_on, program):
    claim = claim_on(program)
    claim.start_pod()
    claim.prepare(MpsConfig(25))
    with pytest.raises(GpuyardError, match=r"has no multi-user mode; .*sharing\.mpsConfig\.multiUser"):
        claim.prepare(MpsConfig(multi_user=True), group=1)
    with pytest.raises(GpuyardError, match=r"refused 0 for .*ThreadPercentage, and still reports '100\.0'"):
        claim.prepare(MpsConfig(0))
    assert claim.ask("get_default_active_thread_percentage") == "Cannot find MPS control daemon process"

    claim.prepare(MpsConfig(100))
    assert claim.ask("get_default_active_thread_percentage") == "100.0"


def test_the_real_daemon_finds_its_server(claim_on):
    claim = claim_on("real 550")
    # The real server is not run: as root, its libcuda would make device nodes on this machine.
    server = claim.host.root / SERVER
    server.parent.mkdir(exist_ok=True)
    server.write_text('#!/bin/sh\nls "$LD_LIBRARY_PATH" >"$CUDA_MPS_LOG_DIRECTORY/libraries"\n')
    server.chmod(0o755)
    claim.start_pod()
    claim.prepare(MpsConfig(40))
    claim.ask(f"start_server -uid {os.getuid()}")
    until("the server to run", lambda: "libcuda.so.1" in (claim.folder / "0/libraries").read_text())


def test_a_real_daemon_that_has_ended_comes_back_with_its_limits(claim_on):
    claim = claim_on("real 550")
    claim.start_pod()
    claim.prepare(MpsConfig(40))
    claim.ask("quit")
    until("the daemon to be back", lambda: claim.ask("get_default_active_thread_percentage") == "40.0")


def test_an_earlier_releases_order_is_left_in_place(claim_on):
    claim = claim_on("stand-in 570")
    devices = [card.nvml["uuid"] for card in claim.host.machine.cards]
    stored = json.dumps({"version": 1, "devices": devices, "multiUser": True, "commands": []})
    (claim.folder / "0/pipe").mkdir(parents=True)
    (claim.folder / "0/order.json").write_text(stored)
    log = claim.folder / "0/control.log"
    log.write_bytes(b"\n" * 2**21)
    claim.start_pod()
    claim.prepare(MpsConfig(multi_user=True))
    assert (claim.folder / "0/order.json").read_text() == stored
    until("the large log to be emptied", lambda: log.stat().st_size == 0)


def test_the_pod_gets_the_device_nodes_of_its_clients(claim_on, scanner):
    claim = claim_on("stand-in 570")
    write_mig(claim.host.root, SLOTS[1], [(9, 4, [3])])
    agent = scanner("nvidia", claim.host, driver_timeout=0.5)
    (partition,) = variants.existing_devices(claim.scan()[1])
    edits = agent.backend.mps_daemons.pod_edits("claim", {2: [partition]})
    clients = claim.backend.shared_edits().nodes + claim.backend.device_edits(partition, admin=False).nodes
    assert edits.nodes == clients
    assert sum("nvidia-cap" in node.path for node in edits.nodes) == 2
    assert {mount.container_path: mount.writable for mount in edits.mounts} == {
        "/mps": False,
        **dict.fromkeys(("/mps/attended", "/mps/2", "/mps/2/pipe", "/dev/shm"), True),
    }
    assert all(Path(mount.host_path).exists() for mount in edits.mounts)


def test_the_pod_ends_if_it_lacks_a_device_node_of_its_order(claim_on, scanner, tmp_path):
    claim = claim_on("stand-in 570")
    agent = scanner("nvidia", claim.host, driver_timeout=0.01)
    with pytest.raises(GpuyardError, match="does not run yet"):
        agent.run(agent.backend.mps_daemons.start("claim", 2, claim.scan(), MpsConfig()))
    with pytest.raises(GpuyardError, match="this container has no /dev/nvidiactl"):
        supervise(Host(claim.host.root), claim.folder, tmp_path)


def test_the_agent_opens_only_regular_files_in_the_pods_folders(claim_on, scanner, tmp_path):
    claim = claim_on("stand-in 570")
    token = tmp_path / "token"
    token.write_text("the agent's token")
    group = claim.folder / "0"
    group.mkdir()
    for name in (".order.json", "order.json"):
        (group / name).symlink_to(token)
    orders = MpsOrders(Host(claim.host.root, driver_timeout=0.01))
    gpus = claim.scan()
    for _ in range(2):
        with pytest.raises(GpuyardError, match="has not started: its pod"):
            asyncio.run(orders.start("claim", 0, gpus, MpsConfig()))
        if not (group / "error").is_symlink():
            (group / "error").symlink_to(token)
            os.mkfifo(group / "refusal")
    assert token.read_text() == "the agent's token"


@pytest.mark.skipif(bool(why_no_namespaces()), reason="confining a process needs root")
@pytest.mark.parametrize("program", REAL)
def test_the_pods_capabilities_let_the_real_daemon_serve_another_user(claim_on, program):
    claim = claim_on(program)
    server = claim.host.root / SERVER
    server.parent.mkdir(exist_ok=True)
    server.write_text('#!/bin/sh\nid -u >"$CUDA_MPS_LOG_DIRECTORY/../shm/user"\n')
    server.chmod(0o755)
    (container,) = plan(allowed=True).objects[1]["spec"]["template"]["spec"]["containers"]
    claim.start_confined_pod(container["securityContext"]["capabilities"]["add"])
    claim.prepare(MpsConfig(40))
    assert claim.ask("get_default_active_thread_percentage") == "40.0"
    claim.ask("start_server -uid 1234")
    until("the server to run", lambda: (claim.folder / "shm/user").read_text() == "1234\n")
