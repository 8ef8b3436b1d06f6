"""Computes the node labels that NVIDIA's GPU Feature Discovery would set."""

import re
from collections.abc import Mapping, Sequence

from gpuyard.api.modes import MigStrategy
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.labels import Labels, common_value
from gpuyard.domain.partitioning import Partition
from gpuyard.domain.partitions.geometry import uniform_partitions
from gpuyard.domain.plugin_config import PluginConfig

_ENGINES = {
    **{name: f"{name}-engines" for name in ("copy", "jpeg", "ofa")},
    **{name: f"{name}s" for name in ("decoder", "encoder")},
}
_MODES = {0x0300: "graphics", 0x0302: "compute"}


def feature_labels(gpus: Sequence[Gpu], machine: str | None, strategy: MigStrategy | None) -> Labels:
    product = common_value(gpu.product_name for gpu in gpus)
    architecture = common_value(gpu.architecture for gpu in gpus)
    labels: dict[str, str | int | None] = {
        "gpu.present": True,
        "gpu.count": len(gpus),
        "gpu.product": product and _hyphenated(product),
        "gpu.memory": common_value(gpu.memory_mib for gpu in gpus),
        "gpu.family": architecture and _hyphenated(architecture).lower(),
        "gpu.machine": _hyphenated(machine or "") or "unknown",
        "gpu.mode": _MODES.get(common_value(gpu.pci.class_code for gpu in gpus) or 0, "unknown"),
        "gpu.clique": common_value(gpu.fabric_clique for gpu in gpus),
        "gpu.replicas": 1,
        "gpu.sharing-strategy": "none",
        "mig.capable": any(gpu.partitioning for gpu in gpus),
        "mps.capable": False,
        "vgpu.present": any(gpu.virtual for gpu in gpus),
    }
    if capability := common_value(gpu.compute_capability for gpu in gpus):
        labels |= _version_parts("gpu.compute", capability, "major", "minor")
    if driver := common_value(gpu.driver_version for gpu in gpus):
        labels |= {"cuda.driver-version": driver, "cuda.driver-version.full": driver}
        labels |= _version_parts("cuda.driver-version", driver, "major", "minor", "revision")
        labels |= _version_parts("cuda.driver", driver, "major", "minor", "rev")
    if cuda := common_value(gpu.compute_api_version for gpu in gpus):
        labels["cuda.runtime-version.full"] = cuda
        labels |= _version_parts("cuda.runtime-version", cuda, "major", "minor")
        labels |= _version_parts("cuda.runtime", cuda, "major", "minor")
    if strategy:
        labels |= _resource_labels(labels, gpus, _hyphenated(product or ""), strategy)
    return {f"nvidia.com/{name}": value for name, value in labels.items()}


def _resource_labels(
    common: Mapping[str, str | int | None], gpus: Sequence[Gpu], product: str, policy_strategy: MigStrategy
) -> dict[str, str | int | None]:
    """Return the labels with those that describe the node's extended resources."""
    config = next(filter(None, (gpu.plugin_config for gpu in gpus)), None)
    strategy = (config and config.mig_strategy) or policy_strategy
    labels = dict(common)
    if all(gpu.partitioning and gpu.partitioning.enabled and not gpu.layout_sharing for gpu in gpus):
        labels["gpu.replicas"] = 0  # No whole GPU is left.
    if strategy is not MigStrategy.NONE:
        labels["mig.strategy"] = str(strategy)
        is_single = strategy is MigStrategy.SINGLE
        labels |= _single_strategy_labels(gpus, product) if is_single else _mixed_strategy_labels(gpus)
    for name, replicas in list(labels.items()):
        if name.endswith(".replicas") and replicas:
            labels |= _sharing_labels(name.removesuffix(".replicas"), labels, gpus, config)
    return labels


def partition_resource(partition: Partition) -> str:
    return f"nvidia.com/mig-{partition.name.replace('+', '.')}"


def _sharing_labels(
    prefix: str, labels: Mapping[str, str | int | None], gpus: Sequence[Gpu], config: PluginConfig | None
) -> dict[str, str | int | None]:
    """Return a shared resource's labels. Their keys have its name without `.shared`, even if it is renamed.

    They have room for one number, so layouts show only if they share all GPUs alike.
    """
    suffix = "-SHARED"
    if all(gpu.layout_sharing for gpu in gpus):
        sharing = common_value(gpu.sharing for gpu in gpus)
        memory = labels.get(f"{prefix}.memory")
        replicas = sharing.replicas(memory) if sharing and isinstance(memory, int) and memory else None
    else:
        replicas = config.replicas.get(f"nvidia.com/{prefix}") if config else None
        suffix = "" if config and config.renames else suffix
    if not replicas:
        return {}
    product = labels[f"{prefix}.product"]
    return {
        f"{prefix}.product": product and f"{product}{suffix}",
        f"{prefix}.replicas": replicas,
        f"{prefix}.sharing-strategy": "time-slicing",
    }


def _single_strategy_labels(gpus: Sequence[Gpu], product: str) -> dict[str, str | int | None]:
    if not any(gpu.partitioning and gpu.partitioning.enabled for gpu in gpus):
        return {}
    if not (partitions := uniform_partitions(gpus)):
        zeros = dict.fromkeys(("gpu.count", "gpu.memory", "gpu.replicas"), 0)
        return {"gpu.product": f"{product}-MIG-INVALID", "gpu.sharing-strategy": "", **zeros}
    return _partition_labels("gpu", product, partitions)


def _mixed_strategy_labels(gpus: Sequence[Gpu]) -> dict[str, str | int | None]:
    groups: dict[str, list[Partition]] = {}
    products = {}
    for gpu in gpus:
        for partition in gpu.partitions:
            if partition.uuid:
                prefix = partition_resource(partition).partition("/")[2]
                groups.setdefault(prefix, []).append(partition)
                products[prefix] = _hyphenated(gpu.product_name or "")
    labels: dict[str, str | int | None] = {}
    for prefix, partitions in groups.items():
        labels |= _partition_labels(prefix, products[prefix], partitions)
    return labels


def _partition_labels(
    prefix: str, product: str, partitions: Sequence[Partition]
) -> dict[str, str | int | None]:
    first = partitions[0]
    profile = first.profile
    labels: dict[str, str | int | None] = {
        "product": f"{product}-MIG-{first.name.replace('+', '.')}",
        "count": len(partitions),
        "replicas": 1,
        "sharing-strategy": "none",
        "memory": profile.memory_mib,
        "multiprocessors": profile.resources.get("multiprocessors"),
        "slices.gi": profile.slices,
        "slices.ci": first.slices_used or profile.slices,
        **{f"engines.{name}": profile.resources.get(key) for name, key in _ENGINES.items()},
    }
    return {f"{prefix}.{name}": value for name, value in labels.items()}


def _version_parts(prefix: str, version: str, *names: str) -> dict[str, str]:
    numbers = version.split(".") + [""] * len(names)
    return {f"{prefix}.{name}": number for name, number in zip(names, numbers, strict=False)}


def _hyphenated(text: str) -> str:
    return "-".join(re.sub(r"[^A-Za-z0-9_. -]", "", text).split())
