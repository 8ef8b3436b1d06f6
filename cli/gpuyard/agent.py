"""`gpuyard agent`: turns the flags into the agent's settings, and runs it."""

import gc
import os
import re
import signal
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from gpuyard.api.health import XidClass
from gpuyard.api.modes import MODE_LABEL, MigStrategy, Mode
from gpuyard.api.nvsentinel import DEVICES_ANNOTATION, METADATA_PATH
from gpuyard.cli import options
from gpuyard.cli.gpuyard import agent_flags, agent_otlp_flags
from gpuyard.cli.gpuyard.agent_otlp_flags import Protocol
from gpuyard.cli.gpuyard.json_logs import json_logging
from gpuyard.cli.options import option, seconds_option
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.kubeletplugin.config import STATE_FOLDER, InventorySettings, OtlpSettings, Settings
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.registry import VENDORS
from gpuyard.vendors.running_operators import RunningOperators

_DEFAULTS = AgentConfig()
_POLICY_PANEL = "Advertising GPUs"
_HEALTH_PANEL = "Health"
_PODS_PANEL = "Pods and NVSentinel"
_OTLP_PANEL = "OTLP"

_policy = partial(option, rich_help_panel=_POLICY_PANEL)
_health = partial(option, rich_help_panel=_HEALTH_PANEL)
_pods = partial(option, rich_help_panel=_PODS_PANEL)
_otlp = partial(option, rich_help_panel=_OTLP_PANEL)


def _parse_host(value: str | None) -> str | None:
    if value and not re.fullmatch(r"[A-Za-z0-9.-]+|[0-9A-Fa-f.]*:[0-9A-Fa-f.]*:[0-9A-Fa-f:.]*", value):
        raise typer.BadParameter("give a host's name or address, with no scheme or port")
    return value


def agent(
    node_name: Annotated[
        str,
        option(
            "--node-name",
            "Run for the Node that has this name.",
            also="NODE_NAME",
            metavar="NAME",
            callback=options.parse_node_name,
        ),
    ],
    host_root: options.HostRoot = Path("/"),
    runtime_host_root: Annotated[
        Path | None,
        option(
            "--runtime-host-root",
            "The container runtime sees the host root at this path. Give / when the agent runs in a pod.",
            metavar="DIR",
        ),
    ] = None,
    driver_root: options.DriverRoot = None,
    kubelet_root: options.KubeletRoot = Path("/var/lib/kubelet"),
    device_plugin_dir: options.DevicePluginDir = None,
    cdi_dir: options.CdiDir = Path("/var/run/cdi"),
    runtime_socket: Annotated[
        Path | None,
        option(
            "--runtime-socket",
            "Ask the container runtime on this socket whether CDI is on. By default the socket is detected.",
            metavar="FILE",
        ),
    ] = None,
    injected_driver: Annotated[
        bool,
        option(
            "--injected-driver",
            "Read the GPUs through a driver that was injected into the agent's own container.",
        ),
    ] = False,
    kubeconfig: Annotated[
        str | None,
        option(
            "--kubeconfig",
            "Reach the API server with this file when running on a host. It must have verified TLS and a "
            "credential.",
            metavar="FILE",
        ),
    ] = None,
    config_json: Annotated[
        str | None,
        _policy(
            "--policy-config",
            "Take the ClusterPolicy's settings from this JSON object, which the controller writes. The "
            "other flags override it.",
            metavar="JSON",
        ),
    ] = None,
    mode: Annotated[
        Mode | None,
        _policy(
            "--mode",
            "Advertise GPUs through DRA, through the device plugin, or not at all. The Node's label "
            f"{MODE_LABEL} overrides this.",
            case_sensitive=False,
            show_default=str(_DEFAULTS.mode),
        ),
    ] = None,
    vendors: Annotated[
        str | None,
        _policy(
            "--vendors",
            "Manage only these vendors' GPUs.",
            metavar="VENDOR,...",
            show_default=",".join(VENDORS),
        ),
    ] = None,
    operator_switches: Annotated[
        str | None,
        _policy(
            "--operator-switches",
            "A vendor's operator runs the components that these node labels switch on. Leave the node to its "
            "plugin unless the node has a mode label, and leave the partitions to its MIG manager.",
            metavar="LABEL,...",
        ),
    ] = None,
    wait_for_operator: Annotated[
        bool,
        _policy(
            "--wait-for-operator",
            "Also only observe a new node on which that operator has yet to set those labels.",
        ),
    ] = False,
    allow_ids: Annotated[
        str | None,
        _policy(
            "--allow-ids",
            "Of a vendor's GPUs, advertise only those with these PCI device IDs, such as 0x56c0.",
            metavar="VENDOR:ID,...",
        ),
    ] = None,
    deny_ids: Annotated[
        str | None,
        _policy(
            "--deny-ids", "Do not advertise the GPUs with these PCI device IDs.", metavar="VENDOR:ID,..."
        ),
    ] = None,
    by_path: Annotated[
        str | None,
        _policy(
            "--by-path",
            "In dp mode, give a container its own entries of /dev/dri/by-path (single), the whole folder "
            "(all) or nothing (none).",
            metavar="VENDOR:MODE,...",
        ),
    ] = None,
    resource_monitoring: Annotated[
        bool,
        _policy("--monitoring-resources", "In dp mode, also advertise the vendors' monitoring resources."),
    ] = False,
    mig_on_demand: Annotated[
        bool, _policy("--mig-on-demand", "In dra mode, create MIG instances when they are claimed.")
    ] = False,
    mig_strategy: Annotated[
        MigStrategy | None,
        _policy(
            "--mig-strategy",
            "Give MIG instances the extended resource of whole GPUs (single), one for each profile (mixed) "
            "or none (none).",
            case_sensitive=False,
            show_default=str(_DEFAULTS.mig_strategy),
        ),
    ] = None,
    mig_config_file: Annotated[
        Path | None,
        _policy(
            "--mig-config",
            "Read more named MIG layouts from this file, which is in mig-parted's format.",
            metavar="FILE",
        ),
    ] = None,
    plugin_config_dir: Annotated[
        Path | None,
        _policy(
            "--device-plugin-configs",
            "Read configs in the format of NVIDIA's device plugin from this folder, one from each file.",
            metavar="FOLDER",
        ),
    ] = None,
    default_plugin_config: Annotated[
        str | None,
        _policy(
            "--default-device-plugin-config",
            "Follow the device plugin config with this name if the node's label names none.",
            metavar="NAME",
        ),
    ] = None,
    manage_binding: Annotated[
        bool,
        _policy(
            "--manage-binding",
            "Bind a GPU to VFIO for a passthrough claim, and back to its driver afterwards.",
        ),
    ] = False,
    allow_mps: Annotated[
        bool, _policy("--allow-mps", "Prepare claims that ask for the Multi-Process Service (MPS).")
    ] = False,
    rescan_interval: Annotated[
        float | None,
        seconds_option(
            "--rescan-interval",
            "Look for added or removed GPUs this often. A kernel event starts a scan at once."
            f" The default is {_DEFAULTS.rescan_interval_seconds}.",
            rich_help_panel=_POLICY_PANEL,
        ),
    ] = None,
    no_vendor_metrics: Annotated[
        str | None,
        _policy(
            "--no-vendor-metrics",
            "Do not serve the metric names of these vendors' own exporters.",
            metavar="VENDOR,...",
        ),
    ] = None,
    vendor_metrics: Annotated[
        str | None,
        _policy(
            "--vendor-metrics",
            "Serve the metric names of these vendors' own exporters even in the mode none.",
            metavar="VENDOR,...",
        ),
    ] = None,
    check_interval: Annotated[
        float | None,
        seconds_option(
            "--check-interval",
            f"Measure the GPUs this often. The default is {_DEFAULTS.check_interval_seconds}, or "
            "--rescan-interval if that is shorter and there is no --policy-config.",
            rich_help_panel=_HEALTH_PANEL,
        ),
    ] = None,
    core_temperature_threshold: Annotated[
        int | None,
        _health(
            "--core-temperature-threshold",
            "A GPU is unhealthy while its core is hotter than this, in °C.",
            min=1,
            max=130,
            metavar="CELSIUS",
            show_default=str(_DEFAULTS.core_temperature_threshold),
        ),
    ] = None,
    memory_temperature_threshold: Annotated[
        int | None,
        _health(
            "--memory-temperature-threshold",
            "A GPU is unhealthy while its memory is hotter than this, in °C.",
            min=1,
            max=130,
            metavar="CELSIUS",
            show_default=str(_DEFAULTS.memory_temperature_threshold),
        ),
    ] = None,
    hardware_xids: Annotated[
        str | None, _health("--hardware-xids", "These Xid errors take a GPU out of service.", metavar="N,...")
    ] = None,
    application_xids: Annotated[
        str | None,
        _health(
            "--application-xids",
            "These Xid errors are recorded against the GPU's pods, and leave it in service.",
            metavar="N,...",
        ),
    ] = None,
    ignored_xids: Annotated[
        str | None, _health("--ignored-xids", "These Xid errors are only counted.", metavar="N,...")
    ] = None,
    unknown_xids: Annotated[
        XidClass | None,
        _health(
            "--unknown-xids",
            "Treat an Xid that no list or built-in table has as this class. By default it only warns.",
            case_sensitive=False,
        ),
    ] = None,
    no_wait_for_fabric: Annotated[
        bool, _health("--no-wait-for-fabric", "Advertise a GPU even if it has not joined its NVLink fabric.")
    ] = False,
    no_device_taints: Annotated[
        bool,
        _health(
            "--no-device-taints",
            "Remove an unhealthy GPU from its slice, even where the cluster supports device taints.",
        ),
    ] = False,
    metadata_file: Annotated[
        bool, _pods("--metadata-file", f"Write the GPUs' metadata for NVSentinel to {METADATA_PATH}.")
    ] = False,
    output_path: Annotated[
        Path | None, _pods("--output-path", "Write NVSentinel's metadata file to this path.", metavar="FILE")
    ] = None,
    pod_annotation: Annotated[
        bool | None,
        typer.Option(
            help=f"Keep the annotation {DEVICES_ANNOTATION} on the pods that have GPUs.",
            envvar="GPUYARD_POD_ANNOTATION",
            show_default="on" if _DEFAULTS.pod_annotation else "off",
            rich_help_panel=_PODS_PANEL,
        ),
    ] = None,
    max_annotation_failures: Annotated[
        int | None,
        _pods(
            "--pod-mapper-max-consecutive-failures",
            "Turn unready once annotating pods has failed this many times in a row. "
            "In the mode none, exit instead.",
            min=1,
            metavar="N",
            show_default=str(_DEFAULTS.max_annotation_failures),
        ),
    ] = None,
    pod_interval: Annotated[
        float,
        seconds_option(
            "--pod-mapper-interval",
            "Retry a failed annotation, and poll the kubelet for its pods, this often.",
            rich_help_panel=_PODS_PANEL,
        ),
    ] = 30,
    kubelet_kubeconfig: Annotated[
        str | None,
        _pods(
            "--kubelet-kubeconfig",
            "On a host, list pods from the kubelet with this file. It must have verified TLS and a "
            "credential.",
            metavar="FILE",
        ),
    ] = None,
    kubelet_host: Annotated[
        str | None,
        _pods(
            "--kubelet-host",
            "In a pod, list pods from the kubelet at this address, and not from the API server.",
            also="KUBELET_HOST",
            metavar="HOST",
            callback=_parse_host,
        ),
    ] = None,
    agent_pod: Annotated[
        str | None,
        _pods(
            "--own-pod",
            "Name the agent's own pod as the source of the inventory records.",
            metavar="NAMESPACE/NAME",
        ),
    ] = None,
    otlp_endpoint: Annotated[
        str | None, _otlp("--otlp-endpoint", "Push metrics and logs to this OTLP endpoint.", metavar="URL")
    ] = None,
    otlp_protocol: Annotated[
        Protocol, _otlp("--otlp-protocol", "Push over this protocol.", case_sensitive=False)
    ] = Protocol.HTTP,
    otlp_headers: Annotated[
        list[str] | None,
        _otlp(
            "--otlp-header",
            "Send this header, whose value is read from the file. Repeat the flag for more headers.",
            metavar="NAME=FILE",
        ),
    ] = None,
    otlp_ca: Annotated[
        Path | None,
        _otlp(
            "--otlp-ca",
            "Trust the certificate authorities in this file, in place of the system's.",
            metavar="FILE",
        ),
    ] = None,
    otlp_certificate: Annotated[
        Path | None,
        _otlp("--otlp-client-cert", "Present this client certificate, for mutual TLS.", metavar="FILE"),
    ] = None,
    otlp_key: Annotated[
        Path | None,
        _otlp(
            "--otlp-client-key", "Read the client certificate's private key from this file.", metavar="FILE"
        ),
    ] = None,
    otlp_server_name: Annotated[
        str | None,
        _otlp(
            "--otlp-server-name",
            "Check the server's certificate against this name, in place of the endpoint's host.",
            metavar="NAME",
        ),
    ] = None,
    otlp_skip_verify: Annotated[
        bool,
        _otlp(
            "--otlp-insecure-skip-verify",
            "Do not verify the server's certificate. This is not possible with gRPC.",
        ),
    ] = False,
    otlp_interval: Annotated[
        float,
        seconds_option("--otlp-interval", "Push to the endpoint this often.", rich_help_panel=_OTLP_PANEL),
    ] = 15,
    metrics_port: options.MetricsPort = 9400,
    metrics_address: options.MetricsAddress = None,
    driver_timeout: options.DriverTimeout = 10,
    api_timeout: options.ApiTimeout = 10,
    stall_timeout: options.StallTimeout = 60,
    log_level: options.LogLevel = options.Level.INFO,
) -> None:
    """Advertise this node's GPUs to Kubernetes, and set them up for the pods that get them."""
    if rescan_interval and not (check_interval or config_json):
        check_interval = min(rescan_interval, _DEFAULTS.check_interval_seconds)
    # A switch that was not given is passed as None, so that it leaves the setting in --policy-config alone.
    config = agent_flags.merged_config(
        config_json,
        mode=mode,
        vendors=agent_flags.vendors(vendors, "--vendors"),
        allow_ids=agent_flags.device_ids(allow_ids, "--allow-ids"),
        deny_ids=agent_flags.device_ids(deny_ids, "--deny-ids"),
        by_path=agent_flags.by_path(by_path),
        resource_monitoring=resource_monitoring or None,
        mig_on_demand=mig_on_demand or None,
        mig_strategy=mig_strategy,
        default_device_plugin_config=default_plugin_config,
        manage_binding=manage_binding or None,
        allow_mps=allow_mps or None,
        rescan_interval_seconds=rescan_interval,
        no_vendor_metrics=agent_flags.vendors(no_vendor_metrics, "--no-vendor-metrics"),
        vendor_metrics=agent_flags.vendors(vendor_metrics, "--vendor-metrics"),
        check_interval_seconds=check_interval,
        core_temperature_threshold=core_temperature_threshold,
        memory_temperature_threshold=memory_temperature_threshold,
        hardware_xids=agent_flags.xids(hardware_xids, "--hardware-xids"),
        application_xids=agent_flags.xids(application_xids, "--application-xids"),
        ignored_xids=agent_flags.xids(ignored_xids, "--ignored-xids"),
        unknown_xids=unknown_xids,
        wait_for_fabric=False if no_wait_for_fabric else None,
        device_taints=False if no_device_taints else None,
        pod_annotation=pod_annotation,
        max_annotation_failures=max_annotation_failures,
    )
    operators = RunningOperators(agent_flags.switches(operator_switches), wait_for_operator)
    if metadata_file and not output_path:
        output_path = Path(METADATA_PATH)
    inventory = InventorySettings(
        metadata_path=output_path.absolute() if output_path else None,
        pod_interval=pod_interval,
        kubelet_kubeconfig=kubelet_kubeconfig,
        kubelet_host=kubelet_host,
        agent_pod=agent_pod,
    )
    otlp = OtlpSettings(
        endpoint=otlp_endpoint or "",
        grpc=otlp_protocol is Protocol.GRPC,
        headers=agent_otlp_flags.headers(otlp_headers or (), otlp_protocol),
        ca_file=otlp_ca,
        certificate=otlp_certificate,
        key=otlp_key,
        server_name=otlp_server_name,
        skip_verify=otlp_skip_verify,
        interval=otlp_interval,
    )
    checked_otlp = agent_otlp_flags.checked(otlp) if otlp_endpoint else None
    if kubelet_kubeconfig and not kubeconfig and "KUBERNETES_SERVICE_HOST" not in os.environ:
        raise typer.BadParameter("on a host it needs --kubeconfig too", param_hint="--kubelet-kubeconfig")
    # The agent replaces this handler once it has something to clean up.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # gRPC reads these on import. Its own log is not JSON, and we exec at once after every fork.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

    import asyncio

    from gpuyard.kubeletplugin.main import run

    gc.freeze()  # The imported modules are never freed, so the garbage collector need not walk them.
    with json_logging(log_level):
        settings = Settings(
            node_name=node_name,
            config=config,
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
            otlp=checked_otlp,
            mig_config_file=mig_config_file,
            plugin_config_dir=plugin_config_dir,
            runtime_socket=runtime_socket,
            kubeconfig=kubeconfig or (None if kubelet_kubeconfig else os.environ.get("KUBECONFIG")),
            strict_kubeconfig=bool(kubeconfig),
            metrics_address=metrics_address,
            metrics_port=metrics_port,
            api_timeout=api_timeout,
            stall_timeout=stall_timeout,
            operators=operators,
        )
        asyncio.run(run(settings))
