"""Builds NVIDIA's simulated user-space driver: real shared objects, and the files that they answer from."""

import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.simulator.machine import NVIDIA, SETTINGS_FOLDER, STATE_FOLDER, SimulatedDevice, SimulatedMachine
from gpuyard.simulator.nvidia import mps, smi, smi_report
from gpuyard.simulator.tree import File, Link, Tree, text

_JIT_COMPILER = "libnvidia-ptxjitcompiler.so"
# Nothing calls the JIT compiler, so any shared object stands in for it.
_LIBRARIES = {"libnvidia-ml.so": "nvml.c", "libcuda.so": "cuda.c", _JIT_COMPILER: "cuda.c"}
_SYMPTOMS = {
    "overheat": {"temperature": 105, "clock_reasons": 0x40},
    "ecc": {"ecc_uncorrected.0": 1, "ecc_uncorrected.1": 1},
    "remap": {"remap_failed": 1},
    "reset": {"field.230": 1},
}


def tree(machine: SimulatedMachine) -> Tree:
    if machine.driver_root is None or not any(card.vendor_id == NVIDIA for card in machine.cards):
        return {}
    cards = [card for card in machine.cards if card.driver == "nvidia"]
    root = os.path.normpath(f"/{machine.driver_root}").strip("/")
    folder = str(Path(root, f"usr/lib/{platform.machine()}-linux-gnu"))
    files: Tree = {
        f"{STATE_FOLDER}/nvml/system": _answers(
            {"cards": " ".join(card.address for card in cards), **machine.nvml}
        ),
        **smi.tree(machine, cards, str(Path(root, "usr/bin/nvidia-smi"))),
        str(Path(root, "usr/bin/nvidia-cuda-mps-control")): File(
            mps.control(machine.driver_version).encode(), 0o755
        ),
    }
    files |= {f"{STATE_FOLDER}/nvml/{card.address}": _answers(_card_answers(card)) for card in cards}
    files |= smi_report.tree(machine, {card.address: _card_answers(card) for card in cards})
    for name, source in _LIBRARIES.items():
        hidden = (f"-D{symbol}=no_{symbol}" for symbol in machine.missing_symbols)
        library = _compile(source, "-shared", "-fPIC", f"-Wl,-soname,{name}.1", *hidden)
        if name == "libcuda.so":
            library += _card_lines(cards)
        files[f"{folder}/{name}.{machine.driver_version}"] = File(library, 0o755)
        files[f"{folder}/{name}.1"] = Link(f"{name}.{machine.driver_version}")
        if name != _JIT_COMPILER:
            files[f"{folder}/{name}"] = Link(f"{name}.1")
    if machine.installed_modules is not None:
        # A driver container has the modules that it built, and its own modprobe.
        system = Path(root if machine.driver_root == "/run/nvidia/driver" else "")
        files[str(system / "sbin/modprobe")] = File(_compile("modprobe.c", "-static"), 0o755)
        files[str(system / SETTINGS_FOLDER / "modprobe.answer")] = File(b"")
    return files


def _card_lines(cards: list[SimulatedDevice]) -> bytes:
    """Return the list of GPUs that is appended to libcuda's file. cuda.c describes the format."""
    answering = (card for card in cards if "lost" not in card.faults)
    lines = (
        f"\ncard {card.minor} {card.address} {'switch_links' in card.nvml:d} {'miscompute' in card.faults:d}"
        for card in answering
    )
    return "".join(lines).encode()


def _card_answers(card: SimulatedDevice) -> dict[str, object]:
    answers: dict[str, object] = {
        "pci_ids": (card.device_id or 0) << 16 | NVIDIA,
        "minor_number": card.minor,
        "temperature": 35,
    }
    answers |= {f"xid.{position}": xid for position, xid in enumerate(card.xids)} | card.nvml
    for fault in card.faults:
        answers |= _SYMPTOMS.get(fault, {fault: 1})
    return answers


def _answers(values: Mapping[str, object]) -> File:
    return text("".join(f"\n{key}={' '.join(str(value).split())[:4000]}" for key, value in values.items()))


@cache
def _compile(source: str, *flags: str) -> bytes:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "output")
        try:
            command = [
                *compiler,
                *flags,
                "-o",
                str(output),
                str(Path(__file__).with_name(source)),
                "-ldl",
                "-pthread",
            ]
            subprocess.run(command, check=True, capture_output=True, text=True)
        except FileNotFoundError:
            raise GpuyardError(
                f"simulating NVIDIA's driver needs a C compiler, and {compiler[0]} is not installed"
            ) from None
        except subprocess.CalledProcessError as error:
            raise GpuyardError(f"cannot compile the simulator's {source}: {error.stderr.strip()}") from None
        return output.read_bytes()
