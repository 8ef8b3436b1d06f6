"""Tests what a container would be given: the files in the CDI spec, and GPUs that pass the validator."""

import json
import os
import stat
import sys
from collections.abc import Sequence
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.cli.gpuyard.selftest.compare import Verdict
from gpuyard.domain.container_edits import ContainerEdits, DeviceNode
from gpuyard.domain.gpu import Gpu
from gpuyard.vendors.hardware import child_process
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.selftest.inspector import Finding, Inspector, Outcome

# The validator makes many calls into the driver, so it gets this many times --driver-timeout.
_VALIDATOR_TIMEOUT_FACTOR = 3


def check_files(inspector: Inspector, all_edits: Sequence[ContainerEdits]) -> list[Verdict]:
    """Check that the device nodes, the mounts' sources and the hooks exist on the host."""
    nodes = dict.fromkeys(node for edits in all_edits for node in edits.nodes)
    mount_sources = dict.fromkeys(mount.host_path for edits in all_edits for mount in edits.mounts)
    hooks = dict.fromkeys(hook.host_path for edits in all_edits for hook in edits.hooks)

    verdicts = list(filter(None, (_check_node(inspector, node) for node in nodes)))
    good_nodes = len(nodes) - len(verdicts)
    for path in mount_sources:
        if not Path(path).exists():
            verdicts.append((Outcome.FAILED, f"{path} is to be mounted, and does not exist"))
    for path in hooks:
        if not (Path(path).is_file() and Path(path).stat().st_mode & stat.S_IXUSR):
            verdicts.append((Outcome.FAILED, f"the hook {path} does not exist, or is not executable"))
    if all(outcome is not Outcome.FAILED for outcome, _ in verdicts):
        counts = f"device nodes: {good_nodes}, mounts: {len(mount_sources)}, hooks: {len(hooks)}"
        verdicts.insert(0, (Outcome.PASSED, f"the spec's files exist ({counts})"))
    return verdicts + [(Outcome.WARNING, sentence) for edits in all_edits for sentence in edits.missing]


def _check_node(inspector: Inspector, node: DeviceNode) -> Verdict | None:
    path = inspector.find_node(node.path)
    if not path:
        if inspector.is_essential(node.path):
            return Outcome.FAILED, f"{node.path} does not exist"
        return Outcome.WARNING, f"{node.path} does not exist here, so its numbers cannot be checked"
    status = path.stat()
    if stat.S_ISCHR(status.st_mode) and status.st_rdev != os.makedev(node.major, node.minor):
        numbers = f"{os.major(status.st_rdev)}:{os.minor(status.st_rdev)}"
        return Outcome.FAILED, f"{node.path} is device {numbers}, and the spec has {node.major}:{node.minor}"
    return None


async def run_validator(
    host: Host,
    inspector: Inspector,
    devices: Sequence[Gpu],
    all_edits: Sequence[ContainerEdits],
    scratch: Path,
) -> list[Finding]:
    """Run `gpuyard validate` in a child process that sees only the device nodes of `all_edits`.

    Raise StageSkipped if the validator cannot run on this host, and GpuyardError if it crashes.
    """
    driver_folder = scratch / "driver"
    driver_folder.mkdir(parents=True)
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("GPUYARD_", "CUDA_"))
    }
    environment |= inspector.validator_environment(devices, driver_folder)

    dev_folder = scratch / "dev"
    for path in {"/dev/infiniband", *(node.path for edits in all_edits for node in edits.nodes)}:
        link = dev_folder / path.removeprefix("/dev/")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(inspector.find_node(path) or host.path(path))

    vendor = devices[0].vendor
    report = scratch / "stages.json"
    command = [sys.executable, "-P", "-m", "gpuyard.cli", "validate", f"--expect={vendor}={len(devices)}"]
    for group in sorted({device.link_group for device in devices if device.link_group}):
        addresses = [device.address for device in devices if device.link_group == group]
        command.append(f"--linked={','.join(addresses)}")
    command += [f"--dev={dev_folder}", f"--report={report}"]
    timeout = host.driver_timeout * _VALIDATOR_TIMEOUT_FACTOR
    finished = await child_process.run("the validator", command, environment, timeout)
    if not report.exists():
        raise GpuyardError(f"the validator ended with status {finished.status}: {finished.output_tail}")
    return [
        Finding(vendor, stage["name"], None, Outcome(stage["result"]), stage["message"])
        for stage in json.loads(report.read_text())
    ]
