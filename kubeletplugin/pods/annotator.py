"""Keeps NVSentinel's annotation `dgxc.nvidia.com/devices` on the pods that have GPUs."""

from collections.abc import Mapping
from http import HTTPStatus

from gpuyard.api.json_types import Json
from gpuyard.api.nvsentinel import DEVICES_ANNOTATION
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import POD
from gpuyard.kubeletplugin.allocations import PodInfo
from gpuyard.runtime.events import EventRecorder

_SELF_ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
# An admission webhook's rejection has the first of these by default, and an admission policy's the second.
_ADMISSION_STATUSES = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.UNPROCESSABLE_ENTITY,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
)
# Admission may also reject with these, which otherwise mean that the agent lacks the right to patch pods.
_AMBIGUOUS_STATUSES = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


class PodAnnotator:
    def __init__(self, client: Client, events: EventRecorder) -> None:
        self._client = client
        self._events = events
        self._rejected_pods: set[str] = set()

    async def annotate(self, pods: Mapping[str, PodInfo], wanted: Mapping[str, str]) -> None:
        """Set or remove each pod's annotation. Both mappings are by `namespace/name`.

        A failure for one pod is raised only after the others have been tried. A rejection by admission
        control only gets an Event, because a rule in one namespace must not take the agent down.
        """
        failure = None
        for name, pod in pods.items():
            if pod.devices == wanted.get(name):
                continue
            try:
                await self._patch(name, pod, wanted.get(name))
            except ApiError as error:
                if not error.status:  # The API server is unreachable, so the other patches would fail too.
                    raise
                if await self._was_rejected_by_admission(name, error):
                    self._report_rejection(name, error)
                elif error.status != HTTPStatus.NOT_FOUND:
                    failure = error
        self._rejected_pods &= pods.keys()
        if failure:
            raise failure

    async def _patch(self, name: str, pod: PodInfo, value: str | None) -> None:
        metadata: Json = {"annotations": {DEVICES_ANNOTATION: value}}
        if pod.uid:  # The patch then fails if a new pod has taken the name.
            metadata["uid"] = pod.uid
        await self._client.patch(POD.path(*name.split("/")), {"metadata": metadata})

    async def _was_rejected_by_admission(self, name: str, error: ApiError) -> bool:
        if any(cause.get("field") == "metadata.uid" for cause in error.causes):
            return False  # A new pod has taken the name.
        # A webhook may reject with any status, even 500, and no field of the answer says that it did.
        if error.server_message.startswith("admission webhook "):
            return True
        if error.status not in _AMBIGUOUS_STATUSES:
            return error.status in _ADMISSION_STATUSES
        namespace, _, pod = name.partition("/")
        attributes = {"verb": "patch", "resource": "pods", "namespace": namespace, "name": pod}
        try:
            review = await self._client.create(
                _SELF_ACCESS_REVIEWS, {"spec": {"resourceAttributes": attributes}}
            )
        except ApiError:
            return False
        return bool(review["status"].get("allowed"))

    def _report_rejection(self, name: str, error: ApiError) -> None:
        if name not in self._rejected_pods:
            self._rejected_pods.add(name)
            self._events.warning("PodAnnotationFailing", f"cannot annotate the pod {name}: {error}")
