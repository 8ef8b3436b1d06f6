"""Gives an agent that only observes access to the driver that a vendor's own stack has installed.

The chart's value `driverAccess` chooses how: through a claim, an NRI plugin, a RuntimeClass or host mounts.
"""

from dataclasses import dataclass, field

from gpuyard.api.json_types import Json
from gpuyard.api.modes import Mode
from gpuyard.api.names import LIBRARY_PATH
from gpuyard.controller.clusterpolicy.components.runtime_classes import classes_without_toolkit
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.kube import kinds
from gpuyard.vendors.registry import vendor_profiles
from gpuyard.vendors.upstream import DriverInjection

_CLAIM_TEMPLATE = "gpuyard-admin-gpus"
_CLAIM = "admin-gpus"


@dataclass
class Additions:
    """What is added to the agent's pod, and the other objects that the pod then needs."""

    objects: list[Json] = field(default_factory=list)
    annotations: dict[str, str] = field(default_factory=dict)
    pod: Json = field(default_factory=dict)
    """Top-level fields of the pod's spec."""
    volumes: list[Json] = field(default_factory=list)
    mounts: list[Json] = field(default_factory=list)
    env: list[Json] = field(default_factory=list)
    resources: Json = field(default_factory=dict)

    @property
    def injects(self) -> bool:
        """Whether the driver is put into the agent's container."""
        return bool(self.annotations or self.pod or self.mounts)


def additions(snapshot: Snapshot) -> Additions:
    """Nothing is added in the other modes, where the agent must not depend on the stack that it replaces."""
    if snapshot.spec.resource_registration is not Mode.NONE:
        return Additions()
    access = snapshot.installation.driver_access
    added = Additions(
        volumes=list(access.get("additionalHostVolumes") or ()),
        mounts=list(access.get("additionalVolumeMounts") or ()),
        env=[_redirect_library_path(variable) for variable in access.get("extraEnv") or ()],
    )
    # The chart's value describes one stack, so it applies to the first vendor that injects its driver.
    for profile in vendor_profiles().values():
        if profile.upstream.driver_injection:
            _request_driver(added, snapshot, profile.driver, profile.upstream.driver_injection)
            break
    return added


def _request_driver(added: Additions, snapshot: Snapshot, device_class: str, how: DriverInjection) -> None:
    access = snapshot.installation.driver_access
    nri_plugin = access.get("nriPlugin") or {}
    if access.get("gpuDraEnabled"):
        every_gpu = {"deviceClassName": device_class, "allocationMode": "All", "adminAccess": True}
        spec = {"spec": {"devices": {"requests": [{"name": "gpus", "exactly": every_gpu}]}}}
        namespace = snapshot.installation.namespace
        added.objects.append(kinds.RESOURCE_CLAIM_TEMPLATE.manifest(_CLAIM_TEMPLATE, namespace, spec))
        added.pod["resourceClaims"] = [{"name": _CLAIM, "resourceClaimTemplateName": _CLAIM_TEMPLATE}]
        added.resources["claims"] = [{"name": _CLAIM}]
    elif nri_plugin.get("enabled"):
        device = nri_plugin.get("cdiDevice") or how.cdi_device
        added.annotations[f"{how.cdi_annotation_prefix}/container.agent"] = device
    # Once a class of ours has replaced the toolkit's, it injects nothing, so the host's driver is used.
    elif access.get("runtimeClassName") and access["runtimeClassName"] not in classes_without_toolkit(
        snapshot
    ):
        added.pod["runtimeClassName"] = access["runtimeClassName"]
        variables = [{"name": name, "value": value} for name, value in how.runtime_env.items()]
        added.env = [*variables, *added.env]


def _redirect_library_path(variable: Json) -> Json:
    """Apply LD_LIBRARY_PATH only to the driver's library, as Python cannot start with the host's glibc."""
    return variable | {"name": LIBRARY_PATH} if variable.get("name") == "LD_LIBRARY_PATH" else variable
