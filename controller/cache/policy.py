"""Tells every reconciler which ClusterPolicy is in force, and what it says."""

from collections.abc import Callable, Iterable

from pydantic import ValidationError

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.names import DOMAIN
from gpuyard.kube.kinds import is_terminating
from gpuyard.kube.objects import GenericObject
from gpuyard.kube.store import Store

FINALIZER = f"{DOMAIN}/teardown"


def has_finalizer(policy: GenericObject) -> bool:
    return FINALIZER in policy["metadata"].get("finalizers", [])


def select_active_policy(policies: Iterable[GenericObject]) -> GenericObject | None:
    """Return the oldest policy. One that is being deleted gives way to any other, with no teardown."""

    def rank(policy: GenericObject) -> tuple[bool, bool, str, str]:
        metadata = policy["metadata"]
        # Creation times are whole seconds, so the finalizer and the name break ties.
        return (
            is_terminating(policy),
            not has_finalizer(policy),
            metadata["creationTimestamp"],
            metadata["name"],
        )

    candidates = [policy for policy in policies if has_finalizer(policy) or not is_terminating(policy)]
    return min(candidates, key=rank, default=None)


class ActivePolicy:
    """The spec of the policy in force, read straight from the cache.

    It keeps its last value while the answer is unsafe to act on: while the CRD is absent, while the spec is
    invalid, and until the policy has the finalizer that guarantees a teardown.
    """

    def __init__(self, policies: Store[GenericObject, GenericObject], is_served: Callable[[], bool]) -> None:
        self.has_synced = False
        """Until this is true, `spec` is unknown, and None does not mean that there is no policy."""
        self.spec: PolicySpec | None = None
        self.terminating = False
        """Whether the policy has been deleted, and waits for its teardown."""
        self._policies = policies
        self._is_served = is_served
        self._handlers: list[Callable[[], None]] = []
        policies.on_change(self._update)

    def on_change(self, handler: Callable[[], None]) -> None:
        self._handlers.append(handler)

    def _update(self) -> None:
        if not (self._policies.has_synced and self._is_served()):
            return
        policy = select_active_policy(self._policies.values())
        if policy is None:
            self._set(None, terminating=False)
        elif has_finalizer(policy):
            try:
                spec = PolicySpec.model_validate(policy.get("spec"))
            except ValidationError:
                return  # The policy's own status reports the error.
            self._set(spec, terminating=is_terminating(policy))

    def _set(self, spec: PolicySpec | None, *, terminating: bool) -> None:
        if self.has_synced and spec == self.spec and terminating == self.terminating:
            return
        self.has_synced = True
        self.spec = spec
        self.terminating = terminating
        for handler in self._handlers:
            handler()
