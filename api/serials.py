"""The serial-number labels of gpuid."""

from collections.abc import Collection

from gpuyard.api.labels import label_value

PREFIX = "gpuid.github.com/"

_NONE = "na"


def serial_labels(pairs: Collection[tuple[str, str]]) -> dict[str, str]:
    """From each GPU's chassis serial and its own, as `nvidia-smi` writes them.

    Serials are numbered in sorted order within their chassis, not by slot.
    """
    groups, labels = sorted({chassis for chassis, _ in pairs}), {}
    if count := sum(_value(chassis) != _NONE for chassis in groups):
        labels["chassis-count"] = str(count)
    for i, chassis in enumerate(groups):
        prefix = ""
        if _value(chassis) != _NONE:
            key, prefix = ("chassis", "") if len(groups) == 1 else (f"chassis-{i}", f"chassis-{i}-")
            labels[key] = _value(chassis)
        serials = sorted({serial for group, serial in pairs if group == chassis})
        labels |= {f"{prefix}gpu-{j}": _value(serial) for j, serial in enumerate(serials) if serial}
    return {PREFIX + name: value for name, value in labels.items()}


def _value(serial: str) -> str:
    return _NONE if serial == "N/A" else label_value(serial) or _NONE
