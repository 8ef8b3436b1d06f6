"""Serial numbers: which values are only placeholders, and the node labels that gpuid makes from them.

gpuid is a tool that labels nodes with their GPUs' serial numbers. gpuyard sets the same labels.
"""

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
    """Return None for what firmware, a hypervisor or a person writes in place of a serial, UUID or name."""
    plain = re.sub(r"[\W_]", "", (text or "").lower())
    return None if _BLANK.fullmatch(plain) or _STOCK_PHRASE.fullmatch(plain) else text


def serial_labels(pairs: Collection[tuple[str, str]]) -> dict[str, str]:
    """Return gpuid's labels, given each GPU's chassis serial and its own as `nvidia-smi` writes them.

    Serials are numbered in sorted order within their chassis, and not by PCI slot.
    """
    all_chassis = sorted({chassis for chassis, _ in pairs})
    labels = {}
    if count := sum(_value(chassis) != _NONE for chassis in all_chassis):
        labels["chassis-count"] = str(count)
    for chassis_number, chassis in enumerate(all_chassis):
        prefix = ""
        if _value(chassis) != _NONE and len(all_chassis) == 1:
            labels["chassis"] = _value(chassis)
        elif _value(chassis) != _NONE:
            labels[f"chassis-{chassis_number}"] = _value(chassis)
            prefix = f"chassis-{chassis_number}-"
        serials = sorted({serial for its_chassis, serial in pairs if its_chassis == chassis})
        for number, serial in enumerate(serials):
            if serial:
                labels[f"{prefix}gpu-{number}"] = _value(serial)
    return {GPUID_LABEL_PREFIX + name: value for name, value in labels.items()}


def _value(serial: str) -> str:
    return _NONE if serial == "N/A" else label_value(serial) or _NONE
