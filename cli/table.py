"""GPUs as a table for a person."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpuyard.api.gpu import Gpu, pci_id
from gpuyard.api.text import printable

_COLUMNS = ("PCI ADDRESS", "MODEL", "MEMORY", "SERIAL", "NUMA", "DRIVER", "STATE")


def print_gpus(gpus: Sequence[Gpu]) -> None:
    # Never narrower than the table: a serial that is cut or folded cannot be searched for.
    console = Console(width=1000, highlight=False)
    if not gpus:
        console.print("No NVIDIA or Intel GPU is on the PCI bus.")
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
        state = Text(gpu.problem.kind, "red") if gpu.problem else Text("Usable", "green")
        table.add_row(*map(_plain, cells), state)
    console.print(table)
    console.print(f"\n{len(gpus)} on the bus, {sum(not gpu.problem for gpu in gpus)} usable")
    for gpu in gpus:
        if note := _note(gpu):
            console.print(_plain(f"{gpu.address}: {note}"))


def _note(gpu: Gpu) -> str | None:
    if gpu.problem:
        return gpu.problem.message
    if not gpu.memory_mib:
        return "memory unknown, so no selector on memory will match it"
    if gpu.memory_source == "model":
        return "memory is the model's nominal size, since the driver did not give it"
    return None


def _plain(text: str) -> Text:
    return Text(printable(text))  # A string would be read as markup.
