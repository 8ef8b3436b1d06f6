"""Tests what a container would get: the files of the CDI spec, and the validator's stages."""

import json
import os
import stat
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.cli.gpuyard.selftest.compare import Verdict
from gpuyard.domain.container_edits import ContainerEdits, DeviceNode
from gpuyard.domain.gpu import Gpu
from gpuyard.vendors.hardware import child_process
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.selftest.inspector import Finding, Inspector, Outcome

_VALIDATOR_TIMEOUTS = 3


def check_files(inspector: Inspector, edits: Sequence[ContainerEdits]) -> list[Verdict]:
    nodes = list(dict.fromkeys(node for some in edits for node in some.nodes))
    sources = list(dict.fromkeys(mount.host_path for some in edits for mount in some.mounts))
    hooks = list(dict.fromkeys(hook.host_path for some in edits for hook in some.hooks))
    verdicts = [verdict for node in nodes for verdict in _check_node(inspector, node)]
    verdicts += [
        (Outcome.FAILED, f"{path} is to be mounted, and does not exist")
        for path in sources
        if not Path(path).exists()
    ]
    verdicts += [
        (Outcome.FAILED, f"the hook {path} does not exist, or is not executable")
        for path in hooks
        if not (Path(path).is_file() and Path(path).stat().st_mode & stat.S_IXUSR)
    ]
    if not any(outcome is Outcome.FAILED for outcome, _ in verdicts):
        counts = f"device nodes: {len(nodes) - len(verdicts)}, mounts: {len(sources)}, hooks: {len(hooks)}"
        verdicts.insert(0, (Outcome.PASSED, f"the spec's files exist ({counts})"))
    return verdicts + [(Outcome.WARNING, sentence) for some in edits for sentence in some.missing]


def _check_node(inspector: Inspector, node: DeviceNode) -> Iterator[Verdict]:
    if not (path := inspector.find_node(node.path)):
        if inspector.is_essential(node.path):
            yield Outcome.FAILED, f"{node.path} does not exist"
        else:
            yield Outcome.WARNING, f"{node.path} does not exist here, so its numbers cannot be checked"
    elif stat.S_ISCHR((status := path.stat()).st_mode) and status.st_rdev != os.makedev(
        node.major, node.minor
    ):
        numbers = f"{os.major(status.st_rdev)}:{os.minor(status.st_rdev)}"
        yield Outcome.FAILED, f"{node.path} is device {numbers}, and the spec has {node.major}:{node.minor}"


async def validate(
    host: Host, inspector: Inspector, devices: Sequence[Gpu], edits: Sequence[ContainerEdits], folder: Path
) -> list[Finding]:
    """Run `gpuyard validate` in a child process, on the nodes of `edits`. Raises Skip or GpuyardError."""
    dev, driver, report = folder / "dev", folder / "driver", folder / "stages.json"
    driver.mkdir(parents=True)
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("GPUYARD_", "CUDA_"))
    }
    environment |= inspector.validator_environment(devices, driver)
    for path in {"/dev/infiniband", *(node.path for some in edits for node in some.nodes)}:
        (link := dev / path.removeprefix("/dev/")).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(inspector.find_node(path) or host.path(path))
    vendor, groups = devices[0].vendor, {gpu.link_group for gpu in devices if gpu.link_group}
    command = [sys.executable, "-P", "-m", "gpuyard.cli", "validate", f"--expect={vendor}={len(devices)}"]
    command += [
        f"--linked={','.join(g.address for g in devices if g.link_group == name)}" for name in sorted(groups)
    ]
    command += [f"--dev={dev}", f"--report={report}"]
    ended = await child_process.run(
        "the validator", command, environment, host.driver_timeout * _VALIDATOR_TIMEOUTS
    )
    if not report.exists():
        raise GpuyardError(f"the validator ended with status {ended.status}: {ended.output_tail}")
    stages = json.loads(report.read_text())
    return [
        Finding(vendor, stage["name"], None, Outcome(stage["result"]), stage["message"]) for stage in stages
    ]
