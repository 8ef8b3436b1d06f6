"""The ClusterPolicy objects themselves: which one counts, its finalizer, its status and its Events."""

from collections.abc import Mapping, Sequence

from gpuyard.api.clusterpolicy import crd
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.controller.cache.policy import FINALIZER, has_finalizer, select_active_policy
from gpuyard.controller.clusterpolicy import status, stored_defaults
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import conditions_by_type
from gpuyard.kube.kinds import CLUSTER_POLICY, is_terminating
from gpuyard.runtime.events import EventRecorder

NO_CRD = f"the CRD {crd.NAME} is not installed; {status.CRD_FIX}"


def _subject(policy: Json) -> dict[str, str]:
    names = {key: policy["metadata"][key] for key in ("name", "uid")}
    return {"apiVersion": CLUSTER_POLICY.api_version, "kind": CLUSTER_POLICY.name, **names}


class PolicyObjects:
    def __init__(self, client: Client, events: EventRecorder) -> None:
        self._client = client
        self._events = events
        self._written: dict[str, tuple[str, Json]] = {}
        self._migrated: tuple[str, str] | None = None

    async def adopt_active(self) -> Json | None:
        """The policy in force, with its finalizer on. The others are told that they are ignored."""
        policies = await self._list()
        if not (chosen := select_active_policy(policies)):
            return None
        guarded = await self._without_stored_default(await self.set_finalizer(chosen, wanted=True))
        message = f"this policy is ignored: a cluster has one, and {chosen['metadata']['name']} is in force"
        for other in (policy for policy in policies if policy is not chosen):
            if not is_terminating(released := await self.set_finalizer(other, wanted=False)):
                await self.write_status(
                    released, {status.READY: ConditionResult("False", "Ignored", message)}
                )
        return guarded

    async def _without_stored_default(self, policy: Json) -> Json:
        """The former CRD puts the value back, so one try is made for each version of the policy."""
        metadata = policy["metadata"]
        version = metadata["uid"], metadata["resourceVersion"]
        if version == self._migrated or not stored_defaults.has_defaulted_unknown_xids(policy):
            return policy
        change = {"metadata": {"resourceVersion": version[1]}, "spec": stored_defaults.WITHOUT_UNKNOWN_XIDS}
        written = await self._client.patch(CLUSTER_POLICY.path(name=metadata["name"]), change)
        self._migrated = version
        if written["spec"] != policy["spec"]:
            message = "removed spec.health.xids.unknown, a former default; an unknown Xid now only warns"
            self._events.normal("StoredDefaultRemoved", message, _subject(policy))
        return written

    async def _list(self) -> Sequence[Json]:
        """A missing CRD is not taken for "no policy", which would remove everything."""
        if (policies := await self._client.list_or_none(CLUSTER_POLICY.path())) is None:
            raise GpuyardError(NO_CRD)
        uids = {policy["metadata"]["uid"] for policy in policies}
        self._written = {uid: written for uid, written in self._written.items() if uid in uids}
        return policies

    async def set_finalizer(self, policy: Json, *, wanted: bool) -> Json:
        if has_finalizer(policy) == wanted:
            return policy
        metadata = policy["metadata"]
        others = [name for name in metadata.get("finalizers", []) if name != FINALIZER]
        change = {"resourceVersion": metadata["resourceVersion"], "finalizers": others + [FINALIZER] * wanted}
        return await self._client.patch(CLUSTER_POLICY.path(name=metadata["name"]), {"metadata": change})

    async def write_status(
        self, policy: Json, verdicts: Mapping[str, ConditionResult], snapshot: Snapshot | None = None
    ) -> None:
        metadata, wanted = policy["metadata"], status.status(policy, verdicts, snapshot)
        stored = policy.get("status", {})
        # An older CRD drops the fields that it lacks. Writing them again would not help.
        if wanted == stored or self._written.get(metadata["uid"]) == (metadata["resourceVersion"], wanted):
            return
        body = {"metadata": {"uid": metadata["uid"]}, "status": dict.fromkeys(stored) | wanted}
        written = await self._client.patch(f"{CLUSTER_POLICY.path(name=metadata['name'])}/status", body)
        self._written[metadata["uid"]] = written["metadata"]["resourceVersion"], wanted
        self._announce(policy, verdicts, written["status"].get("ignoredFields", []))

    def _announce(
        self, policy: Json, verdicts: Mapping[str, ConditionResult], ignored: Sequence[Json]
    ) -> None:
        subject = _subject(policy)
        before = {name: (c["status"], c["reason"]) for name, c in conditions_by_type(policy).items()}
        changed = [
            verdict
            for name, verdict in verdicts.items()
            if before.get(name) != (verdict.status, verdict.reason)
            and (name == status.READY or verdict.is_error or name in before)
        ]
        for verdict in dict.fromkeys(changed):
            (self._events.warning if verdict.is_error else self._events.normal)(
                verdict.reason, verdict.message, subject
            )
        if ignored and ignored != policy.get("status", {}).get("ignoredFields"):
            fields = ", ".join(entry["field"] for entry in ignored)
            self._events.warning("FieldsIgnored", f"these have no effect: {fields}", subject)
