"""The serial labels that gpuid, a program that gpuyard replaces, writes on a Node."""

SERIAL_LABELS = {
    "gb200": {
        "chassis": "1821225190819",
        "chassis-count": "1",
        "gpu-0": "1761025346615",
        "gpu-1": "1761125340953",
    },
    "h100": {
        f"gpu-{j}": f"165{serial}"
        for j, serial in enumerate(
            (2823054567, 2823055642, 2823055647, 2823055931, 2923033989, 2923034028, 2923034291, 3023018213)
        )
    },
}
"""What gpuid writes for the two real captures."""


def serial_labels(labels):
    """Return the labels in gpuid's domain, without that prefix."""
    return {
        name.partition("/")[2]: value
        for name, value in labels.items()
        if name.startswith("gpuid.github.com/")
    }
