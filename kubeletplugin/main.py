"""Puts the agent together and runs it until it is told to stop."""

import asyncio
import logging
import os
import signal
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial

from gpuyard.domain.cordon import Cordon
from gpuyard.domain.gpuclass_membership import GpuClass
from gpuyard.domain.partitions.layouts import Layout
from gpuyard.kube import credentials
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kube.kinds import GPU_CLASS, GPU_CORDON, GPU_PARTITION_LAYOUT
from gpuyard.kubeletplugin import probes
from gpuyard.kubeletplugin.capability_warnings import CapabilityWarnings
from gpuyard.kubeletplugin.checkpoint.claim_store import ClaimStore
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.containerruntime.preflight import PreflightCheck
from gpuyard.kubeletplugin.deviceconfig.cleanup import DeviceCleanup
from gpuyard.kubeletplugin.deviceconfig.layout_reconciler import LayoutReconciler
from gpuyard.kubeletplugin.deviceplugin.plugin import DevicePlugin
from gpuyard.kubeletplugin.discovery import identity_cache
from gpuyard.kubeletplugin.discovery.driver_files import DriverFilesCheck
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.dra.abandoned_claims import AbandonedClaimCollector
from gpuyard.kubeletplugin.dra.prepare import ClaimPreparer
from gpuyard.kubeletplugin.dra.registration import Registration
from gpuyard.kubeletplugin.dra.service import DraService
from gpuyard.kubeletplugin.dra.stale_claims import StaleClaimDetector
from gpuyard.kubeletplugin.events import GpuEventReporter
from gpuyard.kubeletplugin.follower import Follower
from gpuyard.kubeletplugin.health.monitor import HealthMonitor
from gpuyard.kubeletplugin.kubelet.podresources import PodResources
from gpuyard.kubeletplugin.metrics.collector import AgentCollector
from gpuyard.kubeletplugin.node_watch import NodeWatch
from gpuyard.kubeletplugin.physicalgpu import custom_labels
from gpuyard.kubeletplugin.pods import lister
from gpuyard.kubeletplugin.reporting import Reporting
from gpuyard.kubeletplugin.resourceslice.feature_probe import FeatureProbe
from gpuyard.kubeletplugin.resourceslice.publisher import SlicePublisher
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.kubeletplugin.storage.atomic import try_lock
from gpuyard.kubeletplugin.storage.machine_identity import machine_ids
from gpuyard.runtime import endpoints, metrics
from gpuyard.runtime.events import EventRecorder, node_reference
from gpuyard.vendors import registry
from gpuyard.vendors.hardware import hotplug, platforms

log = logging.getLogger(__name__)

_SWEEP_RESCANS = 12
_CALLS = ("prepare", "unprepare", "allocate")


async def run(settings: Settings) -> None:
    if unsupported := platforms.unsupported(settings.host):
        log.warning("%s", unsupported)
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with AsyncExitStack() as stack:
        client = await _connect(settings)
        stack.push_async_callback(client.aclose)
        node = StateStore(settings.node_name, settings.config)
        sockets = await stack.enter_async_context(AsyncExitStack())
        settings.state_dir.mkdir(mode=0o750, parents=True, exist_ok=True)
        monitor = HealthMonitor(settings, node)
        parts = _assemble(settings, node, client, monitor, stack, sockets)
        handlers = parts.handlers()
        serving = endpoints.serve(parts.pages(), settings.metrics_address, settings.metrics_port, handlers)
        port = await stack.enter_async_context(serving)
        node.update(host_port=None if credentials.in_pod() else port)
        # The lock goes as soon as the chores have: until the next agent has it, no device plugin is served.
        async with AsyncExitStack() as lead, asyncio.TaskGroup() as group:
            tasks = [group.create_task(chore.run()) for chore in (*parts.essential, *parts.background)]
            tasks.append(group.create_task(_lead(settings, node, monitor, lead)))
            await stop.wait()
            log.info("stopping")
            # Calls in flight still need the chores. The slices stay, so an update withdraws nothing.
            await sockets.aclose()
            for task in tasks:
                task.cancel()


async def _connect(settings: Settings) -> Client:
    """Bad credentials for the kubelet stop the start too, and not only the first poll."""
    if access := lister.kubelet_access(settings):
        await (await Client.from_loader(access, settings.api_timeout, "the kubelet")).aclose()
    load = credentials.load_strictly if settings.strict_kubeconfig else credentials.load
    return await Client.from_loader(partial(load, settings.kubeconfig or ""), settings.api_timeout)


def _assemble(
    settings: Settings,
    node: StateStore,
    client: Client,
    monitor: HealthMonitor,
    stack: AsyncExitStack,
    sockets: AsyncExitStack,
) -> probes.Probes:
    dialects = registry.vendor_profiles().values()
    cards_file = settings.state_dir / identity_cache.FILE_NAME
    machine = machine_ids(settings.host)
    remembered = identity_cache.load(cards_file, node.name, machine)

    events = EventRecorder(
        client, {"component": "gpuyard-agent", "host": node.name}, node_reference(node.name)
    )
    monitor.warn = events.warning
    notices = CapabilityWarnings(node, events)
    hardware = {d.driver: VendorHardware(settings, node, d, monitor, remembered) for d in dialects}
    pods = PodResources(settings, node, client, dialects)
    ledger = ClaimStore(settings.state_dir, settings.cdi_dir, lambda: pods.prepared_claims, events.warning)
    preparer = ClaimPreparer(node, client, ledger, pods, hardware, settings)
    publisher = SlicePublisher(
        node, client, dialects, FeatureProbe(node, client, notices, use_taints=settings.config.device_taints)
    )
    cordons = Follower("cordons", client, GPU_CORDON, Cordon.of, lambda found: node.update(cordons=found))
    layouts = Follower(
        "layout watch",
        client,
        GPU_PARTITION_LAYOUT,
        Layout.from_object,
        lambda found: node.update(layouts=found),
    )
    classes = Follower(
        "GPU classes", client, GPU_CLASS, GpuClass.of, lambda found: node.update(classes=found)
    )
    janitor = DeviceCleanup(settings, node, events, preparer, hardware.values())
    shaper = LayoutReconciler(settings, node, events, pods, preparer, hardware.values())
    kinds = [{"driver": dialect.driver, "call": call} for dialect in dialects for call in _CALLS]
    calls = metrics.CallMetrics("gpuyard_agent_call", "the kubelet's calls", kinds)
    registrations = [
        Registration(settings, node, events, d, DraService(d.driver, preparer, calls), pods) for d in dialects
    ]
    plugins = [DevicePlugin(settings, node, vendor, preparer, calls) for vendor in hardware.values()]
    servers: list[Registration | DevicePlugin] = [*registrations, *plugins]
    node_watch = NodeWatch(node, client, events, pods, dialects)
    sweeper = AbandonedClaimCollector(settings.kubelet_root, node, client, preparer, events)
    inventory = Reporting(settings, node, client, events, pods, hardware, monitor)

    scans = [vendor.loop for vendor in hardware.values()]
    report = ControlLoop(
        "reports", GpuEventReporter(cards_file, node, events, dialects, machine).report, None
    )
    sweep = ControlLoop("stale claims", sweeper.collect, settings.recheck_interval * _SWEEP_RESCANS)
    node.subscribe(report.trigger)

    stack.enter_context(hotplug.watch_uevents(*(vendor.on_uevent for vendor in hardware.values())))
    for vendor in hardware.values():
        stack.push_async_callback(vendor.backend.close)
    for follower in (cordons, layouts, classes):
        stack.push_async_callback(follower.close)
    stack.push_async_callback(publisher.close)
    stack.push_async_callback(node_watch.close)
    stack.push_async_callback(inventory.physical_gpus.close)
    sockets.push_async_callback(inventory.recorder.close)
    sockets.push_async_callback(_deregister, servers)
    essential = [
        *scans,
        pods.loop,
        node_watch.loop,
        cordons.loop,
        layouts.loop,
        classes.loop,
        inventory.physical_gpus.labels_loop,
        *(server.loop for server in servers),
        preparer.loop,
        StaleClaimDetector(node, client, preparer.holds, settings.recheck_interval).loop,
        publisher.loop,
        publisher.watch_loop,
    ]
    background = [
        report,
        sweep,
        events.loop,
        monitor.loop,
        custom_labels.CustomLabelStore(settings.state_dir / custom_labels.FILE_NAME, node, machine).loop,
        shaper.loop,
        janitor.loop,
        PreflightCheck(settings, node, notices).loop,
        DriverFilesCheck(settings, node, notices, hardware.values()).loop,
        *inventory.loops,
    ]
    meter = AgentCollector(settings, node, dialects, monitor, inventory, calls)
    if settings.otlp:
        from gpuyard.kubeletplugin.metrics.otlp.pusher import OtlpPusher

        pusher = OtlpPusher(settings.otlp, node.name, meter.series)
        stack.push_async_callback(pusher.finish)
        background.append(pusher.loop)
        meter.sources.append(pusher.series)
    meter.sources.append(partial(metrics.of_chores, "agent", [*essential, *background]))
    return probes.Probes(
        node, dialects, registrations, essential, background, inventory, meter.series, settings.stall_timeout
    )


async def _lead(settings: Settings, node: StateStore, monitor: HealthMonitor, held: AsyncExitStack) -> None:
    """Every agent serves the kubelet, but only the one with this lock publishes."""
    path = settings.state_dir / "leader.lock"
    if (lock := try_lock(path)) is None:
        log.info("another agent publishes for this node; serving the kubelet until it stops")
        while (lock := try_lock(path)) is None:  # noqa: ASYNC110 - a blocking flock could not be cancelled
            await asyncio.sleep(0.02)
    held.callback(os.close, lock)
    log.info("publishing for this node")
    monitor.take_over()
    held.push_async_callback(monitor.close)
    node.update(is_leader=True)


async def _deregister(servers: Sequence[Registration | DevicePlugin]) -> None:
    await asyncio.gather(*(server.close() for server in servers))
