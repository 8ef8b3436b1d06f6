"""NVIDIA's user-space driver: real shared objects, `nvidia-smi`, and the files that they answer from."""

import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from gpuyard.api.errors import GpuyardError
from gpuyard.simulator.machine import NVIDIA, Card, Machine
from gpuyard.simulator.tree import File, Link, Tree, text

STATE_FOLDER = ".simulator"

# On the host it finds the state folder above itself. In a container it knows only its device nodes.
_NVIDIA_SMI = """#!/bin/sh
root=$(cd "$(dirname "$0")" && pwd)
while [ -n "$root" ] && [ ! -d "$root/{state}" ]; do root=${{root%/*}}; done
index=0
gpu() {{
    [ -n "$root" ] || [ -e "/dev/nvidia$1" ] || return 0
    printf 'GPU %s: %s (UUID: %s)\\n' "$index" "$2" "$3"
    index=$((index + 1))
}}
case "$*" in
    "" | -L | --list-gpus) {gpus} ;;
    "-q -x" | "-x -q") cat "$root/{state}/nvidia-smi.xml" ;;
    *) echo "The simulated nvidia-smi knows only -L and -q -x." >&2; exit 2 ;;
esac
"""


def tree(machine: Machine) -> Tree:
    if machine.driver_root is None or not any(card.vendor_id == NVIDIA for card in machine.cards):
        return {}
    cards = [card for card in machine.cards if card.driver == "nvidia"]
    root = os.path.normpath(f"/{machine.driver_root}").strip("/")
    folder = str(Path(root, f"usr/lib/{platform.machine()}-linux-gnu"))
    files: Tree = {
        f"{STATE_FOLDER}/nvml/system": _answers(
            {"cards": " ".join(c.address for c in cards), **machine.nvml}
        ),
        f"{STATE_FOLDER}/nvidia-smi.xml": text(
            f'<?xml version="1.0" ?>\n{machine.capture or _report(machine, cards)}'
        ),
        str(Path(root, "usr/bin/nvidia-smi")): File(_nvidia_smi(cards).encode(), 0o755),
    }
    files |= {f"{STATE_FOLDER}/nvml/{card.address}": _answers(_card_answers(card)) for card in cards}
    for name, source in (("libnvidia-ml.so", "nvml.c"), ("libcuda.so", "cuda.c")):
        library = _compile(source, f"{name}.1", tuple(machine.missing_symbols))
        files[f"{folder}/{name}.{machine.driver_version}"] = File(library, 0o755)
        files[f"{folder}/{name}.1"] = Link(f"{name}.{machine.driver_version}")
        files[f"{folder}/{name}"] = Link(f"{name}.1")
    return files


def _card_answers(card: Card) -> dict[str, object]:
    answers: dict[str, object] = {
        "pci_ids": (card.device_id or 0) << 16 | NVIDIA,
        "minor_number": card.minor,
        "temperature": 105 if "overheat" in card.faults else 35,
    }
    answers |= {f"xid.{position}": xid for position, xid in enumerate(card.xids)}
    return answers | dict.fromkeys(card.faults, 1) | card.nvml


def _answers(values: Mapping[str, object]) -> File:
    return text("".join(f"\n{key}={' '.join(str(value).split())[:4000]}" for key, value in values.items()))


def _nvidia_smi(cards: list[Card]) -> str:
    calls = [
        shlex.join(["gpu", str(card.minor), *(str(card.nvml.get(key, "N/A")) for key in ("name", "uuid"))])
        for card in cards
        if "lost" not in card.faults
    ]
    return _NVIDIA_SMI.format(
        state=STATE_FOLDER, gpus="; ".join(calls) or "echo No devices were found; exit 6"
    )


def _report(machine: Machine, cards: list[Card]) -> str:
    """The elements of `nvidia-smi -q -x` that identify a card."""
    root = Element("nvidia_smi_log")
    _add(root, {"driver_version": machine.nvml.get("driver_version"), "attached_gpus": len(cards)})
    for card in cards:
        bus_id, memory = card.address.upper().zfill(16), card.nvml.get("memory")
        facts = {
            "product_name": card.nvml.get("name"),
            "serial": card.nvml.get("serial"),
            "uuid": "GPU is lost" if "lost" in card.faults else card.nvml.get("uuid"),
            "minor_number": card.minor,
            "platformInfo/chassis_serial_number": card.nvml.get("chassis_serial"),
            "pci/pci_device_id": f"{card.device_id or 0:04X}{NVIDIA:04X}",
            "pci/pci_bus_id": bus_id,
            "fb_memory_usage/total": memory and f"{int(memory) // 2**20} MiB",
        }
        _add(SubElement(root, "gpu", id=bus_id), facts)
    indent(root, "\t")
    return tostring(root, "unicode")


def _add(top: Element, values: Mapping[str, object]) -> None:
    for path, value in values.items():
        element = top
        for name in path.split("/"):
            existing = element.find(name)
            element = SubElement(element, name) if existing is None else existing
        element.text = "N/A" if value is None else str(value)


@cache
def _compile(source: str, soname: str, missing_symbols: tuple[str, ...]) -> bytes:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, soname)
        flags = [
            "-shared",
            "-fPIC",
            f"-Wl,-soname,{soname}",
            *(f"-D{name}=no_{name}" for name in missing_symbols),
        ]
        try:
            command = [*compiler, *flags, "-o", str(output), str(Path(__file__).with_name(source)), "-ldl"]
            subprocess.run(command, check=True, capture_output=True, text=True)
        except FileNotFoundError:
            raise GpuyardError(
                f"simulating NVIDIA's driver needs a C compiler, and {compiler[0]} is not installed"
            ) from None
        except subprocess.CalledProcessError as error:
            raise GpuyardError(f"cannot compile the simulated {soname}: {error.stderr.strip()}") from None
        return output.read_bytes()
