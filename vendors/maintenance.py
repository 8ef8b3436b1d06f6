"""What the controller needs from a vendor to install drivers, flash firmware and reset GPUs.

A vendor that supports any of this has a module `maintenance` whose `PROVIDER` is a `MaintenanceProvider`.
Providers do no I/O: they supply names and build pod specs, and the controller runs the pods.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from gpuyard.api.clusterpolicy.kernel_module import KernelModule
from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.gpudriver.crd import DriverSpec
from gpuyard.api.gpufirmwareupdate.crd import FirmwareSpec
from gpuyard.api.gpurecoveryplan.crd import RecoverySpec
from gpuyard.api.json_types import Json
from gpuyard.domain.driver_upgrade import DriverConfigs, DriverConventions, NodePlan
from gpuyard.domain.gpu import Gpu


class JobPodParts(Protocol):
    """The parts of a Job's pod that depend on how gpuyard is installed. The controller supplies them."""

    @property
    def driver_root(self) -> str | None:
        """Where the host's driver is installed, if that is not the usual place."""

    def gpuyard_container(self, name: str, arguments: Sequence[str], *, privileged: bool = False) -> Json:
        """Return a container that runs one of gpuyard's commands."""

    def host_volume(self, name: str, path: str) -> Json:
        """Return a volume of `path`, which is relative to the host's root."""


class DriverProvider(DriverConventions, Protocol):
    """Runs the driver that a GPUDriver describes."""

    container_name: str
    """The container that has started once the driver is loaded."""
    component_labels: Mapping[str, str]
    """The labels of every pod that runs this driver, including those of the vendor's own operator."""
    skip_drain_label: str
    """A pod is left out of a node's drain while this label is `true`."""
    upgrade_state_label: str
    """The node label in which the vendor's own operator shows how far an upgrade is."""
    upgrade_states: Mapping[str, str]
    """That label's value for each step of a GPUDriver's status."""
    upgrade_metric_prefix: str
    parameter_files: Sequence[str]
    """The keys that a ConfigMap of module parameters may have."""

    def pod_labels(self, spec: DriverSpec) -> dict[str, str]: ...

    def pod_spec(self, plan: NodePlan, host_root: str) -> Json:
        """Return the containers and volumes of the pod that carries out `plan`."""

    def parameter_annotations(self, configs: DriverConfigs) -> dict[str, str]:
        """Return the annotations in which a driver pod carries its module parameters."""

    def annotated_parameters(self, annotations: Mapping[str, str]) -> dict[str, str]:
        """Return the module parameters that `parameter_annotations` has stored."""

    def awaited_by(self, init_container: str, spec: DriverSpec) -> str | None:
        """Say what a running init container of the driver pod waits for, if it waits for anything."""


class KernelModuleProvider(Protocol):
    """Has Kernel Module Management (KMM) load the out-of-tree driver in the policy's `kernelModule`."""

    vendor: str
    node_label: str
    """This label is `true` on the nodes that have one of the vendor's GPUs."""

    def module_container(self, module: KernelModule) -> Json:
        """Return the `moduleLoader.container` of a KMM Module."""


class FirmwareProvider(Protocol):
    """Flashes the firmware that a GPUFirmwareUpdate describes."""

    vendor: str

    def flash_pod(self, parts: JobPodParts, spec: FirmwareSpec) -> Json: ...

    def preflight_pod(self, parts: JobPodParts, spec: FirmwareSpec) -> Json:
        """Return a pod that pulls the images and checks the files, and touches no GPU."""


class NeededRecovery(NamedTuple):
    reason: str
    type: str


class RecoveryProvider(Protocol):
    """Resets or reflashes the GPUs of a GPURecoveryPlan."""

    vendor: str
    recovery_types: Collection[str]
    """A plan is for the vendor that has its `defaultResetType` here."""

    def needed_recovery(self, faults: Collection[str], spec: RecoverySpec) -> NeededRecovery | None:
        """Return what cures a GPU with these kinds of fault, or None if no recovery would."""

    def recovery_pod(self, parts: JobPodParts, spec: RecoverySpec, type_: str, address: str) -> Json: ...

    def preflight_pod(self, parts: JobPodParts, spec: RecoverySpec, type_: str, address: str) -> Json | None:
        """Return a pod that shows whether the recovery can run, or None if there is nothing to check."""


class ResetProvider(Protocol):
    """Resets a faulty GPU for a remediation, which has no plan to say how."""

    vendor: str

    def reset_group(self, policy: PolicySpec, gpu: Gpu, on_node: Sequence[Gpu]) -> list[str]:
        """Return the PCI addresses of all GPUs that a reset of `gpu` hits, or none if it cannot be reset."""

    def group_reset_pod(
        self, parts: JobPodParts, policy: PolicySpec, address: str, group: Sequence[str]
    ) -> Json: ...

    def is_beyond_reset(self, failure: str) -> bool:
        """Return whether a failed Job's output shows that the tool ran, and the GPU could not be reset."""


class ModeResetProvider(Protocol):
    """Resets the GPUs that need a reset to finish a change of their partitioning mode."""

    vendor: str

    def may_evict(self, policy: PolicySpec) -> bool:
        """Return whether the policy allows evictions for such a reset."""

    def reset_pod(self, parts: JobPodParts, addresses: Sequence[str]) -> Json: ...


class ToolkitProvider(Protocol):
    """Installs the container toolkit in the policy's `runtime.toolkitImage`."""

    vendor: str
    handlers: Collection[str]
    """The runtime handlers that the toolkit adds. Each gets a RuntimeClass."""
    main_handler: str
    """The one among them that a node's image may have as its only handler."""
    devices_variable: str
    """The environment variable through which a container asks those handlers for GPUs."""
    no_devices: Collection[str]
    """The values of that variable that ask for no GPU."""
    driver_version_label: str
    """A node has this label once its driver works."""
    pool_driver_root: str
    """Where a GPUDriver's pod puts the driver on the host."""

    def installer(self, image: str, folder: str, driver_root: str, host_root: str) -> tuple[Json, list[Json]]:
        """Return an init container and its volumes. It may mount the pod's volume `host` too."""

    def runtime_flags(self, folder: str, *, as_default: bool, with_hook: bool) -> list[str]:
        """Return the flags with which `gpuyard runtime` registers the toolkit."""


@dataclass(frozen=True)
class MaintenanceProvider:
    """The kinds of maintenance that one vendor supports. Each is optional."""

    driver: DriverProvider | None = None
    kernel_module: KernelModuleProvider | None = None
    firmware: FirmwareProvider | None = None
    recovery: RecoveryProvider | None = None
    reset: ResetProvider | None = None
    mode_reset: ModeResetProvider | None = None
    toolkit: ToolkitProvider | None = None
