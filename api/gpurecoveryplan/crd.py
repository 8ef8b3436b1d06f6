"""The models of a GPURecoveryPlan, and its CustomResourceDefinition. The fields are those of Intel's."""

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

MAX_EVENTS, MAX_MESSAGES, MAX_STATE_MESSAGE = 1000, 50, 200
REFLASH, NVIDIA_RESET = "reflash", "nvidia"

RecoveryType = Literal["slot", "amc", "sbr", "reflash", "nvidia"]
_Some = Annotated[list[Annotated[str, Field(max_length=317)]], Field(max_length=10)]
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
    """With `xpu-smi` and a shell."""
    pull_policy: PullPolicy = "IfNotPresent"
    """For that image."""
    insecure_skip_tls_verify: bool | None = Field(None, alias="insecureSkipTLSVerify")
    """Accepted. Images are pulled by the nodes, under their own settings."""


class ContainerSource(Model):
    name: RequiredImage
    """With the file under `/fwupdate`, and a shell."""
    insecure_skip_tls_verify: bool | None = Field(None, alias="insecureSkipTLSVerify")
    """Accepted."""


class VolumeSource(Model):
    name: Text
    """Accepted, and not used."""


class Source(Model):
    container_source: ContainerSource | None = None
    volume_source: VolumeSource | None = None


class Firmware(Model):
    source: Source
    file: FileName
    """For a reflash."""


class Drain(EvictionRules):
    enable: bool = True
    """Evict the pods that have that vendor's GPUs on the node. Off waits for them."""
    timeout_seconds: Seconds = 300
    """Then the attempt fails. 0 waits for ever."""
    namespaces_to_skip: list[NamespaceName] = Field(
        [], max_length=64, json_schema_extra={"x-kubernetes-list-type": "set"}
    )
    """Their pods are waited for, and never evicted."""


class Timeouts(Model):
    reset_seconds: _Timeout = 300
    """For the Job. The GPU then has 60 s to show that it is healthy."""
    reflash_seconds: _Timeout = 600
    """The same."""


class ApprovalSelector(Model):
    recovery_type: RecoveryType | None = None
    """Only events for which this is suggested."""
    node_name: Text | None = None
    """Only on this node."""
    node_selector: Labels = Field({})
    """Only on nodes with these labels."""


class Override(Model):
    recovery_type: RecoveryType
    """In place of the suggested one."""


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
    """Filled in if it is unset."""
    event_id: Text | None = None
    """One event, even if its retries are spent."""
    selector: ApprovalSelector | None = None
    override: Override | None = None
    persistent: bool = False
    """Also for later events and retries."""
    consumed: bool = False
    """Set once any other has been used."""
    comment: Annotated[str, Field(max_length=1024)] | None = None
    """For people."""


class RecoverySpec(Model):
    model_config = ConfigDict(
        json_schema_extra=schema_extensions(
            cel_rule(
                "self.defaultResetType == 'nvidia' || has(self.xpuSmi)",
                "is needed for Intel's cards",
                "xpuSmi",
            )
        )
    )

    device_id: DeviceId
    """The model. Of two plans that match a card, the older counts."""
    sub_device_id: DeviceId | None = None
    """Only cards with this PCI subsystem device ID."""
    sub_vendor_id: DeviceId | None = None
    """Only cards with this PCI subsystem vendor ID."""
    default_reset_type: Literal["slot", "amc", "sbr", "nvidia"]
    """`nvidia` makes it a plan for NVIDIA's cards, which `nvidia-smi --gpu-reset` resets."""
    max_retries: int = Field(3, ge=0, le=100)
    """After that, only an approval by the event's ID helps."""
    xpu_smi: XpuSmi | None = None
    firmware: Firmware | None = None
    drain: Drain = Drain()
    timeouts: Timeouts = Timeouts()
    skip_image_verification: bool = False
    """Otherwise the images are tried on the node before it is cordoned."""
    tolerations: list[Toleration] = Field([], max_length=64)
    """Accepted. The Jobs tolerate everything."""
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
    """Nothing is reset without one."""


class EventType(Model):
    type: RecoveryType
    """What is done."""
    suggested_type: RecoveryType
    """What would be done with no override."""


class RecoveryEvent(Model):
    id: Text
    """As `evt-<node>-<type>-<slot>`."""
    node_name: Text
    """Where."""
    gpu_bdf: Text = Field(alias="gpuBDF")
    """The slot."""
    reason: Text
    """`gpu-wedged`, `survivability-mode` or `gpu-reset-required`."""
    recovery_type: EventType
    state: EventState
    """How far it is."""
    state_message: Annotated[str, Field(max_length=MAX_STATE_MESSAGE)] | None = None
    """Why."""
    approval_id: Text | None = None
    """The approval of this attempt."""
    approval_matched_at: Text | None = None
    """When it was found."""
    image_verify_generation: int | None = None
    """The plan's generation when the images were tried."""
    drain_started_at: Text | None = None
    """When the node was cordoned."""
    pods_blocking_drain: _Some | None = None
    """Ten at most."""
    claims_blocking_reset: _Some | None = None
    """The same."""
    job_name: Text | None = None
    """Of this attempt."""
    past_jobs: Annotated[list[Text], Field(max_length=10)] | None = None
    """Of the last ones that failed."""
    retry_count: int = 0
    """How many have failed."""
    last_updated: Text | None = None
    """When the state last changed."""


class RecoveryStatus(Model):
    state: Literal["idle", "active", "error"] | None = None
    """`error` if retries are spent or firmware is missing."""
    messages: list[Annotated[str, Field(max_length=1024)]] = Field([], max_length=MAX_MESSAGES)
    """The last things that happened, oldest first."""
    events: list[RecoveryEvent] = Field([], max_length=MAX_EVENTS)
    """One for each GPU that needs recovery."""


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
    fixed = cel_rule(
        f"{cel_unchanged('firmware')} || !{running}",
        "firmware cannot change during a reflash",
    )
    schema = resource_schema(
        "How GPUs of one model are reset, once that is approved.", RecoverySpec, RecoveryStatus, fixed
    )
    return cluster_resource({"kind": "GPURecoveryPlan", "plural": "gpurecoveryplans"}, schema, _COLUMNS, [])
