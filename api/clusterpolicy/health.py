"""A ClusterPolicy's `health` section."""

from typing import Annotated

from pydantic import ConfigDict, Field

from gpuyard.api.fields import Model, cel_rule, schema_extensions
from gpuyard.api.health import XidClass

_Celsius = Annotated[int, Field(ge=1, le=130)]
_Xids = Annotated[list[Annotated[int, Field(ge=1, le=999)]], Field(max_length=64)]


def _apart(one: str, other: str) -> dict[str, str]:
    return cel_rule(
        f"!has(self.{one}) || !has(self.{other}) || self.{one}.all(xid, !(xid in self.{other}))",
        f"may have no Xid that {other} has",
        one,
    )


class Xids(Model):
    model_config = ConfigDict(
        json_schema_extra=schema_extensions(
            _apart("application", "hardware"), _apart("ignored", "hardware"), _apart("ignored", "application")
        )
    )

    hardware: _Xids = Field([])
    """These take a GPU out of service."""
    application: _Xids = Field([])
    """These are recorded against its pods."""
    ignored: _Xids = Field([])
    """These are only counted."""
    # A default in the schema would be stored in every policy, and outlast a change of that default.
    unknown: XidClass | None = None
    """What an Xid is that neither these lists nor the built-in table decides. If unset, it only warns."""


class Health(Model):
    core_temperature_threshold: _Celsius = 100
    """In °C. A GPU is unhealthy above it, or at its own limit if that is lower, until it is 5 °C below."""
    memory_temperature_threshold: _Celsius = 100
    """The same for its memory."""
    check_interval_seconds: int = Field(5, ge=1, le=3600)
    """How often the GPUs are measured. Xids do not wait for it."""
    xids: Xids = Xids()
    """Changes to the built-in table."""
    wait_for_fabric: bool = True
    """Withhold a GPU until it has joined its NVLink fabric. Turn it off for shared NVSwitch mode."""
    device_taints: bool = True
    """Turn it off if the API server has the gate `DRADeviceTaints` and the scheduler has not."""
    evict_pods: bool = False
    """Evict the pods of an unhealthy GPU, as far as `disruption` allows."""
