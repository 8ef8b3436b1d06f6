"""The agent's settings that come from the ClusterPolicy. The controller passes them as one JSON object."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from enum import Enum
from functools import cached_property
from types import NoneType, UnionType
from typing import Any, Self, get_args, get_origin, get_type_hints

from gpuyard.api.clusterpolicy.agent_settings import PolicySettings
from gpuyard.api.health import XidClass
from gpuyard.api.modes import ByPath
from gpuyard.api.vendors import Vendor
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.pci import pci_id


@dataclass(frozen=True)
class AgentConfig(PolicySettings):
    """It inherits the policy's fields that are marked `ForAgent`, and adds the settings for each vendor."""

    vendors: Collection[str] = get_args(Vendor)
    """The vendors whose GPUs are managed."""
    allow_ids: Mapping[str, Collection[str]] = field(default_factory=dict)
    """By vendor, the only PCI device IDs to advertise, such as `0x56c0`. An empty list allows all."""
    deny_ids: Mapping[str, Collection[str]] = field(default_factory=dict)
    """By vendor, the PCI device IDs not to advertise."""
    by_path: Mapping[str, ByPath] = field(default_factory=dict)
    """By vendor, what a container gets of /dev/dri/by-path in `dp` mode."""
    vendor_metrics: Collection[str] = ()
    """The vendors whose exporters' metric names are served even in the mode `none`."""
    no_vendor_metrics: Collection[str] = ()
    """The vendors whose exporters' metric names are never served."""

    def allows(self, gpu: Gpu) -> bool:
        """Return whether the GPU passes the device ID filters."""
        allowed = self.allow_ids.get(gpu.vendor)
        denied = self.deny_ids.get(gpu.vendor, ())
        if not (allowed or denied):
            return True
        device_id = pci_id(gpu.pci.device_id)
        return (not allowed or device_id in allowed) and device_id not in denied

    def serves_vendor_metrics(self, vendor: str, *, observing: bool) -> bool:
        """In the mode `none`, the vendor's own exporter usually serves those names, so they are opt-in."""
        return vendor in self.vendor_metrics if observing else vendor not in self.no_vendor_metrics

    @cached_property
    def xids(self) -> Mapping[int, XidClass]:
        """The Xids whose class is set here, in place of the vendor's table."""
        return {
            **dict.fromkeys(self.hardware_xids, XidClass.HARDWARE),
            **dict.fromkeys(self.application_xids, XidClass.APPLICATION),
            **dict.fromkeys(self.ignored_xids, XidClass.IGNORED),
        }

    def to_json(self) -> str:
        """Equal settings give equal text, because any change to the text rolls the agent's pods."""
        return json.dumps(asdict(self), sort_keys=True, separators=(",", ":"), default=sorted)

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Raise ValueError, naming the setting, for an unknown key or a value of the wrong type."""
        try:
            document = json.loads(text.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"it is not valid JSON ({error})") from None
        if not isinstance(document, dict):
            raise ValueError("it must be a JSON object")
        types = get_type_hints(cls)
        settings = {}
        for name, value in document.items():
            if name not in types:
                raise ValueError(f"this release has no setting named {name!r:.60}")
            try:
                settings[name] = _decode(types[name], value)
            except ValueError as error:
                raise ValueError(f"the setting {name} is invalid: {error}") from None
        return cls(**settings)


def _decode(annotation: Any, value: Any) -> Any:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is UnionType:
        (required,) = (argument for argument in arguments if argument is not NoneType)
        return None if value is None else _decode(required, value)
    if origin is Mapping:
        return {key: _decode(arguments[1], item) for key, item in _decode(dict, value).items()}
    if origin is not None:
        return tuple(_decode(arguments[0], item) for item in _decode(list, value))
    if issubclass(annotation, Enum):
        return annotation(value)
    if annotation is float:  # The floats are intervals, and one of 0 would keep a loop spinning.
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise ValueError(f"{value!r:.40} is not a number above 0")
    elif type(value) is not annotation:
        raise ValueError(f"{value!r:.40} is not of the type {annotation.__name__}")
    return value
