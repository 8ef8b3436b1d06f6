"""One vendor's GPUs: kept current in the node's state, and turned into CDI specs."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress

from gpuyard.api.edits import Edits
from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpu import Gpu
from gpuyard.api.health import Incident
from gpuyard.daemon.chore import Chore
from gpuyard.kubeletplugin import cards, cdi
from gpuyard.kubeletplugin.health.monitor import Monitor
from gpuyard.kubeletplugin.holds import Hold
from gpuyard.kubeletplugin.settings import Settings
from gpuyard.kubeletplugin.state import Node
from gpuyard.vendors import pci, registry
from gpuyard.vendors.dialect import Dialect

# A scan of a hung driver waits out its start and several calls, and is not stuck for that.
_SCAN_TIMEOUTS = 20
_RESCAN_SECONDS = 10


class Hardware:
    def __init__(
        self, settings: Settings, node: Node, dialect: Dialect, monitor: Monitor, remembered: Sequence[Gpu]
    ) -> None:
        self.dialect = dialect
        self.adapter = registry.adapter(dialect.vendor, settings.host, self._hear)
        self._monitor = monitor
        self._host = settings.host
        self._node = node
        self._gpus = [gpu for gpu in remembered if gpu.vendor == dialect.vendor]
        self._by_name: dict[str, Gpu] = {}
        waits = settings.host.driver_timeout * _SCAN_TIMEOUTS
        self.chore = Chore(f"{dialect.vendor} scan", self._scan, settings.scan_interval, waits)

    async def find(self, names: Sequence[str]) -> list[Gpu]:
        """The last scan serves, with no call into a driver, while it is good and still true."""
        with suppress(GpuyardError):
            return [self.usable(name) for name in names]
        with suppress(TimeoutError):
            async with asyncio.timeout(_RESCAN_SECONDS):
                await self.chore.fresh()
        return [self.usable(name) for name in names]

    def usable(self, name: str) -> Gpu:
        gpu = self._by_name.get(name)
        if self.dialect.vendor not in self._node.state.gpus:
            raise GpuyardError("the node's GPUs are still being discovered")
        if not gpu:
            raise GpuyardError(
                f"this node has no GPU named {name}; if another driver named it, recreate the claim"
            )
        if gpu.problem:
            raise GpuyardError(f"{name} cannot be used: {gpu.problem.message}")
        if pci.binding(self._host, gpu.address) != gpu.pci.binding:
            raise GpuyardError(f"{name} was rebound, and has not been rediscovered yet")
        return gpu

    def spec(self, hold: Hold, gpus: Sequence[Gpu], shared: Edits) -> bytes:
        pairs = zip(hold.devices, gpus, strict=True)
        return cdi.render(
            hold.key, shared, [(d, self.adapter.device_edits(g, admin=d.admin)) for d, g in pairs]
        )

    def node_owners(self) -> dict[str, str]:
        return {node: name for name, gpu in self._by_name.items() for node in gpu.nodes}

    def forget(self, address: str) -> None:
        self._show([gpu for gpu in self._gpus if gpu.on_bus or gpu.address != address])

    def notice(self, uevent: Mapping[str, str]) -> None:
        self.adapter.notice(uevent)
        self.chore.wake()

    def _hear(self, incident: Incident) -> None:
        if self._monitor.hear(incident):
            self.chore.wake()

    async def _scan(self) -> None:
        # A vendor that is left to its own stack is not even looked at: that would keep its driver open.
        wanted = self.dialect.vendor in self._node.state.rules.vendors
        scanned = await self.adapter.scan() if wanted else []
        gpus = cards.recall(self._gpus, scanned) if wanted else []
        self._monitor.examine(gpus, self.adapter.samples())
        self._show(gpus)

    def _show(self, gpus: list[Gpu]) -> None:
        self._gpus = gpus
        self._by_name = {self.dialect.device_name(gpu): gpu for gpu in self._gpus}
        self._node.update(gpus={**self._node.state.gpus, self.dialect.vendor: self._gpus})
