"""`gpuyard runtime`: turns CDI on in a node's container runtimes, or undoes that."""

from pathlib import Path
from typing import Annotated

import typer

from gpuyard.cli import options
from gpuyard.cli.gpuyard.json_logs import json_logging
from gpuyard.cli.options import option, parse_pairs, seconds_option
from gpuyard.vendors.hardware.host import Host


def runtime(
    configure: Annotated[
        str,
        option(
            "--configure",
            "Configure these of containerd, crio and docker. Earlier edits of the others are undone.",
            metavar="NAME,...",
        ),
    ] = "",
    configs: Annotated[
        list[str] | None,
        option("--config", "Edit this file for that runtime, and not its usual one.", metavar="NAME=FILE"),
    ] = None,
    sockets: Annotated[
        list[str] | None,
        option("--socket", "Reach that runtime at this socket, and not its usual one.", metavar="NAME=FILE"),
    ] = None,
    handlers: Annotated[
        list[str] | None,
        option(
            "--handler", "Add a runtime handler that runs this program of the host.", metavar="NAME=PROGRAM"
        ),
    ] = None,
    default_handler: Annotated[
        str | None, option("--default-handler", "Make this --handler the runtime's default.", metavar="NAME")
    ] = None,
    hook: Annotated[
        str | None, option("--hook", "Have CRI-O run this program as a prestart hook.", metavar="PROGRAM")
    ] = None,
    reload_timeout: Annotated[
        float, seconds_option("--reload-timeout", "Undo an edit if the runtime is not back after this long.")
    ] = 60,
    check_only: Annotated[
        bool, option("--check-only", "Restart nothing, and be ready only while nothing has to change.")
    ] = False,
    once: Annotated[bool, option("--once", "Make the changes and exit, without checking again.")] = False,
    host_root: options.HostRoot = Path("/"),
    metrics_port: options.MetricsPort = 8080,
    metrics_address: options.MetricsAddress = None,
    log_level: options.LogLevel = options.Level.INFO,
) -> None:
    """Turn CDI on in this node's container runtimes, and keep it on."""
    import asyncio

    from gpuyard.kubeletplugin.containerruntime import service
    from gpuyard.kubeletplugin.containerruntime.base import DesiredConfig

    if check_only and once:
        raise typer.BadParameter("it cannot be combined with --check-only", param_hint="--once")
    names = set(configure.lower().replace(",", " ").split())
    known = [runtime_type.name for runtime_type in service.RUNTIME_TYPES]
    if unknown := names.difference(known):
        raise typer.BadParameter(
            f"{min(unknown)!r} is not one of {', '.join(known)}", param_hint="--configure"
        )
    targets = service.build_targets(
        Host(host_root.resolve()),
        names,
        DesiredConfig(parse_pairs(handlers, "--handler"), default_handler, hook),
        config_files=parse_pairs(configs, "--config"),
        sockets=parse_pairs(sockets, "--socket"),
    )
    with json_logging(log_level):
        if once:
            print("\n".join(asyncio.run(service.run_once(targets, reload_timeout))))
        else:
            asyncio.run(
                service.run(
                    targets, reload_timeout, metrics_address, metrics_port, may_restart=not check_only
                )
            )
