"""What the agent answers on `/healthz`, `/readyz` and `/metrics`."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from aiohttp import web
from aiohttp.typedefs import Handler

from gpuyard.domain.gpu import UnavailableReason
from gpuyard.domain.telemetry import Series
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.allocatable.devices import mode_switch_blocker
from gpuyard.kubeletplugin.dra.registration import Registration
from gpuyard.kubeletplugin.events import summary
from gpuyard.kubeletplugin.reporting import Reporting
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.runtime.endpoints import failing_loops, metrics, probe_response, stalled_loops
from gpuyard.runtime.scrape_access import AUTHORIZED
from gpuyard.vendors.profile import VendorProfile

_HANGS = (UnavailableReason.HUNG, UnavailableReason.DRIVER_HUNG)


class SeriesSource(Protocol):
    def __call__(self, *, name_tenants: bool) -> Iterable[Series]: ...


@dataclass(frozen=True)
class Probes:
    node: StateStore
    dialects: Collection[VendorProfile]
    registrations: Sequence[Registration]
    essential: Sequence[ControlLoop]
    """Those without which pods get no GPU."""
    background: Sequence[ControlLoop]
    inventory: Reporting
    series: SeriesSource
    stall_timeout: float

    def pages(self) -> dict[str, Callable[[], web.Response]]:
        return {
            "/healthz": lambda: probe_response(self._stuck()),
            "/readyz": lambda: probe_response(self._unready(), self._summary()),
        }

    def handlers(self) -> dict[str, Handler]:
        """These are the pages whose answer depends on who asks."""
        return {"/metrics": self._metrics, **self.inventory.server.handlers()}

    async def _metrics(self, request: web.Request) -> web.Response:
        authorized = await self.inventory.server.scrapes.may_see_pod_names(request)
        return metrics([*self.series(name_tenants=authorized), (AUTHORIZED, {}, int(authorized))])

    def _stuck(self) -> list[str]:
        return stalled_loops((*self.essential, *self.background), self.stall_timeout)

    def _unready(self) -> list[str]:
        state = self.node.state
        # A bad GPU must not hold up a rollout, but a driver that hangs on every card is the agent's news.
        hung = [
            f"{vendor}: the driver does not answer"
            for vendor, gpus in state.gpus.items()
            if gpus and all(gpu.problem and gpu.problem.kind in _HANGS for gpu in gpus)
        ]
        waiting = [registration.problem() for registration in self.registrations]
        # In an update the obstacle may be the old agent, which goes only once this one is ready.
        waiting += [
            mode_switch_blocker(state, d)
            for d in self.dialects
            if state.is_leader and state.gpus.get(d.vendor)
        ]
        waiting.append(self.inventory.pod_tracker.problem())
        return [*self._stuck(), *failing_loops(self.essential), *filter(None, waiting), *hung]

    def _summary(self) -> list[str]:
        state = self.node.state
        return [
            *(line for dialect in self.dialects for line in summary(state, dialect)),
            *state.capability_warnings.values(),
        ]
