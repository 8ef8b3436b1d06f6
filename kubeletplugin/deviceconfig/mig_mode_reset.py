"""Resets the idle cards whose layout waits for that, as an A100's change of MIG mode does.

A card is reset only while no pod holds it and it is not on offer. The node is not cordoned, and its other
cards stay in service.
"""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

from gpuyard.api.errors import GpuyardError
from gpuyard.api.maintenance import agent_maintenance_mode
from gpuyard.domain.partitions.planner import LayoutPhase
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.allocatable import variants
from gpuyard.kubeletplugin.allocatable.devices import STRAGGLER_SECONDS
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.discovery.hardware import VendorHardware
from gpuyard.kubeletplugin.dra.prepare import ClaimPreparer
from gpuyard.kubeletplugin.kubelet.podresources import PodResources
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.runtime.events import EventRecorder

log = logging.getLogger(__name__)

# Each try closes the driver for all of the node's cards, so the tries of a reset that fails grow rare.
_LONGEST_RETRY_SECONDS = 600


@dataclass
class _Request:
    """One card's wait for a reset."""

    layout: tuple[str, int]
    """The name and generation of the layout that asks for it."""
    not_before: float
    retry_seconds: float
    failure: str | None = None


class MigModeResetter:
    def __init__(
        self,
        settings: Settings,
        node: StateStore,
        events: EventRecorder,
        pods: PodResources,
        preparer: ClaimPreparer,
        hardware: VendorHardware,
    ) -> None:
        self._first_retry_seconds = settings.recheck_interval
        self._node = node
        self._events = events
        self._pods = pods
        self._preparer = preparer
        self._hardware = hardware
        self._requests: dict[str, _Request] = {}

    @property
    def failures(self) -> dict[str, str]:
        """By PCI address, why the last reset failed."""
        return {address: request.failure for address, request in self._requests.items() if request.failure}

    async def reconcile(self, chore: ControlLoop) -> None:
        """Resets the cards that are due, and has `chore` woken when the next ones are."""
        idle = self._idle_gpus()
        self._follow(idle)
        if not idle:
            return
        # Cards that began to wait at about the same time wait for each other, so as to go in one reset.
        untried = [self._requests[address] for address in idle if not self._requests[address].failure]
        for request in untried:
            request.not_before = max(other.not_before for other in untried)
        due = [address for address in idle if self._requests[address].not_before <= time.monotonic()]
        # NVLink peers may have to be reset together, but one card that is in use must not hold up the rest.
        if len(due) == 1 or (due and await self._reset(due)):
            for address in due:
                chore.report_progress()
                if failure := await self._reset([address]):
                    self._note_failure(address, failure)
        chore.trigger_after(
            max(min(self._requests[address].not_before for address in idle) - time.monotonic(), 0)
        )

    def _idle_gpus(self) -> list[str]:
        """Returns the cards that wait for a reset, which no pod holds, and which are off offer."""
        state, dialect = self._node.state, self._hardware.profile
        published = state.published.get(dialect.vendor)
        if published is None or agent_maintenance_mode(state.labels, dialect.vendor):
            return []
        offered = {offer.gpu_address for offer in published}
        plans = variants.partition_plans(state, dialect)
        return [at for at, plan in plans.items() if plan.phase is LayoutPhase.RESETTING and at not in offered]

    def _follow(self, idle: Sequence[str]) -> None:
        """Starts a request for each card that has begun to wait, or that has been given another layout."""
        state, dialect = self._node.state, self._hardware.profile
        shapes, plans = variants.desired_layouts(state, dialect), variants.partition_plans(state, dialect)
        # A card keeps its failure through a maintenance, or while it does not answer and so has no plan.
        moved_on = {address for address, plan in plans.items() if plan.phase is not LayoutPhase.RESETTING}
        self._requests = {
            address: request
            for address, request in self._requests.items()
            if address in idle or (request.failure and address not in moved_on)
        }
        for address in idle:
            layout = shapes[address].source, shapes[address].generation
            if address not in self._requests or self._requests[address].layout != layout:
                # A pod that was scheduled just before the card went off offer may still be on its way.
                not_before = time.monotonic() + STRAGGLER_SECONDS
                self._requests[address] = _Request(layout, not_before, self._first_retry_seconds)

    async def _reset(self, addresses: Sequence[str]) -> str | None:
        """Resets those of the cards that are still idle, and returns why that failed."""
        dialect = self._hardware.profile
        try:
            await self._pods.loop.run_and_wait()
            if self._pods.loop.problem:
                raise GpuyardError(f"it is not known which GPUs pods hold: {self._pods.loop.problem}")
            async with self._preparer.fitter.exclusive():
                await self._preparer.holds()
                idle = set(self._idle_gpus()).intersection(addresses)
                if not (
                    cards := [gpu for gpu in self._node.state.gpus[dialect.vendor] if gpu.address in idle]
                ):
                    return None
                async with self._preparer.withheld(dialect.driver, list(map(dialect.device_name, cards))):
                    cards = await self._hardware.reset(cards)
        except GpuyardError as error:
            return str(error)
        failure = None
        for card in cards:
            if card.problem and not card.responsive:
                failure = f"the GPU does not answer afterwards: {card.problem.message}"
            elif card.partitioning and card.partitioning.changing:
                failure = "the driver reported success, but the mode is as it was"
            else:
                self._events.normal("GPUPartitionsChanged", f"GPU {card.address}: reset to change its mode")
        return failure

    def _note_failure(self, address: str, failure: str) -> None:
        request = self._requests[address]
        if failure != request.failure:
            log.warning("cannot reset: %s", failure, extra={"gpu": address})
        request.failure, request.not_before = failure, time.monotonic() + request.retry_seconds
        request.retry_seconds = min(request.retry_seconds * 2, _LONGEST_RETRY_SECONDS)
