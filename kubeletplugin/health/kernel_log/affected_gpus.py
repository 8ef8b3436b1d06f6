"""Works out which of the node's GPUs a line of the kernel's log is about."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpuyard.api.health import Action, FaultKind
from gpuyard.domain.gpu import Gpu, UnavailableReason
from gpuyard.domain.health import DriverEvent
from gpuyard.domain.kernel_log.events import LogEvent, Subject
from gpuyard.domain.pci import same_pci_device
from gpuyard.domain.telemetry import Sample
from gpuyard.kubeletplugin.state import NodeState
from gpuyard.vendors.hardware import pci, pcie
from gpuyard.vendors.hardware.host import Host


class AffectedGpus:
    """Remembers how each GPU is connected, because the error in a line may have cut that connection."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._routes: dict[str, Sequence[str]] = {}
        self._linked: set[str] = set()

    def observe(self, state: NodeState) -> None:
        for gpu in state.whole_gpus:
            if route := pcie.route(pci.folder(self._host, gpu.address)):
                self._routes[gpu.address] = route
            if gpu.link_group or gpu.fabric_clique or gpu.fabric_obstacle:
                self._linked.add(gpu.address)

    def of(self, found: LogEvent, state: NodeState, samples: Mapping[str, Sample]) -> list[Gpu]:
        address = found.event.address
        if found.subject is Subject.GPU:
            gpus = [gpu for gpu in state.gpus.get(found.vendor or "", ()) if gpu.address == address]
            if found.event.occurred and found.uuid:  # The slot may have had another card then.
                return [gpu for gpu in gpus if gpu.uuid in (None, found.uuid)]
            return gpus
        if found.subject is Subject.SWITCH:
            gpus = [gpu for gpu in state.whole_gpus if gpu.vendor == found.vendor]
            # The node has a switch, so GPUs that show no link at all have had theirs taken down.
            return [gpu for gpu in gpus if gpu.address in self._linked] or gpus
        if found.subject is Subject.NIC:
            return [gpu for gpu in state.whole_gpus if _is_next_to(address, samples.get(gpu.address))]
        return [
            gpu
            for gpu in state.whole_gpus
            if (same_pci_device(address, gpu.address) or address in self._routes.get(gpu.address, ()))
            and not (found.event.kind is FaultKind.PCIE_LINK_DOWN and _is_lost(gpu))
        ]


def event_for(gpu: Gpu, event: DriverEvent) -> DriverEvent:
    """Return a line's event as it applies to one of the GPUs that it is about."""
    if event.kind is FaultKind.PCIE_LINK_DOWN and event.occurred and gpu.responsive:
        # The link is evidently up again. It may have gone down only once, while the machine booted.
        message = f"{event.message}, and is up again"
        event = replace(event, message=message, xid_class=None, action=Action.INSPECT)
    return replace(event, address=gpu.address)


def _is_next_to(nic: str, sample: Sample | None) -> bool:
    return bool(
        sample and sample.rdma and any(same_pci_device(nic, port.address) for port in sample.rdma.ports)
    )


def _is_lost(gpu: Gpu) -> bool:
    """That is a fault already, and says the same as a link that is down."""
    return gpu.problem is not None and gpu.problem.kind is UnavailableReason.LOST
