"""GPUs as a table for a person."""

from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpuyard.cli.gpuyard.host_health import NO_GPU, is_from_capture
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.health import HealthFault
from gpuyard.domain.partitioning import Partition
from gpuyard.domain.partitions.layouts import MIG
from gpuyard.domain.pci import pci_id
from gpuyard.domain.text import printable

_COLUMNS = ("PCI ADDRESS", "MODEL", "MEMORY", "SERIAL", "NUMA", "DRIVER", "STATE")


def print_gpus(
    gpus: Sequence[Gpu], faults: Mapping[str, Sequence[HealthFault]], unsupported: str | None
) -> None:
    # Never narrower than the table: a serial that is cut or folded cannot be searched for.
    console = Console(width=1000, highlight=False)
    if not gpus:
        console.print(unsupported or NO_GPU)
        return
    table = Table(*_COLUMNS, box=None, pad_edge=False)
    for gpu in gpus:
        cells = (
            gpu.address,
            gpu.product_name or f"{gpu.vendor} {pci_id(gpu.pci.device_id) or 'GPU'}",
            f"{gpu.memory_mib} MiB" if gpu.memory_mib else "unknown",
            gpu.serial or "-",
            "-" if gpu.pci.numa_node is None else str(gpu.pci.numa_node),
            " ".join(filter(None, (gpu.pci.driver, gpu.driver_version))) or "-",
        )
        troubles = [*([gpu.problem.kind] if gpu.problem else []), *(f.kind for f in faults[gpu.address])]
        table.add_row(
            *map(_plain, cells), Text(", ".join(troubles), "red") if troubles else Text("Usable", "green")
        )
        for partition in gpu.partitions:
            table.add_row(*_partition_row(partition, healthy=gpu.responsive and not faults[gpu.address]))
    console.print(table)
    usable = sum(not (gpu.problem or faults[gpu.address]) for gpu in gpus)
    instances = sum(len(gpu.partitions) for gpu in gpus)
    console.print(
        f"\n{len(gpus)} on the bus, {usable} usable" + (f"; MIG instances: {instances}" if instances else "")
    )
    for gpu in gpus:
        for note in filter(None, (_note(gpu), *(fault.message for fault in faults[gpu.address]))):
            console.print(_plain(f"{gpu.address}: {note}"))
    if any(is_from_capture(partition) for gpu in gpus for partition in gpu.partitions):
        console.print(
            "A capture names no MIG profile, so each follows from the instance's memory and engines."
        )
    if unsupported:
        console.print(unsupported)


def _partition_row(partition: Partition, *, healthy: bool) -> list[Text]:
    mib, whole = partition.profile.memory_mib, partition.uuid or is_from_capture(partition)
    cells = ("", f"  MIG {partition.name}", f"{mib} MiB" if mib else "unknown", "-", "-", "-")
    trouble = "Incomplete" if not whole else None if healthy else "Unhealthy"
    return [*map(_plain, cells), Text(trouble, "red") if trouble else Text("Usable", "green")]


def _note(gpu: Gpu) -> str | None:
    if (
        gpu.responsive
        and gpu.partitioning
        and gpu.partitioning.enabled
        and gpu.partitioning.technology == MIG
        and not gpu.partitions
    ):
        return "MIG mode is on and it has no instance, so nothing of it is offered"
    if gpu.problem:
        return gpu.problem.message
    if gpu.integrated:
        return "it is integrated, and has no memory of its own"
    if not gpu.memory_mib:
        return "memory unknown, so no selector on memory will match it"
    if gpu.memory_source == "model":
        return "memory is the model's nominal size, since the driver did not give it"
    return None


def _plain(text: str) -> Text:
    return Text(printable(text))  # A string would be read as markup.
