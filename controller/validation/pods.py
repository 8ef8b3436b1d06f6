"""Creates, lists and deletes the validation pods and their claims."""

import logging
from collections.abc import Collection, Sequence
from typing import Any

from gpuyard.api.clusterpolicy.validation import CustomStage
from gpuyard.api.labels import MANAGED_BY, PART_LABEL, VALIDATION_PART
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.controller.validation.claims import allocation, claim_spec, uses_dra
from gpuyard.controller.validation.pod_spec import container_name, pod_spec
from gpuyard.controller.validation.subject import SUBJECT_ANNOTATION, Subject
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.node_annotations import to_annotation
from gpuyard.kube.client import Client, label_selector
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import POD, RESOURCE_CLAIM, Kind
from gpuyard.kube.objects import Pod

log = logging.getLogger(__name__)

_LABELS = MANAGED_BY | {PART_LABEL: VALIDATION_PART}
_QUERY = {"labelSelector": label_selector(_LABELS)}
_LOG_LINES = 5
_LOG_BYTES = 65536


class ValidationPods:
    """Each pod's claim has the pod's name."""

    def __init__(self, client: Client, namespace: str) -> None:
        self._client = client
        self._namespace = namespace

    async def by_name(self) -> dict[str, Pod]:
        listed = await self._client.list_or_none(POD.path(self._namespace), _QUERY)
        return {pod["metadata"]["name"]: pod for pod in listed or ()}

    async def create(
        self, snapshot: FleetSnapshot, node: str, name: str, gpus: Sequence[Gpu], *, out_of_service: bool
    ) -> None:
        """An out-of-service GPU has a pod to itself."""
        if out_of_service or uses_dra(snapshot, node):
            spec = claim_spec(gpus, out_of_service=out_of_service)
            await self._client.create(
                RESOURCE_CLAIM.path(self._namespace),
                RESOURCE_CLAIM.manifest(name, self._namespace, spec, _LABELS),
            )
        if out_of_service:
            (gpu,) = gpus
            patch = {"status": {"allocation": allocation(node, gpu)}}
            await self._client.patch(f"{RESOURCE_CLAIM.path(self._namespace, name)}/status", patch)
        spec = pod_spec(snapshot, node, name, gpus, out_of_service=out_of_service)
        pod = POD.manifest(name, self._namespace, spec, _LABELS)
        subject = Subject.of(snapshot, node, gpus, out_of_service=out_of_service)
        pod["metadata"]["annotations"] = {SUBJECT_ANNOTATION: to_annotation(subject)}
        await self._client.create(POD.path(self._namespace), pod)

    async def delete(self, name: str) -> None:
        await self._client.delete(POD.path(self._namespace, name), {})

    async def delete_claim(self, name: str) -> None:
        await self._client.delete(RESOURCE_CLAIM.path(self._namespace, name), {})

    async def output(self, name: str, stage: CustomStage) -> str:
        """Return the end of a stage's log. A pod's status has that only for a container that has failed."""
        query = f"container={container_name(stage)}&tailLines={_LOG_LINES}&limitBytes={_LOG_BYTES}"
        try:
            return await self._client.get_text(f"{POD.path(self._namespace, name)}/log?{query}", _LOG_BYTES)
        except ApiError as error:
            log.warning("cannot read the output of the stage %s: %s", stage.name, error)
            return ""

    async def prune(self, needed: Collection[str]) -> bool:
        """Delete the pods and claims whose names begin with none of `needed`. Return whether any exists."""
        found_any = False
        kinds: tuple[Kind[Any], ...] = (POD, RESOURCE_CLAIM)
        for kind in kinds:
            # A cluster without DRA serves no ResourceClaims.
            for item in await self._client.list_or_none(kind.path(self._namespace), _QUERY) or ():
                metadata = item["metadata"]
                found_any = True
                if not metadata["name"].startswith(tuple(needed)) and "deletionTimestamp" not in metadata:
                    await self._client.delete(kind.path(self._namespace, metadata["name"]), {})
        return found_any
