"""Puts the agent together and runs it until it is told to stop."""

import asyncio
import logging
import signal
from collections.abc import Sequence
from contextlib import AsyncExitStack

from gpuyard.kube.client import Client
from gpuyard.kubeletplugin import cards, probes
from gpuyard.kubeletplugin.chore import Chore
from gpuyard.kubeletplugin.dra import DraService
from gpuyard.kubeletplugin.events import Events
from gpuyard.kubeletplugin.files import try_lock
from gpuyard.kubeletplugin.hardware import Hardware
from gpuyard.kubeletplugin.ledger import Ledger
from gpuyard.kubeletplugin.podresources import PodResources
from gpuyard.kubeletplugin.preparer import Preparer
from gpuyard.kubeletplugin.publisher import Publisher
from gpuyard.kubeletplugin.registration import Registration
from gpuyard.kubeletplugin.reporter import Reporter
from gpuyard.kubeletplugin.settings import Settings
from gpuyard.kubeletplugin.state import Node
from gpuyard.kubeletplugin.sweeper import Sweeper
from gpuyard.vendors import hotplug, registry

log = logging.getLogger(__name__)

_SWEEP_RESCANS = 12


async def run(settings: Settings) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with AsyncExitStack() as stack:
        client = await Client.connect(settings.kubeconfig, settings.api_timeout)
        stack.push_async_callback(client.close)
        node = Node(settings.node_name)
        parts = _assemble(settings, node, client, stack)
        await stack.enter_async_context(probes.serve(parts, settings.metrics_address, settings.metrics_port))
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(chore.run()) for chore in (*parts.essential, *parts.background)]
            tasks.append(group.create_task(_lead(settings, node)))
            await stop.wait()
            log.info("stopping")
            # Calls in flight still need the chores. The slices stay, so an update withdraws nothing.
            await _deregister(parts.registrations)
            for task in tasks:
                task.cancel()


def _assemble(settings: Settings, node: Node, client: Client, stack: AsyncExitStack) -> probes.Probes:
    dialects, adapters = registry.dialects().values(), registry.adapters(settings.host)
    cards_file = settings.state_dir / cards.FILE_NAME
    settings.state_dir.mkdir(mode=0o750, parents=True, exist_ok=True)
    remembered = cards.load(cards_file)

    events = Events(node.name, client)
    hardware = {d.driver: Hardware(settings, node, d, adapters[d.vendor], remembered) for d in dialects}
    pods = PodResources(settings, node, client, hardware.keys())
    ledger = Ledger(settings.state_dir, settings.cdi_dir, lambda: pods.our_holds, events.warn)
    preparer = Preparer(node, client, ledger, pods, hardware)
    publisher = Publisher(node, client, dialects)
    registrations = [
        Registration(settings, node, events, name, DraService(name, preparer), pods) for name in hardware
    ]
    sweeper = Sweeper(settings.kubelet_root, node, client, preparer, events)

    scans = [vendor.chore for vendor in hardware.values()]
    restore = Chore("prepared claims", preparer.restore, settings.rescan_interval)
    report = Chore("reports", Reporter(cards_file, node, events, dialects).report, None)
    sweep = Chore("stale claims", sweeper.sweep, settings.rescan_interval * _SWEEP_RESCANS)
    node.listeners += [publisher.chore.wake, restore.wake, report.wake]

    stack.enter_context(hotplug.notify(*(scan.wake for scan in scans)))
    for adapter in adapters.values():
        stack.push_async_callback(adapter.close)
    stack.push_async_callback(publisher.close)
    stack.push_async_callback(_deregister, registrations)
    essential = [
        *scans,
        pods.chore,
        *(r.chore for r in registrations),
        restore,
        publisher.chore,
        publisher.watch_chore,
    ]
    return probes.Probes(
        node, dialects, registrations, essential, [report, sweep, events.chore], settings.stall_timeout
    )


async def _lead(settings: Settings, node: Node) -> None:
    """Every agent serves the kubelet, but only the one with this lock publishes. It is held until exit."""
    lock = settings.state_dir / "leader.lock"
    if try_lock(lock) is None:
        log.info("another agent publishes for this node; serving the kubelet until it stops")
        while try_lock(lock) is None:  # noqa: ASYNC110 - a blocking flock could not be cancelled
            await asyncio.sleep(0.2)
    log.info("publishing for this node")
    node.update(leading=True)


async def _deregister(registrations: Sequence[Registration]) -> None:
    await asyncio.gather(*(registration.close() for registration in registrations))
