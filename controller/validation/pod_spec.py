"""Builds a validation pod: one container for the built-in stages, and then one for each of the policy's."""

from collections import Counter
from collections.abc import Sequence

from gpuyard.api.clusterpolicy.validation import CustomStage
from gpuyard.api.json_types import Json
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.controller.validation.claims import extended_resource, request_name, uses_dra
from gpuyard.domain.gpu import Gpu
from gpuyard.kube.pods import RESTRICTED_SECURITY_CONTEXT, affinity_for_node

BUILT_IN_CONTAINER = "validate"

_CLAIM = "gpus"
# Most CUDA images name no user, and `runAsNonRoot` alone would keep them from starting.
_STAGE_USER = {"runAsUser": 65532, "runAsGroup": 65532}


def container_name(stage: CustomStage) -> str:
    return f"stage-{stage.name}"


def pod_spec(
    snapshot: FleetSnapshot, node: str, claim_name: str, gpus: Sequence[Gpu], *, out_of_service: bool = False
) -> Json:
    settings = snapshot.spec.validation
    has_claim = out_of_service or uses_dra(snapshot, node)
    rdma = settings.rdma_resource if settings.rdma_resource in snapshot.nodes[node].resources else None

    def resources(vendor: str | None) -> Json:
        chosen = {position: gpu for position, gpu in enumerate(gpus) if vendor in (None, gpu.vendor)}
        if not has_claim:
            limits = Counter(filter(None, (extended_resource(snapshot, gpu) for gpu in chosen.values())))
            return {"limits": dict(limits), "claims": []}
        if len(chosen) == len(gpus):
            return {"limits": {}, "claims": [{"name": _CLAIM}]}
        return {"limits": {}, "claims": [{"name": _CLAIM, "request": request_name(key)} for key in chosen]}

    built_in = snapshot.job_pods.gpuyard_container(BUILT_IN_CONTAINER, _arguments(gpus))
    built_in |= {"image": settings.image or built_in["image"], "resources": resources(None)}
    if rdma:
        built_in["resources"]["limits"][rdma] = 1
        # Memory that a NIC maps counts as locked.
        built_in["securityContext"] = {"runAsUser": 0, "capabilities": {"drop": ["ALL"], "add": ["IPC_LOCK"]}}
    custom = [
        _custom_container(stage) | {"resources": resources(stage.vendor)}
        for stage in settings.stages
        if any(stage.vendor in (None, gpu.vendor) for gpu in gpus)
    ]
    # Init containers run one at a time, and the first that fails ends the pod.
    *earlier, last = built_in, *custom
    fields = {
        "initContainers": earlier,
        "containers": [last],
        "resourceClaims": [{"name": _CLAIM, "resourceClaimName": claim_name}] if has_claim else [],
        "affinity": affinity_for_node(node),
        "priorityClassName": "",  # A validation must preempt no pod.
        "terminationGracePeriodSeconds": 1,
    }
    return snapshot.job_pods.pod_spec(fields)


def _custom_container(stage: CustomStage) -> Json:
    return {
        "name": container_name(stage),
        "image": stage.image,
        "command": stage.command,
        "args": stage.args,
        "env": [{"name": variable.name, "value": variable.value} for variable in stage.env],
        "securityContext": RESTRICTED_SECURITY_CONTEXT | _STAGE_USER,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _arguments(gpus: Sequence[Gpu]) -> list[str]:
    link_groups: dict[str, list[str]] = {}
    for gpu in gpus:
        if gpu.link_group and not gpu.partitions and not gpu.sharing:
            link_groups.setdefault(gpu.link_group, []).append(gpu.address)
    return [
        "validate",
        "--report=/dev/termination-log",
        *(f"--expect={vendor}={count}" for vendor, count in Counter(gpu.vendor for gpu in gpus).items()),
        *(f"--linked={','.join(addresses)}" for addresses in link_groups.values()),
    ]
