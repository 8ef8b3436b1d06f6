"""The ways in which an agent that only observes gets at the driver of NVIDIA's own stack."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gpuyard.api.json_types import Json
from gpuyard.api.modes import Mode
from gpuyard.api.names import LIBRARY_PATH
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.kube import kinds

_TEMPLATE = "gpuyard-admin-gpus"
_CLAIM = "admin-gpus"


@dataclass
class Additions:
    objects: list[Json] = field(default_factory=list)
    annotations: dict[str, str] = field(default_factory=dict)
    pod: Json = field(default_factory=dict)
    volumes: list[Json] = field(default_factory=list)
    mounts: list[Json] = field(default_factory=list)
    env: list[Json] = field(default_factory=list)
    resources: Json = field(default_factory=dict)

    @property
    def injects(self) -> bool:
        return bool(self.annotations or self.pod or self.mounts)


def additions(snapshot: Snapshot) -> Additions:
    """None in the other modes, where the agent would depend on the stack that it replaces."""
    observing = snapshot.spec.resource_registration is Mode.NONE
    access: Mapping[str, Any] = snapshot.installation.driver_access if observing else {}
    more = Additions(
        volumes=list(access.get("additionalHostVolumes") or ()),
        mounts=list(access.get("additionalVolumeMounts") or ()),
        env=list(map(_for_nvml_only, access.get("extraEnv") or ())),
    )
    if access.get("gpuDraEnabled"):
        every = {"deviceClassName": "gpu.nvidia.com", "allocationMode": "All", "adminAccess": True}
        spec = {"spec": {"devices": {"requests": [{"name": "gpus", "exactly": every}]}}}
        more.objects.append(
            kinds.RESOURCE_CLAIM_TEMPLATE.manifest(_TEMPLATE, snapshot.installation.namespace, spec)
        )
        more.pod["resourceClaims"] = [{"name": _CLAIM, "resourceClaimTemplateName": _TEMPLATE}]
        more.resources["claims"] = [{"name": _CLAIM}]
    elif (nri := access.get("nriPlugin") or {}).get("enabled"):
        more.annotations["nvidia.cdi.k8s.io/container.agent"] = (
            nri.get("cdiDevice") or "management.nvidia.com/gpu=all"
        )
    elif name := access.get("runtimeClassName"):
        more.pod["runtimeClassName"] = name
        wishes = {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "utility"}
        more.env[:0] = [{"name": key, "value": value} for key, value in wishes.items()]
    return more


def _for_nvml_only(variable: Json) -> Json:
    """A host's library folder has its glibc too, with which our Python would not start."""
    return variable | {"name": LIBRARY_PATH} if variable.get("name") == "LD_LIBRARY_PATH" else variable
