"""The node labels of NVIDIA's GPU Feature Discovery."""

import re
from collections.abc import Sequence

from gpuyard.api.gpu import Gpu
from gpuyard.api.labels import Labels, agreed

_MODES = {0x0300: "graphics", 0x0302: "compute"}


def feature_labels(gpus: Sequence[Gpu], machine: str | None) -> Labels:
    product = agreed(gpu.product_name for gpu in gpus)
    architecture = agreed(gpu.architecture for gpu in gpus)
    labels: dict[str, str | int | None] = {
        "gpu.present": True,
        "gpu.count": len(gpus),
        "gpu.product": product and _words(product),
        "gpu.memory": agreed(gpu.memory_mib for gpu in gpus),
        "gpu.family": architecture and _words(architecture).lower(),
        "gpu.machine": _words(machine or "") or "unknown",
        "gpu.mode": _MODES.get(agreed(gpu.pci.class_code for gpu in gpus) or 0, "unknown"),
        "gpu.clique": agreed(gpu.fabric_clique for gpu in gpus),
        "gpu.replicas": 1,
        "gpu.sharing-strategy": "none",
        "mig.capable": any(gpu.partitioning for gpu in gpus),
        "mps.capable": False,
        "vgpu.present": any(gpu.virtual for gpu in gpus),
    }
    if capability := agreed(gpu.compute_capability for gpu in gpus):
        labels |= _parts("gpu.compute", capability, "major", "minor")
    if driver := agreed(gpu.driver_version for gpu in gpus):
        labels |= {"cuda.driver-version": driver, "cuda.driver-version.full": driver}
        labels |= _parts("cuda.driver-version", driver, "major", "minor", "revision")
        labels |= _parts("cuda.driver", driver, "major", "minor", "rev")
    if cuda := agreed(gpu.compute_api_version for gpu in gpus):
        labels["cuda.runtime-version.full"] = cuda
        labels |= _parts("cuda.runtime-version", cuda, "major", "minor")
        labels |= _parts("cuda.runtime", cuda, "major", "minor")
    return {f"nvidia.com/{name}": value for name, value in labels.items()}


def _parts(prefix: str, version: str, *names: str) -> dict[str, str]:
    numbers = version.split(".") + [""] * len(names)
    return {f"{prefix}.{name}": number for name, number in zip(names, numbers, strict=False)}


def _words(text: str) -> str:
    return "-".join(re.sub(r"[^A-Za-z0-9_. -]", "", text).split())
