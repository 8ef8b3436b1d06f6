"""The checks of the GPUs themselves: whether each node has one in service, and passed its last validation."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence

from gpuyard.api.physicalgpu.names import ManagementState
from gpuyard.cli.kubectl.commands.doctor.findings import Finding, Result
from gpuyard.cli.kubectl.shared import cluster, validations
from gpuyard.cli.kubectl.shared.cluster import Card
from gpuyard.cli.kubectl.shared.output import counted, some
from gpuyard.domain.validation_stages import ValidationStage
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import PHYSICAL_GPU

_CAUSES = 5


async def check(client: Client, selector: str | None) -> AsyncIterator[Finding]:
    cards = cluster.described(await client.list_table(PHYSICAL_GPU.path()) or ())
    nodes = await cluster.node_states(client, selector) if cards else {}
    cards = [card for card in cards if card.node in nodes]
    failures = await validations.failures(client, selector) if cards else {}
    down = {name for name, words in nodes.items() if "Ready" not in words}
    for finding in (*in_service(cards, down), *validated(failures)):
        yield finding


def in_service(cards: Sequence[Card], down: set[str]) -> Iterator[Finding]:
    """An excluded GPU, as all of an observer's are, is not gpuyard's to hand out."""
    managed = [card for card in cards if card.management != ManagementState.EXCLUDED]
    by_cause: dict[str, list[Card]] = {}
    for card in managed:
        if (
            cause := "the node is not ready"
            if card.node in down
            else card.withheld and (card.cause or card.withheld)
        ):
            by_cause.setdefault(cause, []).append(card)
    usable = len(managed) - sum(map(len, by_cause.values()))
    result = Result.WARNING if usable else Result.FAILED
    for cause, affected in sorted(by_cause.items(), key=lambda pair: (-len(pair[1]), pair[0]))[:_CAUSES]:
        where = some(card.node for card in affected)
        message = f"{counted(len(affected), 'GPU')} on {where} cannot be used: {cause}"
        yield Finding("gpus", result, message, f"kubectl gpu node {min(card.node for card in affected)}")
    if usable:
        yield Finding("gpus", Result.OK, f"in service: {usable:,} of {counted(len(managed), 'GPU')}")


def validated(failures: Mapping[str, Sequence[ValidationStage]]) -> Iterator[Finding]:
    if failures:
        first = min(failures)
        message = f"the last validation of {some(failures)} failed; on {first}, {failures[first][0]}"
        yield Finding("validation", Result.FAILED, message, f"Mend that, and run: kubectl gpu smoke {first}")
