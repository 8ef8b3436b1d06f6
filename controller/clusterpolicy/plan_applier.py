"""Applies the components' plans during one reconcile of the policy."""

from gpuyard.controller.clusterpolicy.component import Component, Plan
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.framework.apply import ApplyResult, apply_and_prune
from gpuyard.controller.framework.context import Context


class PlanApplier:
    """One component's failure does not stop the others, so the error is kept until the reconcile ends."""

    def __init__(self, context: Context) -> None:
        self.retryable_error: str | None = None
        self._context = context

    async def apply(self, component: Component, plan: Plan, snapshot: Snapshot) -> ApplyResult:
        if plan.frozen:
            return ApplyResult()
        list_errors = [snapshot.unreadable[kind] for kind in component.kinds if kind in snapshot.unreadable]
        if list_errors:
            # A feature that is switched off is not at fault for, say, the remains of a Kueue installation.
            if not (component.essential or component.plan(snapshot).condition):
                return ApplyResult()
            self.retryable_error = list_errors[0]
            return ApplyResult(failures=list_errors[:1])
        kept = tuple(plan.kept_prefixes)
        stored = {}
        for kind in component.kinds:
            if kind in snapshot.managed:
                owned = filter(component.owns, snapshot.objects(kind))
                stored[kind] = [item for item in owned if not item["metadata"]["name"].startswith(kept)]
        result = await apply_and_prune(self._context, stored, plan.objects)
        self.retryable_error = result.retryable_error or self.retryable_error
        return result
