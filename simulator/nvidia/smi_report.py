"""What the simulated `nvidia-smi -q -x` prints: the GPUs' state, in the schema of driver 570."""

from collections.abc import Iterator, Mapping
from uuid import UUID
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from gpuyard.simulator.machine import NVIDIA, SETTINGS_FOLDER, STATE_FOLDER, SimulatedDevice, SimulatedMachine
from gpuyard.simulator.tree import Tree, text
from gpuyard.vendors.nvidia.profile.nvml_enums import ADDRESSING_MODES, ARCHITECTURES

Answers = Mapping[str, object]
"""What the simulated NVML answers about one GPU."""

_MIB = 2**20
_BRANDS = {1: "Quadro", 2: "Tesla", 5: "GeForce", 13: "NVIDIA RTX", 14: "NVIDIA"}
_VIRTUALIZATION = {0: "None", 1: "Pass-Through", 2: "VGPU"}
_RECOVERY_ACTIONS = {0: "None", 1: "Reset", 2: "Reboot", 3: "Drain P2P", 4: "Drain and Reset"}
_FABRIC_STATES = {1: "Not Started", 2: "In Progress", 3: "Completed"}
_YES_NO = {0: "No", 1: "Yes"}
_CLOCK_REASONS = {
    "gpu_idle": 0x01,
    "sw_power_cap": 0x04,
    "hw_slowdown": 0x08,
    "sw_thermal_slowdown": 0x20,
    "hw_thermal_slowdown": 0x40,
    "hw_power_brake_slowdown": 0x80,
}
_GPU_IS_LOST = 15

# NVML changes a GPU's MIG state while the host runs, so the script fills that in wherever the report has the
# line "@mig ADDRESS". nvml_mig.c describes the keys. It runs no other program, as an image may have none.
_SCRIPT = r"""state=$root/STATE_FOLDER
value() {
    found=
    for file in "$root/SETTINGS_FOLDER/$card.mig" "$state/nvml/$card"; do
        [ -e "$file" ] || continue
        while IFS== read -r key found; do [ "$key" != "$1" ] || return 0; done <"$file"
    done
    return 1
}
mode() { case $1 in 0) echo Disabled ;; 1) echo Enabled ;; *) echo N/A ;; esac; }
element() { printf '\t\t\t<%s>%s</%s>\n' "$1" "$2" "$1"; }
device() {
    value "gi.$(($1 / 8))"; profile_id=${found%% *}; profile=0
    until [ $profile = 18 ] || { value "profile.$profile" && [ "${found%% *}" = "$profile_id" ]; }; do
        profile=$((profile + 1))
    done
    set -- "$1" "$2" $found
    printf '\t\t\t<mig_device>\n'
    element index $index; element gpu_instance_id $(($1 / 8)); element compute_instance_id $(($1 % 8))
    printf '\t\t\t<device_attributes><shared>\n'
    element multiprocessor_count $(($7 * $2 / $5)); element copy_engine_count "$8"
    element encoder_count "${10}"; element decoder_count "$9"
    element ofa_count "${12}"; element jpg_count "${11}"
    printf '\t\t\t</shared></device_attributes>\n'
    element fb_memory_usage "<total>${13} MiB</total>"
    printf '\t\t\t</mig_device>\n'
    index=$((index + 1))
}
mig() {
    value mig; current=$found; value mig_pending; index=0
    printf '\t\t<mig_mode>\n'
    element current_mig "$(mode "$current")"; element pending_mig "$(mode "${found:-$current}")"
    printf '\t\t</mig_mode>\n\t\t<mig_devices>\n'
    [ ! -e "$root/SETTINGS_FOLDER/$card.mig" ] || while IFS== read -r name slices; do
        case $name in ci.*) device "${name#ci.}" "${slices%% *}" ;; esac
    done <"$root/SETTINGS_FOLDER/$card.mig"
    [ $index != 0 ] || printf '\t\t\tNone\n'
    printf '\t\t</mig_devices>\n'
}
""".replace("STATE_FOLDER", STATE_FOLDER).replace("SETTINGS_FOLDER", SETTINGS_FOLDER)
_PRINT_REPORT = r"""while IFS= read -r line; do
    case $line in
        "@mig "*) card=${line#@mig }; mig ;;
        "@load "*) value mig; set -- $line; [ "$found" != 1 ] && element "$2" "$3 %" || element "$2" N/A ;;
        *) printf '%s\n' "$line" ;;
    esac
done <"$state/nvidia-smi.xml"
"""
_PRINT_CAPTURE = rf"""while IFS= read -r line; do printf '%s\n' "$line"; done \
    <"$root/{STATE_FOLDER}/nvidia-smi.xml"
"""


def tree(machine: SimulatedMachine, answers: Mapping[str, Answers]) -> Tree:
    """Return the report, and the part of the nvidia-smi script that prints it.

    `answers` is by PCI address.
    """
    if machine.capture:
        report = machine.capture
        script = _PRINT_CAPTURE
    else:
        report = "\n".join(_lines(machine, answers))
        script = _SCRIPT + _PRINT_REPORT
        if any("lost" in card for card in answers.values()):
            script += f"exit {_GPU_IS_LOST}"
    return {
        f"{STATE_FOLDER}/nvidia-smi.xml": text(f'<?xml version="1.0" ?>\n{report}'),
        f"{STATE_FOLDER}/nvidia-smi-query.sh": text(script),
    }


def _lines(machine: SimulatedMachine, answers: Mapping[str, Answers]) -> Iterator[str]:
    cuda = int(machine.nvml.get("cuda_version", 0))
    # NVML may leave out a GPU that is on the bus, as it does in a container.
    listed = str(machine.nvml.get("cards", " ".join(answers))).split()
    cards = [card for card in machine.cards if card.address in answers and card.address in listed]
    root = Element("nvidia_smi_log")
    _add(
        root,
        {
            "driver_version": machine.nvml.get("driver_version"),
            "cuda_version": f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
            "attached_gpus": len(cards),
        },
    )
    for index, card in enumerate(cards):
        known = answers[card.address]
        if "lost" in known:
            yield f"Unable to determine the device handle for GPU{index}: {card.address}: GPU is lost."
            continue
        gpu = SubElement(root, "gpu", id=card.address.upper().zfill(16))
        _add(gpu, {"script_mig": card.address, **_identity(card, known), **_sensors(known), "processes": ""})
    indent(root, "\t")
    for line in tostring(root, "unicode").splitlines():
        tag, _, rest = line.strip().removeprefix("<script_").partition(">")
        yield f"@{tag.replace('-', ' ')} {rest.partition('<')[0]}" if "<script_" in line else line


def _margin(known: Answers) -> str | None:
    limit = known.get("tlimit")
    celsius = known.get("temperature")
    return f"{limit - celsius} C" if isinstance(limit, int) and isinstance(celsius, int) else None


def _identity(card: SimulatedDevice, known: Answers) -> dict[str, object]:
    cluster = known.get("cluster_uuid")
    subsystem = card.subsystem or (0, 0)
    completed = _named(_FABRIC_STATES, known, "fabric_state") == "Completed"
    on_fabric = completed and not known.get("fabric_status")
    return {
        "product_name": known.get("name"),
        "product_brand": _named(_BRANDS, known, "brand"),
        "product_architecture": _named(ARCHITECTURES, known, "architecture"),
        "addressing_mode": _named(ADDRESSING_MODES, known, "addressing_mode"),
        "serial": known.get("serial"),
        "uuid": known.get("uuid"),
        "minor_number": card.minor,
        "vbios_version": known.get("vbios"),
        "platformInfo/chassis_serial_number": known.get("chassis_serial"),
        "inforom_version/img_version": known.get("inforom"),
        "gpu_virtualization_mode/virtualization_mode": _named(_VIRTUALIZATION, known, "virtualization"),
        "gsp_firmware_version": known.get("gsp"),
        "pci/pci_base_class": card.class_code >> 8,
        "pci/pci_sub_class": card.class_code & 0xFF,
        "pci/pci_device_id": f"{card.device_id or 0:04X}{NVIDIA:04X}",
        "pci/pci_bus_id": card.address.upper().zfill(16),
        "pci/pci_sub_system_id": f"{subsystem[1]:04X}{subsystem[0]:04X}",
        "fabric/state": _named(_FABRIC_STATES, known, "fabric_state"),
        "fabric/status": "Success" if on_fabric else "Insufficient Resources" if completed else None,
        "fabric/cliqueId": known.get("clique_id", 0) if on_fabric else None,
        "fabric/clusterUuid": UUID(str(cluster or "").zfill(32)) if on_fabric else None,
    }


def _sensors(known: Answers) -> dict[str, object]:
    def number(key: str) -> int | None:
        return int(str(known[key])) if key in known else None

    def quantity(key: str, unit: str, divisor: int = 1, decimals: int = 0) -> str | None:
        return None if (value := number(key)) is None else f"{value / divisor:.{decimals}f} {unit}"

    total, reserved, used = (number(key) or 0 for key in ("memory", "memory_reserved", "memory_used"))
    memory = {"total": total, "reserved": reserved, "used": used, "free": total - reserved - used}
    limits = {"current": "enforced", "requested": "current", "min": "least", "max": "most"}
    loads = {"gpu": "utilization", "memory": "memory_utilization", "encoder": "encoder", "decoder": "decoder"}
    reasons = number("clock_reasons")
    return {
        "gpu_recovery_action": _named(_RECOVERY_ACTIONS, known, "field.230"),
        "pci/replay_counter": known.get("pcie_replays"),
        "pci/tx_util": quantity("pcie.0", "KB/s"),
        "pci/rx_util": quantity("pcie.1", "KB/s"),
        **{
            f"clocks_event_reasons/clocks_event_reason_{name}": "Active" if reasons & bit else "Not Active"
            for name, bit in _CLOCK_REASONS.items()
            if reasons is not None
        },
        **{f"fb_memory_usage/{name}": f"{n // _MIB} MiB" if total else None for name, n in memory.items()},
        **{f"utilization/script_load-{n}_util": known[key] for n, key in loads.items() if key in known},
        **{
            f"ecc_errors/{lifetime}/dram_{kind}able": known.get(f"ecc_{kind}ed.{position}")
            for position, lifetime in enumerate(("volatile", "aggregate"))
            for kind in ("correct", "uncorrect")
        },
        "remapped_rows/remapped_row_corr": known.get("rows_corrected"),
        "remapped_rows/remapped_row_unc": known.get("rows_uncorrected"),
        "remapped_rows/remapped_row_pending": _named(_YES_NO, known, "remap_pending"),
        "remapped_rows/remapped_row_failure": _named(_YES_NO, known, "remap_failed"),
        "temperature/gpu_temp": quantity("temperature", "C"),
        "temperature/gpu_temp_tlimit": _margin(known),
        "temperature/gpu_temp_max_threshold": quantity("temperature_threshold.0", "C"),
        "temperature/gpu_temp_slow_threshold": quantity("temperature_threshold.1", "C"),
        "temperature/gpu_temp_max_mem_threshold": quantity("temperature_threshold.2", "C"),
        "temperature/gpu_temp_slow_tlimit_threshold": quantity("field.194", "C"),
        "temperature/memory_temp": quantity("field.82", "C"),
        "gpu_power_readings/power_draw": quantity("power", "W", 1000, 2),
        **{
            f"gpu_power_readings/{name}_power_limit": quantity(f"power_{key}", "W", 1000, 2)
            for name, key in limits.items()
        },
        "clocks/sm_clock": quantity("clock.1", "MHz"),
        "clocks/mem_clock": quantity("clock.2", "MHz"),
    }


def _named(names: Mapping[int, str], known: Answers, key: str) -> str | None:
    return names.get(int(str(known[key]))) if key in known else None


def _add(top: Element, values: Mapping[str, object]) -> None:
    for path, value in values.items():
        element = top
        for name in path.split("/"):
            existing = element.find(name)
            element = SubElement(element, name) if existing is None else existing
        element.text = "N/A" if value is None else " ".join(str(value).split())
