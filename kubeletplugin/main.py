"""Builds the agent from its parts, and runs their control loops until it is told to stop."""

import asyncio
import logging
import os
import signal
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial

from gpuyard.kube import credentials
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin import cluster_resources
from gpuyard.kubeletplugin.capability_warnings import CapabilityWarnings
from gpuyard.kubeletplugin.checkpoint.claim_store import ClaimStore
from gpuyard.kubeletplugin.checkpoint.prepared_claims import PreparedClaims
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.containerruntime.preflight import PreflightCheck
from gpuyard.kubeletplugin.deviceconfig.cleanup import DeviceCleanup
from gpuyard.kubeletplugin.deviceconfig.configurator import DeviceConfigurator
from gpuyard.kubeletplugin.deviceconfig.layout_reconciler import LayoutReconciler
from gpuyard.kubeletplugin.deviceconfig.plugin_configs import PluginConfigWatcher
from gpuyard.kubeletplugin.deviceplugin.plugin import DevicePlugin
from gpuyard.kubeletplugin.discovery.driver_files import DriverFilesCheck
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.discovery.identity_cache import IdentityCache
from gpuyard.kubeletplugin.dra.abandoned_claims import AbandonedClaimCollector
from gpuyard.kubeletplugin.dra.prepare import ClaimPreparer
from gpuyard.kubeletplugin.dra.registration import Registration
from gpuyard.kubeletplugin.dra.service import DraService
from gpuyard.kubeletplugin.dra.stale_claims import StaleClaimDetector
from gpuyard.kubeletplugin.events import GpuEventReporter
from gpuyard.kubeletplugin.health.kernel_log.watcher import KernelLogWatcher
from gpuyard.kubeletplugin.health.monitor import HealthMonitor
from gpuyard.kubeletplugin.kubelet.podresources import PodResources
from gpuyard.kubeletplugin.node_watch import NodeWatch
from gpuyard.kubeletplugin.physicalgpu import custom_labels
from gpuyard.kubeletplugin.pods import lister
from gpuyard.kubeletplugin.probes import Probes
from gpuyard.kubeletplugin.reporting import Reporting
from gpuyard.kubeletplugin.resourceslice.feature_probe import FeatureProbe
from gpuyard.kubeletplugin.resourceslice.publisher import SlicePublisher
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.kubeletplugin.storage.atomic import try_lock, wait_for_lock
from gpuyard.kubeletplugin.storage.machine_identity import machine_ids
from gpuyard.runtime import endpoints, metrics
from gpuyard.runtime.events import EventRecorder, node_reference
from gpuyard.vendors import registry
from gpuyard.vendors.hardware import hotplug, platforms

log = logging.getLogger(__name__)

_KUBELET_CALLS = ("prepare", "unprepare", "allocate")


async def run(settings: Settings) -> None:
    if unsupported := platforms.unsupported(settings.host):
        log.warning("%s", unsupported)
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with AsyncExitStack() as on_exit:
        client = await _connect(settings)
        on_exit.push_async_callback(client.aclose)
        settings.state_dir.mkdir(mode=0o750, parents=True, exist_ok=True)
        on_stop = await on_exit.enter_async_context(AsyncExitStack())
        agent = _Agent(settings, client, on_exit, on_stop)
        probes = agent.probes
        server = endpoints.serve(
            probes.pages(), settings.metrics_address, settings.metrics_port, agent.reporting.handlers()
        )
        port = await on_exit.enter_async_context(server)
        agent.store.update(host_port=None if credentials.in_pod() else port)
        # The leader's lock is released as soon as the loops have ended, since no device plugin is served
        # until the next agent has it.
        async with AsyncExitStack() as leadership, asyncio.TaskGroup() as group:
            tasks = [group.create_task(loop.run()) for loop in (*agent.essential, *agent.background)]
            tasks.append(group.create_task(agent.become_leader(leadership)))
            await stop.wait()
            log.info("stopping")
            # The calls in flight still need the loops. The slices stay, so that an update withdraws nothing.
            await on_stop.aclose()
            for task in tasks:
                task.cancel()


async def _connect(settings: Settings) -> Client:
    """The kubelet's credentials are loaded too, so that bad ones stop the start and not just a later poll."""
    if access := lister.kubelet_access(settings):
        kubelet = await Client.from_loader(access, settings.api_timeout, "the kubelet")
        await kubelet.aclose()
    load = credentials.load_strictly if settings.strict_kubeconfig else credentials.load
    return await Client.from_loader(partial(load, settings.kubeconfig or ""), settings.api_timeout)


class _Agent:
    """The agent's parts. They share the node's state, and each reacts to it in a control loop of its own."""

    def __init__(
        self, settings: Settings, client: Client, on_exit: AsyncExitStack, on_stop: AsyncExitStack
    ) -> None:
        """`on_stop` is closed while the loops still run, and `on_exit` after they have ended."""
        self.store = StateStore(settings.node_name, settings.config)
        self.store.update(operators=settings.operators)
        self.essential: list[ControlLoop] = []
        """The loops without which pods get no GPU. A failure in one of them fails readiness."""
        self.background: list[ControlLoop] = []
        self._settings = settings
        self._client = client
        self._on_exit = on_exit
        self._on_stop = on_stop
        self._profiles = registry.vendor_profiles().values()
        self._machine_ids = machine_ids(settings.host)
        source = {"component": "gpuyard-agent", "host": settings.node_name}
        self._events = EventRecorder(client, source, node_reference(settings.node_name))
        self._warnings = CapabilityWarnings(self.store, self._events)
        self._monitor = HealthMonitor(settings, self.store)
        self._monitor.warn = self._events.warning
        self._kernel_log = KernelLogWatcher(settings, self.store, self._monitor, self._warnings.set)
        self._pod_resources = PodResources(settings, self.store, client, self._profiles)
        label_sets = [
            {"driver": profile.driver, "call": call} for profile in self._profiles for call in _KUBELET_CALLS
        ]
        self._calls = metrics.CallMetrics("gpuyard_agent_call", "the kubelet's calls", label_sets)

        self._hardware = self._add_discovery()
        self._add_watches()
        self.reporting = self._add_reporting()
        registrations = self._add_allocation()
        self.probes = self._add_metrics(self.reporting, registrations)

    async def become_leader(self, leadership: AsyncExitStack) -> None:
        """Every agent on the node serves the kubelet, but only the one that has this lock publishes."""
        path = self._settings.state_dir / "leader.lock"
        descriptor = try_lock(path)
        if descriptor is None:
            log.info("another agent publishes for this node; serving the kubelet until it stops")
            descriptor = await wait_for_lock(path)
        leadership.callback(os.close, descriptor)
        log.info("publishing for this node")
        self._monitor.take_over()
        leadership.push_async_callback(self._monitor.close)
        leadership.push_async_callback(self._kernel_log.close)
        self.store.update(is_leader=True)

    def _add_discovery(self) -> dict[str, VendorHardware]:
        """Scan the GPUs and check their health. Return each vendor's hardware, by driver name."""
        settings = self._settings
        identities = IdentityCache(settings.state_dir, settings.node_name, self._machine_ids)
        remembered = identities.load()
        hardware = [
            VendorHardware(settings, self.store, profile, self._monitor, remembered)
            for profile in self._profiles
        ]
        self._on_exit.enter_context(hotplug.watch_uevents(*(vendor.on_uevent for vendor in hardware)))
        for vendor in hardware:
            self._on_exit.push_async_callback(vendor.backend.close)
            self.essential.append(vendor.loop)
            self._monitor.check_requests.append(vendor.request_check)
        self.background += [
            self._events.loop,
            self._monitor.loop,
            *self._kernel_log.loops,
            GpuEventReporter(self.store, self._events, self._profiles, identities).loop,
            PreflightCheck(settings, self.store, self._warnings).loop,
            DriverFilesCheck(settings, self.store, self._warnings, hardware).loop,
        ]
        return {vendor.profile.driver: vendor for vendor in hardware}

    def _add_watches(self) -> None:
        """Follow the kubelet's pods, the Node, and the cluster's cordons, layouts and classes."""
        node_watch = NodeWatch(self.store, self._client, self._events, self._pod_resources, self._profiles)
        self.essential += [
            self._pod_resources.loop,
            node_watch.watch_loop,
            node_watch.loop,
            *cluster_resources.watch_loops(self.store, self._client),
        ]

    def _add_reporting(self) -> Reporting:
        """Keep the PhysicalGPUs, the journal, the pods' annotations and NVSentinel's file current."""
        settings = self._settings
        reporting = Reporting(
            settings,
            self.store,
            self._client,
            self._events,
            self._pod_resources,
            self._hardware,
            self._monitor,
        )
        self._on_stop.push_async_callback(reporting.recorder.close)
        labels_file = settings.state_dir / custom_labels.FILE_NAME
        self.essential.append(reporting.physical_gpus.informer.loop)
        self.background += [
            custom_labels.CustomLabelStore(labels_file, self.store, self._machine_ids).loop,
            *reporting.loops,
        ]
        return reporting

    def _add_allocation(self) -> list[Registration]:
        """Advertise the GPUs through DRA or the device plugin, and set them up for pods."""
        settings = self._settings
        store = self.store
        client = self._client
        events = self._events
        pod_resources = self._pod_resources
        hardware = self._hardware.values()

        claim_store = ClaimStore(
            settings.state_dir, settings.cdi_dir, lambda: pod_resources.prepared_claims, events.warning
        )
        claims = PreparedClaims(store, claim_store, pod_resources)
        configurator = DeviceConfigurator(settings.state_dir, store, claims)
        preparer = ClaimPreparer(settings, store, client, claims, pod_resources, configurator, self._hardware)
        publisher = SlicePublisher(store, client, self._profiles, FeatureProbe(store, client, self._warnings))
        registrations = []
        for profile in self._profiles:
            service = DraService(profile.driver, preparer, self._calls)
            registrations.append(Registration(settings, store, events, profile, service, pod_resources))
        plugins = [DevicePlugin(settings, store, vendor, claims, self._calls) for vendor in hardware]
        servers: list[Registration | DevicePlugin] = [*registrations, *plugins]
        self._on_stop.push_async_callback(_close_together, [server.close for server in servers])

        self.essential += [
            *(server.loop for server in servers),
            preparer.loop,
            StaleClaimDetector(store, client, claims.refresh, settings.recheck_interval).loop,
            publisher.loop,
            publisher.watch_loop,
        ]
        self.background += [
            AbandonedClaimCollector(settings, store, client, events, claims, preparer).loop,
            LayoutReconciler(settings, store, events, pod_resources, claims, configurator, hardware).loop,
            DeviceCleanup(settings, store, events, configurator, hardware).loop,
            *(
                PluginConfigWatcher(settings, store, self._warnings, profile, self._machine_ids).loop
                for profile in self._profiles
                if profile.plugin_config_label
            ),
        ]
        return registrations

    def _add_metrics(self, reporting: Reporting, registrations: Sequence[Registration]) -> Probes:
        """Serve the metrics and the probes. This comes last, since both cover every other loop."""
        settings = self._settings
        if settings.otlp:
            from gpuyard.kubeletplugin.metrics.otlp.pusher import OtlpPusher

            pusher = OtlpPusher(settings.otlp, settings.node_name, reporting.metrics.collect)
            self._on_exit.push_async_callback(pusher.finish)
            self.background.append(pusher.loop)
            reporting.metrics.sources.append(pusher.collect)
        loops = [*self.essential, *self.background]
        reporting.metrics.sources.extend([self._calls.collect, partial(metrics.loop_metrics, "agent", loops)])
        return Probes(
            store=self.store,
            profiles=self._profiles,
            registrations=registrations,
            essential=self.essential,
            background=self.background,
            reporting=reporting,
            stall_timeout=settings.stall_timeout,
        )


async def _close_together(closers: Sequence[Callable[[], Awaitable[None]]]) -> None:
    """Each server waits for its calls in flight, so closing them in turn could take too long."""
    await asyncio.gather(*(close() for close in closers))
