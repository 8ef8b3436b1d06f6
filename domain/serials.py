"""Serial numbers: which of them identify nothing, and gpuid's labels for them."""

import re
from collections.abc import Collection

from gpuyard.domain.labels import label_value

GPUID_LABEL_PREFIX = "gpuid.github.com/"

_NONE = "na"

# Both are matched against a value's letters and digits alone, in lower case.
_BLANK = re.compile(r"(gpu|mig|0x)?(0*|f+|x+|redacted)")
_STOCK_PHRASE = re.compile(
    r"na|none|null|empty|invalid|unknown|unspecified|undefined|default(string)?|oem|tobefilledbyoem"
    r"|not(supported|specified|available|applicable|present|set)|0?1234567890?"
    r"|(system|chassis|baseboard)?(productname|serialnumber)"
)


def none_if_placeholder(text: str | None) -> str | None:
    """None for what firmware, a hypervisor or a person writes in place of a serial, a UUID or a name."""
    plain = re.sub(r"[\W_]", "", (text or "").lower())
    return None if _BLANK.fullmatch(plain) or _STOCK_PHRASE.fullmatch(plain) else text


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
    return {GPUID_LABEL_PREFIX + name: value for name, value in labels.items()}


def _value(serial: str) -> str:
    return _NONE if serial == "N/A" else label_value(serial) or _NONE
