"""The value of the annotation that requests a validation: any text, and then perhaps ` gpus=ADDRESS,...`."""

from collections.abc import Iterable

from gpuyard.domain.pci import pci_address

_MARKER = " gpus="
_MAX_GPUS = 32


def request_value(request_id: str, addresses: Iterable[str] = ()) -> str:
    """The GPUs at `addresses` are then tested even while they are out of service."""
    named = ",".join(addresses)
    return request_id + _MARKER + named if named else request_id


def requested_gpus(value: str) -> tuple[str, ...]:
    """Return the PCI addresses that a request names."""
    words = value.partition(_MARKER)[2].split(",", _MAX_GPUS)[:_MAX_GPUS]
    return tuple(dict.fromkeys(filter(None, (pci_address(word.strip()) for word in words))))
