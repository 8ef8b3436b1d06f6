"""Reads the output of `nvidia-smi topo -m` and `nvidia-smi nvlink -R`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_LEVEL = re.compile(r"X|PIX|PXB|PHB|NODE|SYS|SOC|NV[0-9]+")


@dataclass(frozen=True)
class Topology:
    """The PCIe topology. Each list has one entry for each GPU, in the driver's order."""

    numa_nodes: Sequence[int | None]
    nics: Mapping[str, Sequence[str]]


def topology(text: str) -> Topology | None:
    """Parse `nvidia-smi topo -m`. Return None if the text has no complete matrix."""
    text = re.sub(r"\x1b?\[[0-9;]*m", "", text)
    table = [line.split() for line in text.splitlines() if re.match(r"\s*GPU[0-9]+\s", line + " ")]
    if not table:
        return None
    header, *rows = table
    columns = header[: header.index("CPU")] if "CPU" in header else header
    levels = [row[1 : len(columns) + 1] for row in rows]
    if not rows or any(len(row) < len(columns) or not all(map(_LEVEL.fullmatch, row)) for row in levels):
        return None
    # Older drivers head a column with the NIC's own name, and have no legend.
    names = dict(re.findall(r"^\s*(NIC[0-9]+):\s*(\S+)", text, re.MULTILINE))
    nics = {
        names.get(column, column): [row[position] for row in levels]
        for position, column in enumerate(columns)
        if not re.fullmatch("GPU[0-9]+", column)
    }
    # The NUMA column follows that of the CPUs. A Grace node lists several NUMA nodes, of which the first has
    # those CPUs.
    numa = (re.match("[0-9]{1,4}", " ".join(row[len(columns) + 2 :])) for row in rows)
    return Topology([int(match[0]) if match else None for match in numa], nics)


def remote_links(text: str) -> dict[tuple[int, int], int]:
    """Parse `nvidia-smi nvlink -R`. Return the far end's link number, by GPU index and link number."""
    found = {}
    gpu = None
    for line in text.splitlines():
        if match := re.match(r"\s*GPU ([0-9]{1,4}):", line):
            gpu = int(match[1])
        elif gpu is not None and (match := re.match(r"\s*Link ([0-9]{1,4}):.*: Link ([0-9]{1,4})\s*$", line)):
            found[gpu, int(match[1])] = int(match[2])
    return found
