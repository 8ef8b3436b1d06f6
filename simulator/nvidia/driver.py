"""Builds NVIDIA's simulated user-space driver: real shared objects, and the files that they answer from."""

import os
import platform
from collections.abc import Mapping
from pathlib import Path

from gpuyard.simulator.compiler import compile_c
from gpuyard.simulator.machine import NVIDIA, SETTINGS_FOLDER, STATE_FOLDER, SimulatedDevice, SimulatedMachine
from gpuyard.simulator.nvidia import mps, smi, smi_report, symptoms
from gpuyard.simulator.tree import File, Link, Tree, text

_JIT_COMPILER = "libnvidia-ptxjitcompiler.so"
# Nothing calls the JIT compiler, so any shared object stands in for it.
_LIBRARIES = {"libnvidia-ml.so": "nvml.c", "libcuda.so": "cuda.c", _JIT_COMPILER: "cuda.c"}


def tree(machine: SimulatedMachine) -> Tree:
    if machine.driver_root is None or not any(card.vendor_id == NVIDIA for card in machine.cards):
        return {}
    cards = [card for card in machine.cards if card.is_listed_by_nvml]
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
    answers = {card.address: symptoms.answers(card) for card in cards}
    files |= {f"{STATE_FOLDER}/nvml/{address}": _answers(known) for address, known in answers.items()}
    files |= smi_report.tree(machine, answers)
    for name, source in _LIBRARIES.items():
        hidden = (f"-D{symbol}=no_{symbol}" for symbol in machine.missing_symbols)
        library = compile_c(f"nvidia/{source}", "-shared", "-fPIC", f"-Wl,-soname,{name}.1", *hidden)
        if name == "libcuda.so":
            library += _card_lines(cards)
        files[f"{folder}/{name}.{machine.driver_version}"] = File(library, 0o755)
        files[f"{folder}/{name}.1"] = Link(f"{name}.{machine.driver_version}")
        if name != _JIT_COMPILER:
            files[f"{folder}/{name}"] = Link(f"{name}.1")
    if machine.installed_modules is not None:
        # A driver container has the modules that it built, and its own modprobe.
        system = Path(root if machine.driver_root == "/run/nvidia/driver" else "")
        files[str(system / "sbin/modprobe")] = File(compile_c("nvidia/modprobe.c", "-static"), 0o755)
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


def _answers(values: Mapping[str, object]) -> File:
    return text("".join(f"\n{key}={' '.join(str(value).split())[:4000]}" for key, value in values.items()))
