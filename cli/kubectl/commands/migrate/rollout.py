"""Moves a few nodes at a time, and starts no further node once one is stuck."""

import asyncio
from collections.abc import Sequence

from gpuyard.api.errors import GpuyardError
from gpuyard.cli.kubectl.commands.migrate.rollback import Rollback
from gpuyard.cli.kubectl.commands.migrate.takeover import Takeover
from gpuyard.cli.kubectl.shared.output import CommandResult, Table
from gpuyard.cli.kubectl.shared.session import Session


async def move_nodes(
    session: Session, moves: Sequence[Takeover | Rollback], max_parallel: int, *, dry_run: bool
) -> CommandResult:
    turns = asyncio.Semaphore(max_parallel)
    results = dict.fromkeys((move.name for move in moves), "not started")
    stuck: list[str] = []

    async def move_in_turn(move: Takeover | Rollback) -> None:
        async with turns:
            if stuck and not dry_run:
                return
            try:
                results[move.name] = await move.run()
            except GpuyardError as error:
                stuck.append(move.name)
                results[move.name] = f"stuck: {error}"
            session.report(f"{move.name}: {results[move.name]}")

    await asyncio.gather(*map(move_in_turn, moves))
    entries = [{"node": name, "result": result} for name, result in results.items()]
    parts: list[str | Table] = [Table(entries, {"NODE": "node", "RESULT": "result"}, shown=False)]
    if stuck:
        parts.append("Run the command again to continue. Nodes that have moved stay as they are.")
    return CommandResult({"nodes": entries, "dryRun": dry_run}, parts, found_problem=bool(stuck))
