"""A ClusterPolicy's `health` section."""

from typing import Annotated

from pydantic import ConfigDict, Field

from gpuyard.api.clusterpolicy.for_agent import ForAgent
from gpuyard.api.clusterpolicy.remediation import Remediation
from gpuyard.api.clusterpolicy.repeat_offenders import RepeatOffenders
from gpuyard.api.fields import Model, cel_rule, schema_extensions
from gpuyard.api.health import FaultKind, XidClass

_Celsius = Annotated[int, Field(ge=1, le=130)]
_Xids = Annotated[list[Annotated[int, Field(ge=1, le=999)]], Field(max_length=64)]


def _disjoint(one: str, other: str) -> dict[str, str]:
    return cel_rule(
        f"!has(self.{one}) || !has(self.{other}) || self.{one}.all(xid, !(xid in self.{other}))",
        f"must not list an Xid that {other} also lists",
        one,
    )


class Xids(Model):
    model_config = ConfigDict(
        json_schema_extra=schema_extensions(
            _disjoint("application", "hardware"),
            _disjoint("ignored", "hardware"),
            _disjoint("ignored", "application"),
        )
    )

    hardware: Annotated[_Xids, ForAgent("hardware_xids")] = Field([])
    """Xid errors that take the GPU out of service."""
    application: Annotated[_Xids, ForAgent("application_xids")] = Field([])
    """Xid errors that are recorded against the GPU's pods, and leave the GPU in service."""
    ignored: Annotated[_Xids, ForAgent("ignored_xids")] = Field([])
    """Xid errors that are only counted in the metrics."""
    # A default in the schema would be stored in every policy, and outlast a change of that default.
    unknown: Annotated[XidClass | None, ForAgent("unknown_xids")] = None
    """How to treat an Xid error that is neither in these lists nor decided by the built-in table. If this is
    unset, such an error only causes a warning.
    """


class Health(Model):
    core_temperature_threshold: Annotated[_Celsius, ForAgent()] = 100
    """The core temperature, in °C, above which a GPU is unhealthy. The GPU's own limit applies if that is
    lower. The GPU recovers once it is 5 °C below the limit.
    """
    memory_temperature_threshold: Annotated[_Celsius, ForAgent()] = 100
    """The memory temperature, in °C, above which a GPU is unhealthy. The GPU's own limit applies if that is
    lower. The GPU recovers once its memory is 5 °C below the limit.
    """
    check_interval_seconds: Annotated[int, ForAgent()] = Field(5, ge=1, le=3600)
    """How often the agent checks the health of its GPUs. Xid errors are noticed at once, whatever this
    interval is.
    """
    xids: Xids = Xids()
    """Overrides for the built-in table that says how each NVIDIA Xid error is treated."""
    promote_warnings: Annotated[list[FaultKind], ForAgent()] = Field([], max_length=32)
    """The kinds of warning that count as faults, and so take a GPU out of service."""
    wait_for_fabric: Annotated[bool, ForAgent()] = True
    """Do not advertise a GPU until it has joined its NVLink fabric. Turn this off for the shared NVSwitch
    mode.
    """
    device_taints: Annotated[bool, ForAgent()] = True
    """Keep an unhealthy or cordoned GPU in its ResourceSlice with a taint, where the cluster supports that,
    and do not remove it. Turn this off if the API server has the feature gate `DRADeviceTaints` and the
    scheduler does not.
    """
    evict_pods: bool = False
    """Evict the pods that use an unhealthy GPU, as far as the budget in `spec.disruption` allows."""
    repeat_offenders: RepeatOffenders = RepeatOffenders()
    """When a card that fails again and again is kept out of service."""
    remediation: Remediation = Remediation()
    """Repairs faulty GPUs: it drains, resets and reboots, and at last marks a card for replacement."""
