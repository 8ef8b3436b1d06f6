"""Writes to the ClusterPolicy objects themselves: their finalizer, their status and their Events."""

from collections.abc import Mapping, Sequence

from gpuyard.api.clusterpolicy import crd
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.controller.cache.policy import FINALIZER, has_finalizer, select_active_policy
from gpuyard.controller.clusterpolicy import status, stored_defaults
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.framework.context import Context
from gpuyard.kube.conditions import conditions_by_type
from gpuyard.kube.kinds import CLUSTER_POLICY, is_terminating
from gpuyard.kube.objects import GenericObject

NO_CRD = f"the CRD {crd.NAME} is not installed; {status.CRD_FIX}"


class PolicyObjects:
    def __init__(self, context: Context) -> None:
        self._client = context.client
        self._cache = context.cache
        self._events = context.events
        self._status = context.status
        self._migrated_version: tuple[str, str] | None = None

    async def adopt_active(self) -> GenericObject | None:
        """Return the policy in force, with our finalizer on it. Tell the others that they are ignored."""
        policies = await self._policies()
        active = select_active_policy(policies)
        if active is None:
            return None
        adopted = await self._remove_stored_default(await self.set_finalizer(active, wanted=True))
        message = f"this policy is ignored: a cluster has one, and {active['metadata']['name']} is in force"
        for policy in policies:
            if policy is not active:
                released = await self.set_finalizer(policy, wanted=False)
                if not is_terminating(released):
                    await self.write_status(
                        released, {status.READY: ConditionResult("False", "Ignored", message)}
                    )
        return adopted

    async def set_finalizer(self, policy: GenericObject, *, wanted: bool) -> GenericObject:
        if has_finalizer(policy) == wanted:
            return policy
        metadata = policy["metadata"]
        finalizers = [name for name in metadata.get("finalizers", []) if name != FINALIZER]
        if wanted:
            finalizers.append(FINALIZER)
        patch = {"metadata": {"resourceVersion": metadata["resourceVersion"], "finalizers": finalizers}}
        written = await self._client.patch(CLUSTER_POLICY.path(name=metadata["name"]), patch)
        if is_terminating(policy) and not finalizers:
            self._cache.record_deletion(CLUSTER_POLICY, policy)
        else:
            self._cache.record_write(CLUSTER_POLICY, written)
        return written

    async def write_status(
        self,
        policy: GenericObject,
        conditions: Mapping[str, ConditionResult],
        snapshot: Snapshot | None = None,
    ) -> None:
        wanted = status.status(policy, conditions, snapshot)
        written = await self._status.write(CLUSTER_POLICY, policy, wanted, raise_conflict=True)
        if written:
            self._announce_conditions(policy, conditions)
            self._announce_ignored_fields(policy, written["status"].get("ignoredFields", []))

    async def _policies(self) -> Sequence[GenericObject]:
        """Having no policy removes everything, so the API server has to confirm it. So must the CRD exist."""
        policies: list[GenericObject] | None = self._cache.objects(CLUSTER_POLICY).values()
        if not policies:
            policies = await self._client.list_or_none(CLUSTER_POLICY.path())
            if policies is None:
                raise GpuyardError(NO_CRD)
            for policy in policies:
                self._cache.record_write(CLUSTER_POLICY, policy)
        return policies

    async def _remove_stored_default(self, policy: GenericObject) -> GenericObject:
        """The former CRD puts the value back, so only one attempt is made for each version of the policy."""
        metadata = policy["metadata"]
        version = metadata["uid"], metadata["resourceVersion"]
        if version == self._migrated_version or not stored_defaults.has_defaulted_unknown_xids(policy):
            return policy
        patch = {
            "metadata": {"resourceVersion": metadata["resourceVersion"]},
            "spec": stored_defaults.WITHOUT_UNKNOWN_XIDS,
        }
        written = await self._client.patch(CLUSTER_POLICY.path(name=metadata["name"]), patch)
        self._cache.record_write(CLUSTER_POLICY, written)
        self._migrated_version = version
        if written["spec"] != policy["spec"]:
            message = "removed spec.health.xids.unknown, a former default; an unknown Xid now only warns"
            self._events.normal("StoredDefaultRemoved", message, _reference(policy))
        return written

    def _announce_conditions(self, policy: GenericObject, conditions: Mapping[str, ConditionResult]) -> None:
        """Record an Event for each change. A new condition is news only if it is `Ready` or an error."""
        stored = conditions_by_type(policy)
        changed = []
        for name, result in conditions.items():
            if name in stored:
                is_news = stored[name]["status"] != result.status or stored[name]["reason"] != result.reason
            else:
                is_news = name == status.READY or result.is_error
            if is_news and result not in changed:
                changed.append(result)
        for result in changed:
            record = self._events.warning if result.is_error else self._events.normal
            record(result.reason, result.message, _reference(policy))

    def _announce_ignored_fields(self, policy: GenericObject, ignored: Sequence[Json]) -> None:
        if ignored and ignored != policy.get("status", {}).get("ignoredFields"):
            fields = ", ".join(entry["field"] for entry in ignored)
            self._events.warning(
                "FieldsIgnored", f"these fields have no effect: {fields}", _reference(policy)
            )


def _reference(policy: GenericObject) -> Json:
    return {
        "apiVersion": CLUSTER_POLICY.api_version,
        "kind": CLUSTER_POLICY.name,
        "name": policy["metadata"]["name"],
        "uid": policy["metadata"]["uid"],
    }
