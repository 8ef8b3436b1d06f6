"""Finds the workload that a pod is a part of: the owner at the top of its chain of controllers."""

from http import HTTPStatus
from typing import Any, NamedTuple

from gpuyard.api.json_types import Json
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import JOB, POD, Kind
from gpuyard.kube.objects import GenericObject, ObjectMeta

# A JobSet or a CronJob makes Jobs, and other operators make StatefulSets.
_OWNED_KINDS: dict[str, Kind[Any]] = {
    "Job": JOB,
    "StatefulSet": Kind[GenericObject]("apps/v1", "StatefulSet", "statefulsets"),
}
_MAX_DEPTH = 4


class Owner(NamedTuple):
    namespace: str
    kind: str
    name: str
    api_version: str = ""
    uid: str = ""

    @classmethod
    def of_pod(cls, pod: str, workload: str | None) -> "Owner":
        """`pod` is `namespace/name`, and `workload` is its controller as the history has it, `Kind/name`."""
        namespace, _, pod_name = pod.partition("/")
        kind, _, name = (workload or f"Pod/{pod_name}").partition("/")
        return cls(namespace, kind, name)

    @property
    def workload(self) -> str:
        return f"{self.kind}/{self.name}"

    def reference(self) -> Json:
        """Return the reference by which an Event names this owner."""
        fields = {"apiVersion": self.api_version, "kind": self.kind, "uid": self.uid}
        return {key: value for key, value in fields.items() if value} | {
            "namespace": self.namespace,
            "name": self.name,
        }


async def top_owner(client: Client, owner: Owner) -> Owner:
    """Follow the owner's own controllers. The chain ends at one that has gone or that may not be read."""
    for _ in range(_MAX_DEPTH):
        kind = _OWNED_KINDS.get(owner.kind)
        if not kind or owner.api_version not in ("", kind.api_version):
            break
        try:
            metadata = (await client.get(kind.path(owner.namespace, owner.name)))["metadata"]
        except ApiError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
                raise
            break
        controller = _controller(owner.namespace, metadata)
        if controller is None:
            return owner._replace(api_version=kind.api_version, uid=metadata["uid"])
        owner = controller
    return owner


async def with_uid(client: Client, owner: Owner, pod: str) -> Owner:
    """Fill in the UID, by which `kubectl describe` finds Events, if the pod `namespace/name` has it."""
    if owner.uid:
        return owner
    query = {"fieldSelector": f"metadata.name={pod.partition('/')[2]}"}
    for metadata in await client.list_metadata(POD.path(owner.namespace), query):
        found = _controller(owner.namespace, metadata) or Owner(
            owner.namespace, POD.name, metadata["name"], POD.api_version, metadata["uid"]
        )
        if found.workload == owner.workload:
            return found
    return owner


def _controller(namespace: str, metadata: ObjectMeta) -> Owner | None:
    for owner in metadata.get("ownerReferences") or ():
        if owner.get("controller"):
            return Owner(namespace, owner["kind"], owner["name"], owner["apiVersion"], owner["uid"])
    return None
