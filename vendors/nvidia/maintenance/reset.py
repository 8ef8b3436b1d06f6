"""Resets NVIDIA GPUs through `gpuyard reset`, which runs the node's own nvidia-smi."""

import re
from collections.abc import Collection, Sequence

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.gpurecoveryplan.crd import NVIDIA_RESET, RecoverySpec
from gpuyard.api.health import FaultKind
from gpuyard.api.json_types import Json
from gpuyard.domain.gpu import Gpu, UnavailableReason
from gpuyard.vendors.maintenance import JobPodParts, NeededRecovery
from gpuyard.vendors.nvidia.profile.readings import VENDOR

# Overheating, a failed row remap and a lost GPU are left out, because no reset cures them.
_CURED_BY_RESET = {
    FaultKind.XID,
    FaultKind.RESET_REQUIRED,
    FaultKind.DOUBLE_BIT_ECC,
    FaultKind.NVLINK_ERRORS,
    UnavailableReason.HUNG,
}
# nvidia-smi's manual: from Ampere on, a GPU that has NVLinks can be reset alone.
_AMPERE = 8.0
_BEYOND_RESET = re.compile(
    r"not supported|is lost|fallen off|unknown error|device handle|no devices were found|did not answer",
    re.IGNORECASE,
)
_IN_USE = re.compile(r"in use|being used", re.IGNORECASE)


class NvidiaReset:
    vendor = VENDOR
    recovery_types: Collection[str] = (NVIDIA_RESET,)

    def needed_recovery(self, faults: Collection[str], spec: RecoverySpec) -> NeededRecovery | None:
        if _CURED_BY_RESET.isdisjoint(faults):
            return None
        return NeededRecovery("gpu-reset-required", NVIDIA_RESET)

    def recovery_pod(self, parts: JobPodParts, spec: RecoverySpec, type_: str, address: str) -> Json:
        return self.reset_pod(parts, [address])

    def preflight_pod(self, parts: JobPodParts, spec: RecoverySpec, type_: str, address: str) -> Json | None:
        """The reset runs gpuyard's own image, so there is no other image to try."""
        return None

    def reset_group(self, policy: PolicySpec, gpu: Gpu, on_node: Sequence[Gpu]) -> list[str]:
        """Before Ampere, all GPUs that NVLinks connect have to be reset in one command."""
        if gpu.virtual:
            return []
        linked = [other for other in on_node if gpu.link_group and other.link_group == gpu.link_group]
        if any(float(other.compute_capability or _AMPERE) < _AMPERE for other in linked):
            return sorted(other.address for other in linked)
        return [gpu.address]

    def group_reset_pod(
        self, parts: JobPodParts, policy: PolicySpec, address: str, group: Sequence[str]
    ) -> Json:
        return self.reset_pod(parts, group)

    def is_beyond_reset(self, failure: str) -> bool:
        return (
            "exited with" in failure and bool(_BEYOND_RESET.search(failure)) and not _IN_USE.search(failure)
        )

    def may_evict(self, policy: PolicySpec) -> bool:
        return policy.nvidia.reset_for_mig_mode

    def reset_pod(self, parts: JobPodParts, addresses: Sequence[str]) -> Json:
        arguments = ["reset", "--host-root=/host"]
        if parts.driver_root:
            arguments.append(f"--driver-root={parts.driver_root}")
        container = parts.gpuyard_container("reset", [*arguments, *addresses], privileged=True)
        container["volumeMounts"] = [
            {"name": "host", "mountPath": "/host", "readOnly": True},
            {"name": "sys", "mountPath": "/host/sys"},
        ]
        return {
            "containers": [container],
            "volumes": [parts.host_volume("host", ""), parts.host_volume("sys", "sys")],
        }
