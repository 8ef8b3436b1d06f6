"""Resets NVIDIA GPUs through `gpuyard reset`, which runs the node's own nvidia-smi."""

from collections.abc import Collection, Sequence

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.gpurecoveryplan.crd import NVIDIA_RESET, RecoverySpec
from gpuyard.api.health import FaultKind
from gpuyard.api.json_types import Json
from gpuyard.domain.gpu import UnavailableReason
from gpuyard.vendors.maintenance import JobPodParts, NeededRecovery
from gpuyard.vendors.nvidia.profile.readings import VENDOR

# Overheating and a failed row remap are left out, because no reset cures them.
_CURED_BY_RESET = {
    FaultKind.XID,
    FaultKind.RESET_REQUIRED,
    FaultKind.DOUBLE_BIT_ECC,
    FaultKind.NVLINK_ERRORS,
    UnavailableReason.LOST,
    UnavailableReason.HUNG,
}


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
