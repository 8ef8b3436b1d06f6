"""The models of a GPURecoveryPlan and its CustomResourceDefinition, with the fields of Intel's operator."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from gpuyard.api.clusterpolicy.scheduling import Toleration
from gpuyard.api.eviction import EvictionRules
from gpuyard.api.fields import (
    DeviceId,
    Labels,
    Model,
    NamespaceName,
    PullPolicy,
    Seconds,
    Text,
    cel_rule,
    cel_unchanged,
    schema_extensions,
)
from gpuyard.api.gpufirmwareupdate.crd import FileName, RequiredImage
from gpuyard.api.json_types import Json
from gpuyard.api.schema import cluster_resource, resource_schema

MAX_EVENTS = 1000
MAX_MESSAGES = 50
MAX_STATE_MESSAGE = 200
REFLASH = "reflash"
NVIDIA_RESET = "nvidia"

RecoveryType = Literal["slot", "amc", "sbr", "reflash", "nvidia"]
_FewNames = Annotated[list[Annotated[str, Field(max_length=317)]], Field(max_length=10)]
_Timeout = Annotated[Seconds, Field(ge=1)]


class EventState(StrEnum):
    WAITING_APPROVAL = "waiting-approval"
    MISSING_FIRMWARE = "missing-firmware"
    BLOCKED = "blocked"
    DRAINING = "draining"
    IN_PROGRESS = "in-progress"
    SUCCEEDED = "succeeded"
    FAILED = "failed"


class XpuSmi(Model):
    image: RequiredImage
    """An image that has `xpu-smi` and a shell."""
    pull_policy: PullPolicy = "IfNotPresent"
    """The pull policy of that image."""
    insecure_skip_tls_verify: bool | None = Field(None, alias="insecureSkipTLSVerify")
    """This field is accepted and has no effect, because the nodes pull the images under their own settings.
    """


class ContainerSource(Model):
    name: RequiredImage
    """An image that has a shell, and the firmware file under `/fwupdate`."""
    insecure_skip_tls_verify: bool | None = Field(None, alias="insecureSkipTLSVerify")
    """This field is accepted and has no effect, because the nodes pull the images under their own settings.
    """


class VolumeSource(Model):
    name: Text
    """This field is accepted and has no effect. A reflash needs `containerSource`."""


class Source(Model):
    container_source: ContainerSource | None = None
    """An image that has the firmware."""
    volume_source: VolumeSource | None = None
    """This field is accepted and has no effect. A reflash needs `containerSource`."""


class Firmware(Model):
    source: Source
    """Where the firmware comes from."""
    file: FileName
    """The name of the file that a reflash writes."""


class Drain(EvictionRules):
    enable: bool = True
    """Evict the pods that use the vendor's GPUs on the node. If it is off, the recovery waits for them to
    end.
    """
    timeout_seconds: Seconds = 300
    """How long those pods have to end. The attempt then fails. 0 waits for ever."""
    namespaces_to_skip: list[NamespaceName] = Field(
        [], max_length=64, json_schema_extra={"x-kubernetes-list-type": "set"}
    )
    """The pods in these namespaces are waited for, and never evicted."""


class Timeouts(Model):
    reset_seconds: _Timeout = 300
    """How long the Job of a reset may run. The GPU then has 60 seconds to become healthy."""
    reflash_seconds: _Timeout = 600
    """How long the Job of a reflash may run. The GPU then has 60 seconds to become healthy."""


class ApprovalSelector(Model):
    recovery_type: RecoveryType | None = None
    """Approve only the events for which this type is suggested."""
    node_name: Text | None = None
    """Approve only the events on this node."""
    node_selector: Labels = Field({})
    """Approve only the events on nodes with these labels."""


class Override(Model):
    recovery_type: RecoveryType
    """The type of recovery to use in place of the suggested one."""


class Approval(Model):
    model_config = ConfigDict(
        json_schema_extra=schema_extensions(
            cel_rule("has(self.eventId) != has(self.selector)", "set eventId or selector"),
            cel_rule(
                "!self.?persistent.orValue(false) || has(self.selector)", "needs a selector", "persistent"
            ),
        )
    )

    id: Annotated[str, Field(min_length=1, max_length=63)] | None = None
    """Identifies the approval. The controller fills it in if it is unset."""
    event_id: Text | None = None
    """Approve the event with this ID, even if its retries are spent."""
    selector: ApprovalSelector | None = None
    """Approve the events that match."""
    override: Override | None = None
    """Carry out another type of recovery than the suggested one."""
    persistent: bool = False
    """Keep the approval for later events and for retries."""
    consumed: bool = False
    """The controller sets this once an approval that is not persistent has been used."""
    comment: Annotated[str, Field(max_length=1024)] | None = None
    """A note for other people, such as a ticket's number."""


class RecoverySpec(Model):
    model_config = ConfigDict(
        json_schema_extra=schema_extensions(
            cel_rule(
                "self.defaultResetType == 'nvidia' || has(self.xpuSmi)",
                "is needed for Intel GPUs",
                "xpuSmi",
            )
        )
    )

    device_id: DeviceId
    """The PCI device ID of the plan's GPUs. If two plans match a GPU, the older one has it."""
    sub_device_id: DeviceId | None = None
    """Match only the GPUs with this PCI subsystem device ID."""
    sub_vendor_id: DeviceId | None = None
    """Match only the GPUs with this PCI subsystem vendor ID."""
    default_reset_type: Literal["slot", "amc", "sbr", "nvidia"]
    """How a GPU is reset. `nvidia` makes this a plan for NVIDIA GPUs, which `nvidia-smi --gpu-reset` resets.
    The other types are for Intel GPUs.
    """
    max_retries: int = Field(3, ge=0, le=100)
    """How often a failed recovery is retried. After that, only an approval by the event's ID starts another
    attempt.
    """
    xpu_smi: XpuSmi | None = None
    """The image that resets Intel GPUs."""
    firmware: Firmware | None = None
    """The firmware for a reflash."""
    drain: Drain = Drain()
    """How the pods that use the node's GPUs are removed before a recovery."""
    timeouts: Timeouts = Timeouts()
    """How long the Jobs may run."""
    skip_image_verification: bool = False
    """Do not try the images on the node before it is cordoned."""
    tolerations: list[Toleration] = Field([], max_length=64)
    """This field is accepted and has no effect, because the Jobs tolerate every taint."""
    approvals: list[Approval] = Field(
        [],
        max_length=256,
        json_schema_extra=schema_extensions(
            cel_rule(
                "self.all(a, !has(a.id) || self.exists_one(b, has(b.id) && b.id == a.id))",
                "each id must be unique",
            )
        ),
    )
    """The recoveries that are allowed. No GPU is reset without an approval."""


class EventType(Model):
    type: RecoveryType
    """The type of recovery that is carried out."""
    suggested_type: RecoveryType
    """The type that would be carried out without an override."""


class RecoveryEvent(Model):
    id: Text
    """The event's ID, as `evt-<node>-<type>-<PCI address>`."""
    node_name: Text
    """The node that the GPU is in."""
    gpu_bdf: Text = Field(alias="gpuBDF")
    """The GPU's PCI address."""
    reason: Text
    """Why the GPU needs recovery: `gpu-wedged`, `survivability-mode` or `gpu-reset-required`."""
    recovery_type: EventType
    """The suggested and the chosen type of recovery."""
    state: EventState
    """How far the recovery is."""
    state_message: Annotated[str, Field(max_length=MAX_STATE_MESSAGE)] | None = None
    """What the recovery waits for, or why it failed."""
    approval_id: Text | None = None
    """The ID of the approval for this attempt."""
    approval_matched_at: Text | None = None
    """When that approval was matched to the event."""
    image_verify_generation: int | None = None
    """The plan's generation when the images were tried."""
    drain_started_at: Text | None = None
    """When the node was cordoned."""
    pods_blocking_drain: _FewNames | None = None
    """Up to ten of the pods that the drain waits for."""
    claims_blocking_reset: _FewNames | None = None
    """Up to ten of the ResourceClaims that still have the GPU."""
    job_name: Text | None = None
    """The Job of this attempt."""
    past_jobs: Annotated[list[Text], Field(max_length=10)] | None = None
    """The Jobs of the last attempts that failed."""
    retry_count: int = 0
    """How many attempts have failed."""
    last_updated: Text | None = None
    """When the state last changed."""


class RecoveryStatus(Model):
    state: Literal["idle", "active", "error"] | None = None
    """`active` while any GPU needs recovery, and `error` if an event's retries are spent or its firmware is
    missing.
    """
    messages: list[Annotated[str, Field(max_length=1024)]] = Field([], max_length=MAX_MESSAGES)
    """The latest changes of the events, oldest first."""
    events: list[RecoveryEvent] = Field([], max_length=MAX_EVENTS)
    """One event for each GPU that needs recovery."""


_COLUMNS = (
    ("Device", "string", ".spec.deviceId"),
    ("Reset", "string", ".spec.defaultResetType"),
    ("State", "string", ".status.state"),
    ("Age", "date", ".metadata.creationTimestamp"),
)


def definition() -> Json:
    reflash = "e.recoveryType.type == 'reflash' && e.state in ['in-progress', 'blocked']"
    running = (
        f"(has(oldSelf.status) && has(oldSelf.status.events) && oldSelf.status.events.exists(e, {reflash}))"
    )
    immutable = cel_rule(
        f"{cel_unchanged('firmware')} || !{running}",
        "firmware cannot change during a reflash",
    )
    schema = resource_schema(
        "How GPUs of one model are reset, once that is approved.", RecoverySpec, RecoveryStatus, immutable
    )
    return cluster_resource({"kind": "GPURecoveryPlan", "plural": "gpurecoveryplans"}, schema, _COLUMNS, [])
