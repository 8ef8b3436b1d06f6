"""`gpuyard agent`."""

import gc
import os
import re
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from gpuyard.api.health import XidClass
from gpuyard.api.modes import MODE_LABEL, MigStrategy, Mode
from gpuyard.api.nvsentinel import DEVICES_ANNOTATION, METADATA_PATH
from gpuyard.cli import options
from gpuyard.cli.gpuyard import agent_flags, agent_otlp_flags
from gpuyard.cli.gpuyard.json_logs import json_logging
from gpuyard.cli.options import option, seconds_option
from gpuyard.domain.agent_config import AgentConfig, HealthSettings
from gpuyard.kubeletplugin.config import STATE_FOLDER, InventorySettings, OtlpSettings, Settings
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.registry import VENDORS


def _host(value: str | None) -> str | None:
    if value and not re.fullmatch(r"[A-Za-z0-9.-]+|[0-9A-Fa-f.]*:[0-9A-Fa-f.]*:[0-9A-Fa-f:.]*", value):
        raise typer.BadParameter("give a host's name or address, with no scheme or port")
    return value


def _health(flag: str, help: str, **more: Any) -> Any:
    return option(flag, help, rich_help_panel="Health", **more)


def _otlp(name: str, help: str, **more: Any) -> Any:
    return option(f"--otlp-{name}", help, rich_help_panel="OTLP", **more)


def agent(
    node_name: Annotated[
        str, option("--node-name", "This node's name.", also="NODE_NAME", callback=options.parse_node_name)
    ],
    host_root: options.HostRoot = Path("/"),
    runtime_host_root: Annotated[
        Path | None,
        option(
            "--runtime-host-root",
            "The host root as the container runtime sees it, if that differs: / when the agent is in a pod.",
            metavar="DIR",
        ),
    ] = None,
    driver_root: options.DriverRoot = None,
    kubelet_root: options.KubeletRoot = Path("/var/lib/kubelet"),
    device_plugin_dir: options.DevicePluginDir = None,
    cdi_dir: options.CdiDir = Path("/var/run/cdi"),
    mode: Annotated[
        Mode,
        option("--mode", f"How GPUs are offered, unless the Node has {MODE_LABEL}.", case_sensitive=False),
    ] = Mode.DRA,
    vendors: Annotated[str, option("--vendors", "Whose GPUs.", metavar="VENDOR,...")] = ",".join(VENDORS),
    allow_ids: Annotated[
        str, option("--allow-ids", "Of a vendor's GPUs, offer only these models.", metavar="VENDOR:ID,...")
    ] = "",
    deny_ids: Annotated[
        str, option("--deny-ids", "Do not offer these models.", metavar="VENDOR:ID,...")
    ] = "",
    by_path: Annotated[
        str,
        option("--by-path", "In dp mode, /dev/dri/by-path: single, all or none.", metavar="VENDOR:MODE,..."),
    ] = "",
    monitoring_resources: Annotated[
        bool, option("--monitoring-resources", "In dp mode, offer the vendors' monitoring resources too.")
    ] = False,
    on_demand: Annotated[
        bool, option("--mig-on-demand", "In dra mode, make MIG instances when they are claimed.")
    ] = False,
    strategy: Annotated[
        MigStrategy, option("--mig-strategy", "For dp mode.", case_sensitive=False)
    ] = MigStrategy.SINGLE,
    layout_file: Annotated[
        Path | None, option("--mig-config", "In mig-parted's format.", metavar="FILE")
    ] = None,
    rebinding: Annotated[bool, option("--manage-binding", "Bind GPUs to VFIO for claims, and back.")] = False,
    allow_mps: Annotated[bool, option("--allow-mps", "Prepare claims that ask for MPS.")] = False,
    runtime_socket: Annotated[
        Path | None,
        option("--runtime-socket", "To check that CDI is on, if it is not found.", metavar="FILE"),
    ] = None,
    injected_driver: Annotated[
        bool, option("--injected-driver", "Read the GPUs through a driver that is in this container.")
    ] = False,
    metadata_file: Annotated[bool, option("--metadata-file", f"Write {METADATA_PATH}.")] = False,
    output_path: Annotated[
        Path | None, option("--output-path", "Write that file here instead.", metavar="FILE")
    ] = None,
    pod_annotation: Annotated[
        bool,
        typer.Option(help=f"Keep {DEVICES_ANNOTATION} on pods.", envvar="GPUYARD_POD_ANNOTATION"),
    ] = True,
    max_failures: Annotated[
        int, option("--pod-mapper-max-consecutive-failures", "For how many intervals that may fail.", min=1)
    ] = 10,
    pod_interval: Annotated[float, seconds_option("--pod-mapper-interval", "How long those are.")] = 30,
    kubeconfig: Annotated[
        str | None,
        option("--kubeconfig", "On a host. It needs verified TLS and a credential.", metavar="FILE"),
    ] = None,
    kubelet_kubeconfig: Annotated[
        str | None, option("--kubelet-kubeconfig", "The same, to list pods from the kubelet.", metavar="FILE")
    ] = None,
    kubelet_host: Annotated[
        str | None,
        option(
            "--kubelet-host",
            "In a pod, list pods from the kubelet here.",
            also="KUBELET_HOST",
            metavar="HOST",
            callback=_host,
        ),
    ] = None,
    own_pod: Annotated[
        str | None, option("--own-pod", "This agent's pod: the records' source.", metavar="NAMESPACE/NAME")
    ] = None,
    metrics_port: options.MetricsPort = 9400,
    metrics_address: options.MetricsAddress = None,
    rescan_interval: Annotated[
        float, seconds_option("--rescan-interval", "How often to look at the GPUs unasked.")
    ] = 5,
    check_interval: Annotated[
        float | None,
        seconds_option(
            "--check-interval", "How often to measure them. Unset, it is 5 or a shorter rescan interval."
        ),
    ] = None,
    core_celsius: Annotated[int, _health("--core-temperature-threshold", "In °C.", min=1, max=130)] = 100,
    memory_celsius: Annotated[int, _health("--memory-temperature-threshold", "In °C.", min=1, max=130)] = 100,
    hardware_xids: Annotated[
        str, _health("--hardware-xids", "These take a GPU out of service.", metavar="N,...")
    ] = "",
    application_xids: Annotated[
        str, _health("--application-xids", "These are recorded against its pods.", metavar="N,...")
    ] = "",
    ignored_xids: Annotated[str, _health("--ignored-xids", "These are only counted.", metavar="N,...")] = "",
    unknown_xids: Annotated[
        XidClass | None,
        _health(
            "--unknown-xids", "What those in no table are. By default they only warn.", case_sensitive=False
        ),
    ] = None,
    no_fabric_wait: Annotated[
        bool, _health("--no-wait-for-fabric", "Offer a GPU even if its NVLink fabric is not up.")
    ] = False,
    no_taints: Annotated[
        bool, _health("--no-device-taints", "Withdraw a bad GPU, even if it could be tainted.")
    ] = False,
    no_vendor_metrics: Annotated[
        str, option("--no-vendor-metrics", "Leave out their exporters' names.", metavar="VENDOR,...")
    ] = "",
    forced_vendor_metrics: Annotated[
        str, option("--vendor-metrics", "Serve those names even in the mode none.", metavar="VENDOR,...")
    ] = "",
    otlp_endpoint: Annotated[
        str | None, _otlp("endpoint", "Push metrics and logs here.", metavar="URL")
    ] = None,
    otlp_protocol: Annotated[
        agent_otlp_flags.Protocol, _otlp("protocol", "How.", case_sensitive=False)
    ] = agent_otlp_flags.Protocol.HTTP,
    otlp_headers: Annotated[
        list[str] | None, _otlp("header", "With its value in a file.", metavar="NAME=FILE")
    ] = None,
    otlp_ca: Annotated[Path | None, _otlp("ca", "In place of the system's.", metavar="FILE")] = None,
    otlp_cert: Annotated[Path | None, _otlp("client-cert", "For mutual TLS.", metavar="FILE")] = None,
    otlp_key: Annotated[Path | None, _otlp("client-key", "Its key.", metavar="FILE")] = None,
    otlp_name: Annotated[
        str | None, _otlp("server-name", "Checked in place of the host.", metavar="NAME")
    ] = None,
    otlp_skip_verify: Annotated[
        bool, _otlp("insecure-skip-verify", "Trust any server. Not for gRPC.")
    ] = False,
    otlp_interval: Annotated[float, seconds_option("--otlp-interval", "How often to push.")] = 15,
    driver_timeout: options.DriverTimeout = 10,
    api_timeout: options.ApiTimeout = 10,
    stall_timeout: options.StallTimeout = 60,
    log_level: options.LogLevel = options.Level.INFO,
) -> None:
    """Publish this node's GPUs and hand them to pods."""
    offered = AgentConfig(
        vendors=agent_flags.vendors(vendors),
        mode=mode,
        allow_ids=agent_flags.device_ids(allow_ids, "--allow-ids"),
        deny_ids=agent_flags.device_ids(deny_ids, "--deny-ids"),
        by_path=agent_flags.by_path(by_path),
        resource_monitoring=monitoring_resources,
        mig_on_demand=on_demand,
        manage_binding=rebinding,
        allow_mps=allow_mps,
        mig_strategy=strategy,
    )
    inventory = InventorySettings(
        metadata_path=output_path.absolute()
        if output_path
        else Path(METADATA_PATH)
        if metadata_file
        else None,
        pod_annotation=pod_annotation,
        pod_interval=pod_interval,
        max_failures=max_failures,
        kubelet_kubeconfig=kubelet_kubeconfig,
        kubelet_host=kubelet_host,
        agent_pod=own_pod,
    )
    lists = {
        XidClass.HARDWARE: hardware_xids,
        XidClass.APPLICATION: application_xids,
        XidClass.IGNORED: ignored_xids,
    }
    check_interval = check_interval or min(rescan_interval, 5)
    health = HealthSettings(
        check_interval,
        core_celsius,
        memory_celsius,
        agent_otlp_flags.xids(lists),
        unknown_xids,
        not no_taints,
        not no_fabric_wait,
    )
    vendor_metrics = set(VENDORS) - set(agent_flags.vendors(no_vendor_metrics, "--no-vendor-metrics"))
    observer_metrics = set(agent_flags.vendors(forced_vendor_metrics, "--vendor-metrics"))
    if both := sorted(observer_metrics - vendor_metrics):
        raise typer.BadParameter(f"{both[0]} is in --no-vendor-metrics too", param_hint="--vendor-metrics")
    otlp = OtlpSettings(
        endpoint=otlp_endpoint or "",
        grpc=otlp_protocol is agent_otlp_flags.Protocol.GRPC,
        headers=agent_otlp_flags.headers(otlp_headers or (), otlp_protocol),
        ca_file=otlp_ca,
        certificate=otlp_cert,
        key=otlp_key,
        server_name=otlp_name,
        skip_verify=otlp_skip_verify,
        interval=otlp_interval,
    )
    gateway = agent_otlp_flags.checked(otlp) if otlp_endpoint else None
    if kubelet_kubeconfig and not kubeconfig and "KUBERNETES_SERVICE_HOST" not in os.environ:
        raise typer.BadParameter("on a host it needs --kubeconfig too", param_hint="--kubelet-kubeconfig")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # Until the agent has something to clean up.
    # gRPC reads these on import. Its own log is not JSON, and we exec at once after every fork.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

    import asyncio

    from gpuyard.kubeletplugin.main import run

    gc.freeze()  # What was imported stays for good; collections need not walk it.
    with json_logging(log_level):
        settings = Settings(
            node_name=node_name,
            config=offered,
            host=Host(
                host_root.resolve(),
                runtime_host_root,
                driver_root,
                driver_timeout,
                injected_driver,
                hook_dir=kubelet_root.absolute() / STATE_FOLDER / "hooks",
            ),
            kubelet_root=kubelet_root.absolute(),
            device_plugin_dir=device_plugin_dir.absolute() if device_plugin_dir else None,
            cdi_dir=cdi_dir.absolute(),
            inventory=inventory,
            health=health,
            vendor_metrics=vendor_metrics,
            observer_metrics=observer_metrics,
            otlp=gateway,
            mig_config_file=layout_file,
            runtime_socket=runtime_socket,
            kubeconfig=kubeconfig or (None if kubelet_kubeconfig else os.environ.get("KUBECONFIG")),
            strict_kubeconfig=bool(kubeconfig),
            metrics_address=metrics_address,
            metrics_port=metrics_port,
            rescan_interval=rescan_interval,
            api_timeout=api_timeout,
            stall_timeout=stall_timeout,
        )
        asyncio.run(run(settings))
