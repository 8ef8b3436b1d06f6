"""Prints the table of `gpuyard discover`, followed by notes on whatever is wrong or unknown."""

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

_HEADINGS = ("PCI ADDRESS", "MODEL", "MEMORY", "SERIAL", "NUMA", "DRIVER", "STATE")


def print_gpus(
    gpus: Sequence[Gpu], faults: Mapping[str, Sequence[HealthFault]], unsupported_note: str | None
) -> None:
    # The console is never narrower than the table, because a serial that is cut cannot be searched for.
    console = Console(width=1000, highlight=False)
    if not gpus:
        console.print(unsupported_note or NO_GPU)
        return
    table = Table(*_HEADINGS, box=None, pad_edge=False)
    for gpu in gpus:
        table.add_row(*_gpu_row(gpu, faults[gpu.address]))
        for partition in gpu.partitions:
            table.add_row(
                *_partition_row(partition, gpu_is_healthy=gpu.responsive and not faults[gpu.address])
            )
    console.print(table)

    usable = sum(not (gpu.problem or faults[gpu.address]) for gpu in gpus)
    partitions = [partition for gpu in gpus for partition in gpu.partitions]
    summary = f"GPUs: {len(gpus)} on the bus, {usable} usable"
    console.print(f"\n{summary}; MIG instances: {len(partitions)}" if partitions else f"\n{summary}")
    for gpu in gpus:
        notes = [_note(gpu), *(fault.message for fault in faults[gpu.address])]
        for note in filter(None, notes):
            console.print(_plain(f"{gpu.address}: {note}"))
    if any(map(is_from_capture, partitions)):
        console.print(
            "A capture names no MIG profile, so each follows from the instance's memory and engines."
        )
    if unsupported_note:
        console.print(unsupported_note)


def _gpu_row(gpu: Gpu, faults: Sequence[HealthFault]) -> list[Text]:
    cells = (
        gpu.address,
        gpu.product_name or f"{gpu.vendor} {pci_id(gpu.pci.device_id) or 'GPU'}",
        _memory(gpu.memory_mib),
        gpu.serial or "-",
        "-" if gpu.pci.numa_node is None else str(gpu.pci.numa_node),
        " ".join(filter(None, (gpu.pci.driver, gpu.driver_version))) or "-",
    )
    problems: list[str] = [gpu.problem.kind] if gpu.problem else []
    problems += [fault.kind for fault in faults]
    return [*map(_plain, cells), _state(", ".join(problems))]


def _partition_row(partition: Partition, *, gpu_is_healthy: bool) -> list[Text]:
    cells = ("", f"  MIG {partition.name}", _memory(partition.profile.memory_mib), "-", "-", "-")
    if not (partition.uuid or is_from_capture(partition)):
        problem = "Incomplete"  # The GPU instance has no compute instance.
    else:
        problem = "" if gpu_is_healthy else "Unhealthy"
    return [*map(_plain, cells), _state(problem)]


def _note(gpu: Gpu) -> str | None:
    mig_is_on = gpu.partitioning and gpu.partitioning.enabled and gpu.partitioning.technology == MIG
    if gpu.responsive and mig_is_on and not gpu.partitions:
        return "MIG mode is on and the GPU has no instance, so nothing of it is advertised"
    if gpu.problem:
        return gpu.problem.message
    if gpu.integrated:
        return "the GPU is integrated, and has no memory of its own"
    if not gpu.memory_mib:
        return "memory unknown, so no selector on memory will match it"
    if gpu.memory_source == "model":
        return "its memory is the model's nominal size, since the driver did not report one"
    return None


def _memory(mib: int | None) -> str:
    return f"{mib} MiB" if mib else "unknown"


def _state(problem: str) -> Text:
    return Text(problem, "red") if problem else Text("Usable", "green")


def _plain(text: str) -> Text:
    return Text(printable(text))  # rich would read a plain string as markup.
