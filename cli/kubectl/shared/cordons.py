"""What `cordon`, `drain`, `uncordon` and `clear-faults` do."""

import hashlib
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpucordon.names import CORDONED, DRAINED
from gpuyard.api.health import CLEAR_FAULTS_ANNOTATION
from gpuyard.api.json_types import Json
from gpuyard.cli.kubectl.shared import cluster, drain_blockers
from gpuyard.cli.kubectl.shared.cluster import Placed
from gpuyard.cli.kubectl.shared.output import CommandResult, Table
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.cli.kubectl.shared.waiting import outwait
from gpuyard.domain.cordon import Cordon, CordonTarget
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import conditions_by_type, is_condition_true
from gpuyard.kube.kinds import GPU_CORDON, PHYSICAL_GPU
from gpuyard.kube.pods import DELETE_EMPTY_DIR, FORCE


@dataclass(frozen=True)
class Order:
    client: Client
    subject: CordonTarget | str
    """A name is looked up."""
    dry_run: bool
    seconds: float
    """To wait for the effect; 0 for not at all."""
    session: Session

    def say(self, text: str) -> None:
        self.session.say(text)

    async def cordon(
        self, reason: str | None, *, drain: bool = False, force: bool = False, delete_empty_dir: bool = False
    ) -> CommandResult:
        target, covered, cordons = await self._look()
        if len(covered) > 1:
            self.say(f"warning: that is {len(covered)} GPUs: {', '.join(map(str, covered))}")
        if not covered and drain:  # A script would go on as if a card that was mistyped had been drained.
            raise GpuyardError(
                "no node has that GPU, so there is nothing to drain; `cordon` takes one that is absent"
            )
        if not covered:
            self.say("warning: no node has that GPU now; it is cordoned wherever it appears")
        stored = next((cordon for cordon in cordons if cordon.target == target), None)
        if not (reason or stored):
            raise GpuyardError("give a --reason")
        name = stored.name if stored else _name(target)
        changes: Json = {"reason": reason} if reason else {}
        if drain:  # A flag that an earlier drain had, and this one lacks, is taken back.
            changes |= {"drain": True, FORCE: force, DELETE_EMPTY_DIR: delete_empty_dir}
        result = self._answer("gpus", [placed.summary() for placed in covered], cordon=name)
        if self.dry_run:
            used = [placed for placed in covered if drain and is_condition_true(placed.item, "InUse")]
            for placed in covered:
                self.say(f"would cordon {placed}" + ", and evict its pods" * (placed in used))
            if used:
                await drain_blockers.preview(
                    self.session, used, force=force, delete_empty_dir=delete_empty_dir
                )
            return result
        if stored:
            await self.client.patch(GPU_CORDON.path(name=name), {"spec": changes})
        else:
            await self.client.create(
                GPU_CORDON.path(), GPU_CORDON.manifest(name, None, _spec(target, covered) | changes)
            )
        self.say(f"gpucordon/{name} {'updated' if stored else 'created'}")
        if self.seconds and covered:
            await self._until(lambda: self._progress(name, DRAINED if drain else CORDONED))
            for placed in covered:
                self.say(f"{placed} is {'drained' if drain else 'cordoned'}")
        return result

    async def uncordon(self) -> CommandResult:
        """Whichever way its cordons name the GPU."""
        target, covered, cordons = await self._look()
        names = {target, *(own for placed in covered for own in placed.targets)}
        lifted = [cordon for cordon in cordons if cordon.target in names]
        for cordon in lifted:
            if not self.dry_run:
                await self.client.delete(GPU_CORDON.path(name=cordon.name), {})
            self.say(
                f"{'would delete' if self.dry_run else 'deleted'} gpucordon/{cordon.name} ({cordon.reason})"
            )
        if not (lifted or covered):
            raise GpuyardError("neither a node nor a cordon has that GPU")
        if not lifted:
            self.say("it was not cordoned")
        for placed in covered:
            if (health := conditions_by_type(placed.item).get("HardwareHealthy", {})).get(
                "status"
            ) == "False":
                self.say(f"warning: {placed} stays out of service: {health['message']}")
        deleted = [cordon.name for cordon in lifted]
        return CommandResult(
            {"deleted": deleted, "dryRun": self.dry_run}, [Table(deleted, {"DELETED": str}, shown=False)]
        )

    async def clear_faults(self) -> CommandResult:
        _, covered, _ = await self._look()
        if not covered:
            raise GpuyardError("no node has that GPU")
        cleared = []
        for placed in covered:
            if not (faults := placed.item["status"].get("faults", [])):
                self.say(f"{placed} has no fault that a command can clear")
                continue
            if not self.dry_run:
                await self._clear(placed, {fault["id"] for fault in faults})
            for fault in faults:
                self.say(f"{'would clear' if self.dry_run else 'cleared'} on {placed}: {fault['message']}")
            cleared += [placed.summary() | fault for fault in faults]
        return self._answer("cleared", cleared)

    def _answer(self, key: str, entries: list[Json], **more: str) -> CommandResult:
        """A person has been told already."""
        columns = {
            name: name for name in ("node", "slot", "serial", "uuid", *(entries[0] if entries else ()))
        }
        return CommandResult(
            {**more, key: entries, "dryRun": self.dry_run}, [Table(entries, columns, shown=False)]
        )

    async def _look(self) -> tuple[CordonTarget, list[Placed], list[Cordon]]:
        gpus, cordons = (
            await cluster.cards(self.client),
            [*map(Cordon.of, await cluster.list_required(self.client, GPU_CORDON))],
        )
        known = [*(target for card in gpus for target in card.targets), *(c.target for c in cordons)]
        target = (
            self.subject if isinstance(self.subject, CordonTarget) else cluster.resolve(self.subject, known)
        )
        return (
            target,
            await cluster.whole(self.client, [card for card in gpus if target in card.targets]),
            cordons,
        )

    async def _progress(self, name: str, awaited: str) -> str | None:
        item = await self.client.get(GPU_CORDON.path(name=name))
        found = conditions_by_type(item).get(awaited, {})
        if found.get("observedGeneration") != item["metadata"]["generation"]:
            return "the controller has not seen it yet"
        if found["reason"] == "ObservedOnly":
            raise GpuyardError(f"the cordon has no effect on {found['message']}")
        needs = {pod["name"]: pod.get("needs", ()) for pod in item["status"].get("pods", ())}
        if awaited == DRAINED and (blockage := drain_blockers.describe_blockers(needs)):
            raise GpuyardError(f"{blockage}. The GPU stays cordoned, and is drained once those pods end")
        return None if found["status"] == "True" else str(found["message"])

    async def _clear(self, placed: Placed, ids: set[str]) -> None:
        path = PHYSICAL_GPU.path(name=placed.item["metadata"]["name"])
        await self.client.patch(
            path, {"metadata": {"annotations": {CLEAR_FAULTS_ANNOTATION: ",".join(sorted(ids))}}}
        )

        async def progress() -> str | None:
            faults = (await self.client.get(path))["status"].get("faults", [])
            if any(fault["id"] in ids for fault in faults):
                return f"the agent on {placed.node} has not acted on it yet"
            return None

        if self.seconds:
            await self._until(progress)

    async def _until(self, progress: Callable[[], Awaitable[str | None]]) -> None:
        if state := await outwait(progress, self.seconds, self.say):
            raise GpuyardError(f"after {self.seconds:g} s: {state}. The request stands")


def _name(target: CordonTarget) -> str:
    """A cordon is found by what it names, so the digest only keeps two that read alike apart."""
    plain = re.sub("[^a-z0-9]+", "-", f"{target.kind}-{target.value}")[:200].rstrip("-")
    if re.fullmatch("[a-z0-9]+(-[a-z0-9]+)*(/.*)?", target.value) and len(target.value) < 190:
        return plain
    return f"{plain}-{hashlib.sha256(target.value.encode(errors='replace')).hexdigest()[:8]}"


def _spec(target: CordonTarget, covered: Sequence[Placed]) -> Json:
    if target.kind == "slot":
        return dict(zip(("node", "slot"), target.value.split("/"), strict=True))
    # As the card spells it, where one is at hand.
    return {target.kind: getattr(covered[0].gpu, target.kind) if covered else target.value}
