"""The commands that the controller's pods run on nodes."""

import hashlib
import json
import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from gpuyard.api.errors import GpuyardError
from gpuyard.cli import options
from gpuyard.cli.gpuyard.json_logs import json_logging
from gpuyard.cli.options import option, seconds_option
from gpuyard.vendors.hardware.host import Host


def mps(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The claim's, which the agent writes to.")],
    dev: Annotated[
        Path | None, option("--dev", "Exit if this folder lacks a device node that is needed.", metavar="DIR")
    ] = None,
    host_root: options.HostRoot = Path("/"),
    driver_root: options.DriverRoot = None,
    driver_timeout: options.DriverTimeout = 10,
    log_level: options.LogLevel = options.Level.INFO,
) -> None:
    """Run one claim's MPS daemons. The controller starts this where it is needed."""
    from gpuyard.vendors.nvidia.hardware.mps.supervisor import supervise

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with json_logging(log_level):
        supervise(Host(host_root.resolve(), None, driver_root, driver_timeout), folder.absolute(), dev)


def runtime(
    configure: Annotated[
        str,
        option("--configure", "Of containerd, crio and docker. The others are restored.", metavar="NAME,..."),
    ] = "",
    configs: Annotated[
        list[str] | None, option("--config", "If it is not the usual.", metavar="NAME=FILE")
    ] = None,
    sockets: Annotated[list[str] | None, option("--socket", "The same.", metavar="NAME=FILE")] = None,
    handlers: Annotated[list[str] | None, option("--handler", "To add.", metavar="NAME=PROGRAM")] = None,
    default: Annotated[str | None, option("--default-handler", "One of those.", metavar="NAME")] = None,
    hook: Annotated[str | None, option("--hook", "A prestart hook for CRI-O.", metavar="PROGRAM")] = None,
    reload_timeout: Annotated[
        float, seconds_option("--reload-timeout", "For a runtime to serve again.")
    ] = 60,
    check_only: Annotated[
        bool, option("--check-only", "Restart nothing, and be ready only while nothing has to change.")
    ] = False,
    once: Annotated[bool, option("--once", "Make the changes, and exit.")] = False,
    host_root: options.HostRoot = Path("/"),
    metrics_port: options.MetricsPort = 8080,
    metrics_address: options.MetricsAddress = None,
    log_level: options.LogLevel = options.Level.INFO,
) -> None:
    """Turn CDI on in this node's container runtimes, and keep it so."""
    import asyncio

    from gpuyard.kubeletplugin.containerruntime import base, service
    from gpuyard.kubeletplugin.containerruntime.containerd import Containerd

    if check_only and once:
        raise typer.BadParameter("it cannot be combined with --check-only", param_hint="--once")
    host, names = Host(host_root.resolve()), set(configure.lower().replace(",", " ").split())
    known = Containerd, base.Crio, base.Docker
    if unknown := names - {kind.name for kind in known}:
        raise typer.BadParameter(f"{min(unknown)!r} is not a runtime", param_hint="--configure")
    files, places = _pairs(configs, "--config"), _pairs(sockets, "--socket")
    wanted = base.DesiredConfig(_pairs(handlers, "--handler"), default, hook)
    each: dict[base.ContainerRuntime, base.DesiredConfig | None] = {
        kind(host, files.get(kind.name), places.get(kind.name)): wanted if kind.name in names else None
        for kind in known
    }
    each[base.CrioHook(host, None, places.get("crio"))] = wanted if "crio" in names else None
    with json_logging(log_level):
        if once:
            print("\n".join(asyncio.run(service.run_once(each, reload_timeout))))
        else:
            asyncio.run(
                service.run(each, reload_timeout, metrics_address, metrics_port, may_restart=not check_only)
            )


def validate(
    expected: Annotated[
        list[str] | None, option("--expect", "Unset is whatever is there.", metavar="VENDOR=COUNT")
    ] = None,
    linked: Annotated[
        list[str] | None, option("--linked", "GPUs that must reach each other.", metavar="SLOT,...")
    ] = None,
    report: Annotated[
        Path | None, option("--report", "Write the stages here too, as JSON.", metavar="FILE")
    ] = None,
    dev: Annotated[Path, option("--dev", "Where the device nodes are.", metavar="DIR")] = Path("/dev"),
) -> None:
    """Test the GPUs that this container has. It exits with 0 only if they pass."""
    from gpuyard.domain import validation_stages
    from gpuyard.vendors import registry

    given = _pairs(expected, "--expect")
    if any(vendor not in registry.VENDORS or not count.isdecimal() for vendor, count in given.items()):
        raise typer.BadParameter("give a vendor and a number, as nvidia=8", param_hint="--expect")
    counts = {vendor: int(count) for vendor, count in given.items()}
    groups = [group.split(",") for group in linked or ()]
    found = [
        s
        for v, n in counts.items()
        for s in validation_stages.run_checks(v, registry.validation_checks(v, dev, n, groups))
    ]
    for vendor in () if counts else registry.VENDORS:
        own = list(validation_stages.run_checks(vendor, registry.validation_checks(vendor, dev, 1, groups)))
        found += [] if own[0].message.endswith(validation_stages.MISSING_DEVICE_NODES_HINT) else own
    if not found:
        found = [
            validation_stages.ValidationStage(
                "any",
                validation_stages.INJECTION_STAGE,
                validation_stages.StageResult.FAILED,
                f"the container has no GPU; {validation_stages.MISSING_DEVICE_NODES_HINT}",
            )
        ]
    print("\n".join(map(str, found)))
    if report:
        report.write_text(json.dumps(list(map(asdict, found))))
    raise typer.Exit(validation_stages.overall_result(found) is not validation_stages.StageResult.PASSED)


def reset(
    slots: Annotated[list[str], typer.Argument(metavar="PCI_ADDRESS...")],
    host_root: options.HostRoot = Path("/"),
    driver_root: options.DriverRoot = None,
    timeout: Annotated[float, seconds_option("--timeout", "For each GPU.")] = 300,
) -> None:
    """Reset idle NVIDIA GPUs with the node's own nvidia-smi. Persistence mode is off meanwhile."""
    import asyncio

    from gpuyard.domain.pci import pci_address
    from gpuyard.vendors.nvidia.hardware.driver.installation import find_driver
    from gpuyard.vendors.nvidia.hardware.smi import persistence

    if wrong := [slot for slot in slots if not pci_address(slot)]:
        raise typer.BadParameter(f"{wrong[0]!r:.40} is not a PCI address")
    driver = find_driver(Host(host_root.resolve(), None, driver_root))
    addresses = list(dict.fromkeys(pci_address(slot) or slot for slot in slots))
    # A pod that is told to end still turns persistence mode on again, as after Ctrl-C.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    print(asyncio.run(persistence.reset(driver, addresses, timeout * len(addresses))), end="")


def verify(files: Annotated[list[str], typer.Argument(metavar="FILE[=sha256:HEX]...")]) -> None:
    """Check that firmware files are there, and have these checksums."""
    for name, _, wanted in (file.partition("=") for file in files):
        try:
            with Path(name).open("rb") as file:
                found = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
        except OSError as error:
            raise GpuyardError(f"{Path(name).name} cannot be read: {error.strerror}") from None
        if wanted and found != wanted:
            raise GpuyardError(f"{Path(name).name} has the checksum {found}, and not {wanted}")


def _pairs(items: list[str] | None, flag: str) -> dict[str, str]:
    if wrong := [item for item in items or () if "=" not in item]:
        raise typer.BadParameter(f"{wrong[0]!r:.40} has no =", param_hint=flag)
    return dict(item.split("=", 1) for item in items or ())
