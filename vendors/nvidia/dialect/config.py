"""NVIDIA's opaque claim configuration. What we cannot honour is refused, never ignored."""

from collections.abc import Mapping

from gpuyard.api.errors import GpuyardError

API_VERSION = "resource.nvidia.com/v1beta1"


def check_config(parameters: object) -> None:
    config = _section(parameters, "parameters", "apiVersion", "kind", "sharing", "iommu")
    _require(config.get("apiVersion"), "apiVersion", API_VERSION)
    _require(config.get("kind"), "kind", "GpuConfig")
    _section(config, "parameters", "apiVersion", "kind", "sharing")
    if config.get("sharing") is None:
        return
    # Time slicing at the default interval is what a GPU does when left alone.
    sharing = _section(config["sharing"], "sharing", "strategy", "timeSlicingConfig", "mpsConfig")
    _require(sharing.get("strategy"), "sharing.strategy", "TimeSlicing")
    _section(sharing, "sharing", "strategy", "timeSlicingConfig")
    slicing = _section(sharing.get("timeSlicingConfig") or {}, "sharing.timeSlicingConfig", "interval")
    _require(slicing.get("interval", "Default"), "sharing.timeSlicingConfig.interval", "Default")


def _section(value: object, path: str, *fields: str) -> Mapping[str, object]:
    if not isinstance(value, Mapping):
        raise GpuyardError(f"{path} must be an object")
    if unknown := sorted(value.keys() - set(fields)):
        raise GpuyardError(f"{path} may not have the field {unknown[0]!r:.80}")
    return value


def _require(value: object, path: str, supported: str) -> None:
    if value != supported:
        raise GpuyardError(f"{path} is {value!r:.80}, and only {supported!r} is supported")
