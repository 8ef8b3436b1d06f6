"""Turns the reading of a real NVIDIA GPU back into the answers of the simulated NVML."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import count

from gpuyard.domain.gpu import MIB, Unavailability, UnavailableReason
from gpuyard.domain.partitioning import PartitionProfile
from gpuyard.domain.pci import pci_address
from gpuyard.domain.telemetry import Measure
from gpuyard.domain.text import printable
from gpuyard.simulator.machine import SETTINGS_FOLDER, SimulatedDevice, SimulatedMachine
from gpuyard.simulator.tree import Tree, text
from gpuyard.vendors.nvidia.profile.nvml_enums import (
    ADDRESSING_MODES,
    ARCHITECTURES,
    BRANDS,
    PROFILE_SUFFIXES,
)
from gpuyard.vendors.nvidia.profile.readings import DriverReading, FabricRegistration, GpuReading

_Answer = tuple[str, str | int | None]

_FABRIC_COMPLETED = 3
_FABRIC_STATES = {
    FabricRegistration.NOT_STARTED: 1,
    FabricRegistration.IN_PROGRESS: 2,
    FabricRegistration.FAILED: 3,
}
_VGPU = 2
_DRAIN_PEERS = 3
_MAX_MINOR = 253
_MAX_GPU_INSTANCES = 15
_MAX_COMPUTE_INSTANCES = 8
_FIRMWARE = ("vbios", "inforom", "gsp")
_RESOURCES = ("multiprocessors", "copy-engines", "decoders", "encoders", "jpeg-engines", "ofa-engines")
_UNKNOWN_ERROR = 999
_ERROR_CODES = {
    "insufficient permissions": 4,
    "not found": 6,
    "driver not loaded": 9,
    "timeout": 10,
    "gpu is lost": 15,
    "gpu requires reset": 16,
    "blocked": 17,
    "version mismatch": 18,
}
# For each measure: its key, and how many of NVML's units make one of ours.
_SENSORS: dict[str, tuple[str, float]] = {
    Measure.CORE_TEMPERATURE: ("temperature", 1),
    Measure.MEMORY_TEMPERATURE: ("field.82", 1),
    Measure.CORE_TEMPERATURE_LIMIT: ("temperature_threshold.1", 1),
    Measure.MEMORY_TEMPERATURE_LIMIT: ("temperature_threshold.2", 1),
    Measure.POWER: ("power", 1000),
    Measure.ENERGY: ("energy", 1000),
    Measure.CORE_CLOCK: ("clock.1", 1e-6),
    Measure.MEMORY_CLOCK: ("clock.2", 1e-6),
    Measure.BUSY: ("utilization", 100),
    Measure.MEMORY_BUSY: ("memory_utilization", 100),
    Measure.ENCODER_BUSY: ("encoder", 100),
    Measure.DECODER_BUSY: ("decoder", 100),
    Measure.MEMORY_USED: ("memory_used", 1),
    Measure.MEMORY_RESERVED: ("memory_reserved", 1),
    Measure.PCIE_SENDING: ("pcie.0", 1 / 1024),
    Measure.PCIE_RECEIVING: ("pcie.1", 1 / 1024),
    Measure.PCIE_REPLAYS: ("pcie_replays", 1),
    Measure.POWER_THROTTLED_FOR: ("violation.0", 1e9),
    Measure.HEAT_THROTTLED_FOR: ("violation.1", 1e9),
    Measure.ECC_CORRECTED: ("ecc_corrected.0", 1),
    Measure.ECC_UNCORRECTED: ("ecc_uncorrected.0", 1),
    Measure.ECC_CORRECTED_EVER: ("ecc_corrected.1", 1),
    Measure.ECC_UNCORRECTED_EVER: ("ecc_uncorrected.1", 1),
    Measure.ROWS_REMAPPED_CORRECTED: ("rows_corrected", 1),
    Measure.ROWS_REMAPPED_UNCORRECTED: ("rows_uncorrected", 1),
    Measure.REMAP_PENDING: ("remap_pending", 1),
    Measure.REMAP_FAILED: ("remap_failed", 1),
    Measure.REPAIR_PENDING: ("channel_repair_pending", 1),
    Measure.SRAM_THRESHOLD_EXCEEDED: ("sram_threshold_exceeded", 1),
    Measure.HARDWARE_SLOWED_FOR: ("field.270", 1e9),
    Measure.POWER_BRAKED_FOR: ("field.271", 1e9),
    Measure.PAGES_RETIRED_CORRECTED: ("field.29", 1),
    Measure.PAGES_RETIRED_UNCORRECTED: ("field.30", 1),
    Measure.RETIREMENT_PENDING: ("field.31", 1),
    Measure.LINK_SENT: ("field.138", 1 / 1024),
    Measure.LINK_RECEIVED: ("field.139", 1 / 1024),
    Measure.LINK_FLIT_ERRORS: ("field.38", 1),
    Measure.LINK_DATA_ERRORS: ("field.45", 1),
    Measure.LINK_REPLAYS: ("field.52", 1),
    Measure.LINK_RECOVERIES: ("field.59", 1),
}
# For each measure: its number among GPM's metrics, and how many of NVML's units make one of ours.
_GPM_METRICS: dict[str, tuple[int, float]] = {
    Measure.ENGINE_ACTIVE: (1, 100),
    Measure.SM_ACTIVE: (2, 100),
    Measure.SM_OCCUPANCY: (3, 100),
    Measure.TENSOR_ACTIVE: (5, 100),
    Measure.DRAM_ACTIVE: (10, 100),
    Measure.FP64_ACTIVE: (11, 100),
    Measure.FP32_ACTIVE: (12, 100),
    Measure.FP16_ACTIVE: (13, 100),
    Measure.LINK_RECEIVING: (60, 1 / MIB),
    Measure.LINK_SENDING: (61, 1 / MIB),
}
_THROTTLE_BITS = {
    Measure.POWER_THROTTLED: 0x04,
    Measure.OTHERWISE_THROTTLED: 0x08,
    Measure.HEAT_THROTTLED: 0x40,
    Measure.POWER_BRAKED: 0x80,
}
_SOFTWARE_THERMAL = 0x20
# The place of each flag in the fabric's health mask, where 1 is true and 2 is false.
_FABRIC_FLAGS = {
    Measure.FABRIC_BANDWIDTH_DEGRADED: 0,
    Measure.FABRIC_ROUTE_RECOVERING: 2,
    Measure.FABRIC_ROUTE_UNHEALTHY: 4,
    Measure.FABRIC_TIMEOUT_RECOVERING: 6,
}
# One NVML call returns all of these, so it answers only if each has a value.
_ROWS = ("rows_corrected", "rows_uncorrected", "remap_pending", "remap_failed")


def set_driver(machine: SimulatedMachine, driver: DriverReading) -> None:
    if version := driver.version:
        machine.nvml["driver_version"] = version
        if re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9}){1,3}", version):  # The version goes into file names.
            machine.driver_version = version
    if cuda := re.fullmatch(r"([0-9]{1,3})\.([0-9]{1,2})", driver.cuda_version or ""):
        machine.nvml["cuda_version"] = int(cuda[1]) * 1000 + int(cuda[2]) * 10


def set_reading(card: SimulatedDevice, reading: GpuReading, values: Mapping[str, float]) -> None:
    answers = (*_identity(reading), *_links(reading), *_profiles(reading.profiles), *_sensors(values))
    card.nvml = {
        key: printable(value) if isinstance(value, str) else value
        for key, value in answers
        if value not in (None, "")
    }
    if any(key in card.nvml for key in _ROWS):
        card.nvml = {**dict.fromkeys(_ROWS, 0), **card.nvml}
    card.minor = reading.minor
    # A wanted reset is stored as a fault, so that it ends when the GPU is reset.
    recovery = "reboot" if values.get(Measure.REBOOT_WANTED) else "reset"
    card.faults = [recovery] if values.get(Measure.RESET_WANTED) else []


def set_activity(
    card: SimulatedDevice,
    reading: GpuReading,
    values: Mapping[str, float],
    instances: Mapping[int, Mapping[str, float]],
) -> None:
    """Give the GPU its activity counters if it had any, and its MIG instances their counters and memory."""
    starts = {instance.id: instance.start for instance in reading.instances}
    by_prefix = {f"instance.{starts[number]}.": instances[number] for number in instances if number in starts}
    for prefix, measured in by_prefix.items():
        for memory in (Measure.MEMORY_USED, Measure.MEMORY_RESERVED):
            if memory in measured:
                card.nvml[f"{prefix}{memory}"] = round(measured[memory])
    for prefix, measured in {"": values, **by_prefix}.items():
        for name, (number, factor) in _GPM_METRICS.items():
            if name in measured:
                card.nvml |= {"gpm": 1, f"{prefix}gpm.{number}": f"{measured[name] * factor:.12g}"}


def set_problem(machine: SimulatedMachine, card: SimulatedDevice, problem: Unavailability) -> None:
    """Make NVML fail as the real one did. A bundle keeps the failure only as a message, so that is parsed."""
    said = problem.message.lower()
    code = next((code for words, code in _ERROR_CODES.items() if words in said), _UNKNOWN_ERROR)
    if problem.kind is UnavailableReason.HUNG:
        card.faults = ["hang"]
    elif problem.kind is UnavailableReason.DRIVER_HUNG:
        machine.nvml["nvmlInitWithFlags"] = "hang"
    elif said.startswith("nvml cannot start"):
        machine.nvml["nvmlInitWithFlags"] = code
    elif code == _ERROR_CODES["gpu is lost"]:
        card.faults = ["lost"]
    else:
        card.nvml["nvmlDeviceGetHandleByIndex_v2"] = code


def give_minors(cards: Sequence[SimulatedDevice]) -> None:
    """Give each GPU a unique minor. A capture from Windows has none, and an edited one may repeat them."""
    taken: set[int | None] = set()
    for card in cards:
        if card.minor in taken or not 0 <= (card.minor or 0) <= _MAX_MINOR:
            card.minor = None
        taken.add(card.minor)
    free = (number for number in count() if number not in taken)
    for card in cards:
        card.minor = next(free) if card.minor is None else card.minor


def mig_state(address: str, reading: GpuReading) -> Tree:
    """Return the instances in the file where NVML keeps its own, so that it can destroy them."""
    lines = {}
    for instance in reading.instances:
        if 0 <= instance.id < _MAX_GPU_INSTANCES:
            lines[f"gi.{instance.id}"] = f"{instance.profile_id} {instance.start}"
            if instance.compute_id is not None and 0 <= instance.compute_id < _MAX_COMPUTE_INSTANCES:
                serial = instance.id * _MAX_COMPUTE_INSTANCES + instance.compute_id
                lines[f"ci.{serial}"] = f"{instance.slices} {serial}"
                if instance.uuid:
                    lines[f"mig_uuid.{serial}"] = printable(instance.uuid)[:80]
    state = "".join(f"\n{key}={value}" for key, value in lines.items())
    return {f"{SETTINGS_FOLDER}/{address}.mig": text(state)} if lines else {}


def _identity(reading: GpuReading) -> Iterator[_Answer]:
    major, _, minor = (reading.compute_capability or "").partition(".")
    answers: dict[str, str | int | None] = {
        "name": reading.name,
        # The files of a GPU's settings are named after its UUID.
        "uuid": reading.uuid and re.sub("[^A-Za-z0-9-]", "-", reading.uuid)[:80],
        "serial": reading.serial,
        "chassis_serial": reading.chassis_serial,
        "brand": _number(BRANDS, reading.brand),
        "architecture": _number(ARCHITECTURES, reading.architecture),
        "addressing_mode": _number(ADDRESSING_MODES, reading.addressing_mode),
        "major": major,
        "minor": minor,
        "memory": reading.memory_mib and reading.memory_mib * MIB,
        "mig": None if reading.mig_enabled is None else int(reading.mig_enabled),
        "mig_pending": None if reading.mig_pending is None else int(reading.mig_pending),
        "virtualization": _VGPU if reading.virtual else None,
        "field.194": reading.slowdown_margin,
    }
    yield from answers.items()
    yield from ((part, reading.firmware.get(part)) for part in _FIRMWARE)
    yield from ((f"power_{name}", watts and watts * 1000) for name, watts in vars(reading.power).items())


def _links(reading: GpuReading) -> Iterator[_Answer]:
    cluster, _, clique = (reading.fabric_clique or "").partition(".")
    to_switches = sum(link.to_switch for link in reading.links)
    yield "switch_links", min(to_switches, 99) or None
    if setback := reading.fabric_setback:
        yield "fabric_state", _FABRIC_STATES[setback]
        yield "fabric_status", _UNKNOWN_ERROR if setback is FabricRegistration.FAILED else None
    else:
        yield "fabric_state", _FABRIC_COMPLETED if to_switches or cluster else None
    # The library reads 32 digits here, whatever the length.
    yield "cluster_uuid", cluster and cluster.replace("-", "").zfill(32)
    yield "clique_id", clique
    for link in reading.links:
        yield f"peer.{link.number}", None if link.to_switch else pci_address(link.address or "")


def _profiles(profiles: Sequence[PartitionProfile]) -> Iterator[_Answer]:
    """Yield the MIG profiles. NVML is asked for one by an index, which only the name's suffix hints at."""
    free = dict(enumerate(PROFILE_SUFFIXES))
    for profile in profiles:
        suffix = profile.name.partition("gb")[2]
        index = next((index for index, other in free.items() if other == suffix), None)
        if index is None:
            continue
        del free[index]
        engines = (profile.resources.get(name, 0) for name in _RESOURCES)
        numbers = (profile.id, 0, profile.slices, profile.max_instances, *engines, profile.memory_mib)
        yield f"profile.{index}", " ".join(map(str, numbers))
        # The caller's buffer has room for only so many placements.
        yield f"starts.{profile.id}", " ".join(map(str, (profile.size, *profile.starts[:8])))


def _sensors(values: Mapping[str, float]) -> Iterator[_Answer]:
    yield from (
        (key, round(values[name] * factor)) for name, (key, factor) in _SENSORS.items() if name in values
    )
    if Measure.ENCODER_BUSY in values or Measure.DECODER_BUSY in values:
        yield "sampling_period", 200_000
    if Measure.POWER_THROTTLED in values:
        bits = dict(_THROTTLE_BITS)
        if values.get(Measure.HARDWARE_SLOWED) == 0:
            bits[Measure.HEAT_THROTTLED] = _SOFTWARE_THERMAL
        yield "clock_reasons", sum(bit for name, bit in bits.items() if values.get(name))
    if Measure.REPAIR_PENDING in values:
        yield "tpc_repair_pending", 0
    yield from _fabric_health(values)
    if Measure.RESET_WANTED in values:
        is_drain = values.get(Measure.RECOVERY_WANTED) and not values[Measure.RESET_WANTED]
        yield "field.230", _DRAIN_PEERS if is_drain else 0


def _fabric_health(values: Mapping[str, float]) -> Iterator[_Answer]:
    flags = ((1 if values[name] else 2) << place for name, place in _FABRIC_FLAGS.items() if name in values)
    yield "fabric_health", sum(flags) | int(values.get(Measure.FABRIC_MISCONFIGURED, 0)) << 8 or None
    if Measure.FABRIC_UNHEALTHY in values:
        is_limited = values.get(Measure.FABRIC_LIMITED)
        yield "fabric_summary", 2 if values[Measure.FABRIC_UNHEALTHY] else 3 if is_limited else 1


def _number(names: Mapping[int, str], name: str | None) -> int | None:
    return next((number for number, candidate in names.items() if candidate == name), None)
