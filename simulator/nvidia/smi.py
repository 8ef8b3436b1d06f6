"""The simulated `nvidia-smi`: a shell script, and the files that it prints."""

import shlex
from collections.abc import Mapping

from gpuyard.simulator.machine import (
    SETTINGS_FOLDER,
    STATE_FOLDER,
    SWITCH_ADDRESS,
    SimulatedDevice,
    SimulatedMachine,
)
from gpuyard.simulator.nvidia import persistence
from gpuyard.simulator.tree import File, Tree, text

# On the host, the script finds the state folder above itself. In a container, it knows only the container's
# device nodes. It runs no other program, as an image may have none.
_SCRIPT = """#!/bin/sh
root=$(cd "${{0%/*}}" && pwd)
while [ -n "$root" ] && [ ! -d "$root/{state}" ]; do root=${{root%/*}}; done
index=0
gpu() {{
    [ -n "$root" ] || [ -e "/dev/nvidia$1" ] || return 0
    printf 'GPU %s: %s (UUID: %s)\\n' "$index" "$2" "$3"
    index=$((index + 1))
}}
show() {{
    while IFS= read -r line; do printf '%s\\n' "$line"; done <"$root/{state}/$1"
}}
permitted() {{
    [ ! -e "$root/{state}/refuse-settings" ] || {{ echo Insufficient Permissions; exit 4; }}
    # The real one exits with 0 when a card lacks a setting.
    [ ! -e "$root/{state}/unsupported-settings" ] || {{
        echo "Setting $1 is not supported."; echo Treating as warning and moving on.; echo All done.; exit 0
    }}
}}
note() {{
    permitted "$2"
    echo "$3" >"$root/{settings}/$1.$2"
}}
ask() {{
    asked=$root/{settings}/smi
    : >"$asked.answer"; echo "$*" >"$asked.request"
    until read -r answer <"$asked.answer"; do :; done
    [ "$answer" = ok ] || {{ echo "$answer"; exit 255; }}
    echo All done.
}}
# NVML looks for the persistence daemon at this one path, in the caller's own root.
way=legacy
[ ! /var/run/nvidia-persistenced/socket -ef "$root"/{socket} ] || way=daemon
persistence_mode() {{
    while read -r name kind; do
        case "$name $kind" in "$1 legacy" | "$1 $way") echo Enabled; return ;; esac
    done <"$root/{state}/persistence"
    echo Disabled
}}
compute_mode() {{
    [ ! -e "$root/{settings}/$1.mode" ] || read -r mode <"$root/{settings}/$1.mode"
    if [ "$mode" = EXCLUSIVE_PROCESS ]; then echo Exclusive_Process; else echo Default; fi
}}
case "$*" in
    "-i "*" --gpu-reset") ask reset "$2" ;;
    "-i "*" -c "*) note "$2" mode "$4" ;;
    "-i "*" -pm "[01]) permitted persistence; ask persistence "$2" "$4" "$way" ;;
    "-i "*" --query-gpu=persistence_mode --format=csv,noheader") persistence_mode "$2" ;;
    "-i "*" --query-gpu=compute_mode --format=csv,noheader") compute_mode "$2" ;;
    "compute-policy -i "*" --set-timeslice "[0-3]) note "$3" timeslice "$5" ;;
    "" | -L | --list-gpus) {gpus} ;;
    "-q -x" | "-x -q") . "$root/{state}/nvidia-smi-query.sh" ;;
    "topo -m") show topo.txt ;;
    "nvlink -R") show nvlink.txt ;;
    *) echo "The simulated nvidia-smi does not know: $*" >&2; exit 2 ;;
esac
"""


def tree(machine: SimulatedMachine, cards: list[SimulatedDevice], program: str) -> Tree:
    files: Tree = {program: File(_script(machine, cards).encode(), 0o755)}
    if not any("lost" in card.faults for card in cards):  # The real nvidia-smi gives up at a lost GPU.
        files[f"{STATE_FOLDER}/topo.txt"] = text(_topology(cards, machine.nics))
        files[f"{STATE_FOLDER}/nvlink.txt"] = text(_links(cards))
    return files


def _script(machine: SimulatedMachine, cards: list[SimulatedDevice]) -> str:
    calls = [
        shlex.join(["gpu", str(card.minor), *(str(card.nvml.get(key, "N/A")) for key in ("name", "uuid"))])
        for card in cards
        if "lost" not in card.faults
    ]
    return _SCRIPT.format(
        state=STATE_FOLDER,
        settings=SETTINGS_FOLDER,
        socket=shlex.quote(persistence.socket_path(machine) or "no-daemon"),
        gpus="; ".join(calls) or "echo No devices were found; exit 6",
    )


def _topology(cards: list[SimulatedDevice], nics: Mapping[str, str]) -> str:
    """Return the output of `topo -m`. `nics` has the PCI address of the GPU that each NIC is beside."""

    def level(card: SimulatedDevice, other: SimulatedDevice) -> str:
        return "PIX" if card.root == other.root else "NODE" if card.numa_node == other.numa_node else "SYS"

    beside = {name: card for name, address in nics.items() for card in cards if card.address == address}
    columns = [*(f"GPU{n}" for n in range(len(cards))), *(f"NIC{n}" for n in range(len(beside)))]
    lines = ["\t\x1b[4m" + "\t".join([*columns, "CPU Affinity", "NUMA Affinity", "GPU NUMA ID"]) + "\x1b[0m"]
    for index, card in enumerate(cards):
        links = card.nvml.get("switch_links")
        cells = [" X " if other is card else f"NV{links}" if links else level(card, other) for other in cards]
        cells += [level(card, other) for other in beside.values()]
        numa_node = "N/A" if card.numa_node < 0 else str(card.numa_node)
        lines.append("\t".join([f"GPU{index}", *cells, "0-47,96-143", numa_node, "", "N/A"]))
    lines += ["", "Legend:", "", "  X    = Self", "", "NIC Legend:", ""]
    return "\n".join([*lines, *(f"  NIC{n}: {name}" for n, name in enumerate(beside))])


def _links(cards: list[SimulatedDevice]) -> str:
    lines = []
    switch = SWITCH_ADDRESS.zfill(16)
    for index, card in enumerate(cards):
        count = int(card.nvml.get("switch_links", 0))
        lines.append(f"GPU {index}: {card.nvml.get('name')} (UUID: {card.nvml.get('uuid')})")
        lines += [f"\t Link {n}: Remote Device {switch}: Link {index * count + n}" for n in range(count)]
    return "\n".join(lines)
