"""Writes a GPUCordon and follows its status, for `cordon` and `drain`."""

import hashlib
import re

from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpucordon.names import DRAINED
from gpuyard.api.json_types import Json
from gpuyard.cli.kubectl.shared.drain_blockers import describe_blockers
from gpuyard.cli.kubectl.shared.gpu_target import GpuFlags, ResolvedTarget, gpu_list_result, wait_for_effect
from gpuyard.cli.kubectl.shared.output import CommandResult
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.domain.cordon import CordonTarget
from gpuyard.kube.conditions import conditions_by_type
from gpuyard.kube.kinds import GPU_CORDON


class CordonRequest:
    """A GPUCordon that is about to be created, or updated if the target has one already."""

    def __init__(self, session: Session, flags: GpuFlags, resolved: ResolvedTarget) -> None:
        self._session = session
        self._flags = flags
        self._target = resolved.target
        self._gpus = resolved.gpus
        if len(self._gpus) > 1:
            session.warn(f"that is {len(self._gpus)} GPUs: {', '.join(map(str, self._gpus))}")
        # A remediation deletes its own cordon once it is done, and a person's has to outlast that.
        of_people = (cordon for cordon in resolved.all_cordons if not cordon.remediation)
        existing = next((cordon for cordon in of_people if cordon.target == self._target), None)
        if not (flags.reason or existing):
            raise GpuyardError("a new cordon needs a --reason")
        self._exists = existing is not None
        self._name = existing.name if existing else _cordon_name(self._target)

    async def write(self, spec: Json) -> None:
        client = await self._session.client()
        if self._flags.reason:
            spec = {"reason": self._flags.reason} | spec
        if self._exists:
            await client.patch(GPU_CORDON.path(name=self._name), {"spec": spec})
        else:
            manifest = GPU_CORDON.manifest(self._name, None, self._target_spec() | spec)
            await client.create(GPU_CORDON.path(), manifest)
        self._session.report(f"gpucordon/{self._name} {'updated' if self._exists else 'created'}")

    async def wait_for(self, condition_type: str, seconds: float) -> None:
        """Wait until the cordon's condition Cordoned or Drained is true."""
        if not (seconds and self._gpus):
            return
        await wait_for_effect(self._session, lambda: self._find_blocker(condition_type), seconds)
        for physical in self._gpus:
            self._session.report(f"{physical} is {condition_type.lower()}")

    def result(self) -> CommandResult:
        entries = [physical.identity() for physical in self._gpus]
        return gpu_list_result("gpus", entries, dry_run=self._flags.dry_run, cordon=self._name)

    def _target_spec(self) -> Json:
        kind = self._target.kind
        if kind == "slot":
            node, slot = self._target.value.split("/")
            return {"node": node, "slot": slot}
        # A target is in lower case, so the GPU's own spelling is used if the GPU is present.
        return {kind: getattr(self._gpus[0].gpu, kind) if self._gpus else self._target.value}

    async def _find_blocker(self, condition_type: str) -> str | None:
        client = await self._session.client()
        cordon = await client.get(GPU_CORDON.path(name=self._name))
        condition = conditions_by_type(cordon).get(condition_type, {})
        if condition.get("observedGeneration") != cordon["metadata"]["generation"]:
            return "the controller has not seen the cordon yet"
        if condition["reason"] == "ObservedOnly":
            raise GpuyardError(f"the cordon has no effect on {condition['message']}")
        if condition_type == DRAINED:
            missing = {pod["name"]: pod.get("needs", ()) for pod in cordon["status"].get("pods", ())}
            if blockers := describe_blockers(missing):
                raise GpuyardError(f"{blockers}. The GPU stays cordoned, and is drained once those pods end")
        return None if condition["status"] == "True" else condition["message"]


def _cordon_name(target: CordonTarget) -> str:
    """Make an object name from the target.

    Cordons are found by their target and not by name. The digest only separates two targets that would
    otherwise get the same name.
    """
    name = re.sub("[^a-z0-9]+", "-", f"{target.kind}-{target.value}")[:200].rstrip("-")
    if re.fullmatch("[a-z0-9]+(-[a-z0-9]+)*(/.*)?", target.value) and len(target.value) < 190:
        return name
    return f"{name}-{hashlib.sha256(target.value.encode(errors='replace')).hexdigest()[:8]}"
