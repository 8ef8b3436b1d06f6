"""Asks the controller which pods have which GPUs. It knows those of device plugins too."""

import asyncio
from collections.abc import Sequence

from gpuyard.api import history
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.cli.kubectl.shared.output import counted
from gpuyard.cli.kubectl.shared.session import Session

# Each node takes a port-forward of its own, and a fleet-wide outage must not make `status` slow.
MAX_NODES = 40
_CONCURRENT_QUERIES = 8


async def query_allocations(
    session: Session, nodes: Sequence[str]
) -> tuple[dict[str, list[Json]], list[str]]:
    """Return the allocations of each node for which the controller has answered, and notes on any gaps."""
    allocations: dict[str, list[Json]] = {}
    notes: list[str] = []
    failures: list[GpuyardError] = []
    turns = asyncio.Semaphore(_CONCURRENT_QUERIES)

    async def query(node: str) -> None:
        async with turns:
            if failures:  # The other queries would only wait for the same failure.
                return
            try:
                answer = await session.query_controller(history.HOLDS_PATH, node=node)
            except GpuyardError as error:
                failures.append(error)
                return
        allocations[node] = answer["holds"]
        notes.extend(
            f"The list of pods may be out of date. {gap['message']}" for gap in answer.get("incomplete", ())
        )

    await asyncio.gather(*map(query, nodes[:MAX_NODES]))
    notes = sorted(set(notes))
    if failures:
        notes.append(f"The pods that use these GPUs cannot be named: {failures[0]}")
    elif len(nodes) > MAX_NODES:
        others = counted(len(nodes) - MAX_NODES, "more node")
        notes.append(
            f"The pods on {others} are not named; see `kubectl gpu node`, or narrow this down with -l."
        )
    return allocations, notes
