"""The GPUs that `--gpus` can name. The figures are from real captures and the vendors' tables."""

import random
import re
import uuid
from dataclasses import dataclass, field

from gpuyard.api.errors import GpuyardError
from gpuyard.simulator.intel import INTEGRATED_ADDRESS
from gpuyard.simulator.machine import INTEL, NVIDIA, SimulatedDevice, SimulatedMachine, SimulatedPort
from gpuyard.simulator.nvidia import mig_profiles
from gpuyard.simulator.nvidia.symptoms import HEALTHY_FABRIC_MASK

MAX_GPUS = 128

_MIB = 2**20
_VGA = 0x0300
_3D = 0x0302
_DISPLAY = 0x0380
_HOPPER = 9
_ROOT_BUSES = (0x17, 0x3A, 0x5D, 0x9A, 0xBA, 0xDB)


@dataclass(frozen=True)
class Model:
    vendor_id: int
    device_id: int
    class_code: int
    driver: str
    drm: bool = True
    gpus_per_serial: int = 0
    """How many GPUs share a board, and so a serial number. It is 0 for a model with no serial."""
    rack_scale: bool = False
    nvml: dict[str, str | int] = field(default_factory=dict)
    sysfs: dict[str, str] = field(default_factory=dict)
    integrated: bool = False
    pcie_generation: int = 4
    pcie_lanes: int = 16


_IDLE: dict[str, str | int] = {
    **dict.fromkeys(("utilization", "memory_utilization", "encoder", "decoder", "pcie_replays"), 0),
    "sampling_period": 200_000,
    "power": 70_000,
    "energy": 10**9,
    "memory_reserved": 468 * _MIB,
    "clock.1": 345,
    "clock.2": 2619,
    "clock_reasons": 1,
    "violation.0": 0,
    "violation.1": 0,
    "pcie.0": 600,
    "pcie.1": 500,
    **{f"field.{number}": 0 for number in (230, 269, 270, 271)},
}
_ECC: dict[str, str | int] = {
    **{f"ecc_{kind}.{lifetime}": 0 for kind in ("corrected", "uncorrected") for lifetime in (0, 1)},
    **dict.fromkeys(("rows_corrected", "rows_uncorrected", "remap_pending", "remap_failed"), 0),
    **dict.fromkeys(("channel_repair_pending", "tpc_repair_pending", "sram_threshold_exceeded"), 0),
}
# The memory's temperature, the links' traffic, and each link's errors.
_SXM: dict[str, str | int] = {
    "field.82": 41,
    **{f"field.{number}": 0 for number in (138, 139, 161, 162, 163)},
}
# The activity counters of the cores and the memory, and NVLink's traffic. nvml_gpm.c derives the others.
_GPM: dict[str, str | int] = {
    "gpm": 1,
    **{f"gpm.{number}": 0 for number in (2, 3, 5, 10, 11, 12, 13, 60, 61)},
}


def _nvidia(
    name: str, architecture: int, capability: tuple[int, int], mib: int, **more: int
) -> dict[str, str | int]:
    basics = {
        "architecture": architecture,
        "major": capability[0],
        "minor": capability[1],
        "memory": mib * _MIB,
    }
    return {"name": name, "brand": 14, "addressing_mode": 0, **basics, **_IDLE, **more}


def _data_center(device_id: int, nvml: dict[str, str | int], *, rack_scale: bool = False) -> Model:
    nvml = nvml | _ECC | (_SXM if "switch_links" in nvml else {})
    if int(nvml["architecture"]) >= _HOPPER:
        nvml |= _GPM
    if "fabric_state" in nvml:
        nvml |= {"fabric_summary": 1, "fabric_health": HEALTHY_FABRIC_MASK}
    return Model(
        NVIDIA,
        device_id,
        _3D,
        "nvidia",
        drm=False,
        gpus_per_serial=2 if rack_scale else 1,
        rack_scale=rack_scale,
        nvml=nvml,
        pcie_generation=5 if int(nvml["architecture"]) >= _HOPPER else 4,
    )


def _i915(gib: int, tiles: int) -> dict[str, str]:
    """Flex and Max need the out-of-tree i915, which has a file for the memory size."""
    return {"{card}/lmem_total_bytes": str(gib * 2**30)} | {
        f"{{card}}/gt/gt{n}/id": str(n) for n in range(tiles)
    }


def _sriov(most: int) -> dict[str, str]:
    return {"sriov_totalvfs": str(most), "sriov_drivers_autoprobe": "1"}


_H100: dict[str, str | int] = {
    "vbios": "96.00.A5.00.01",
    "inforom": "G520.0200.00.05",
    "gsp": "570.86.15",
    "tlimit": 87,
    "field.194": -2,
    "power_least": 200_000,
    **dict.fromkeys(("power_most", "power_current", "power_enforced"), 700_000),
}
# An A100 shuts down at 92 °C and slows down at 89 °C, and its memory may reach 95 °C.
_A100_TEMPERATURES: dict[str, str | int] = {
    f"temperature_threshold.{which}": celsius for which, celsius in enumerate((92, 89, 95))
}

MODELS = {
    "a100": _data_center(
        0x20B0,
        _nvidia("NVIDIA A100-SXM4-40GB", 7, (8, 0), 40960, mig=0, switch_links=12)
        | _A100_TEMPERATURES
        | mig_profiles.answers(mig_profiles.A100),
    ),
    "h100": _data_center(
        0x2330,
        _nvidia("NVIDIA H100 80GB HBM3", 9, (9, 0), 81559, mig=0, switch_links=18, fabric_state=3)
        | _H100
        | mig_profiles.answers(mig_profiles.H100),
    ),
    "gb200": _data_center(
        0x2941,
        _nvidia(
            "NVIDIA GB200", 10, (10, 0), 189471, mig=0, switch_links=18, fabric_state=3, addressing_mode=2
        )
        | {"tlimit": 87, "field.194": -2},
        rack_scale=True,
    ),
    "l4": _data_center(0x27B8, _nvidia("NVIDIA L4", 8, (8, 9), 23034)),
    "geforce": Model(
        NVIDIA, 0x2487, _VGA, "nvidia", nvml=_nvidia("NVIDIA GeForce RTX 3060", 7, (8, 6), 12288, brand=5)
    ),
    "flex170": Model(INTEL, 0x56C0, _DISPLAY, "i915", sysfs=_i915(16, tiles=1) | _sriov(31)),
    "max1550": Model(
        INTEL, 0x0BD5, _DISPLAY, "i915", sysfs=_i915(128, tiles=2) | _sriov(63), pcie_generation=5
    ),
    "b60": Model(
        INTEL,
        0xE211,
        _VGA,
        "xe",
        sysfs={"tile0/physical_vram_size_bytes": hex(24480 * _MIB)},
        pcie_generation=5,
        pcie_lanes=8,
    ),
    "uhd770": Model(INTEL, 0xA780, _VGA, "i915", integrated=True, pcie_lanes=0),
}


def machine(gpus: str, seed: str) -> SimulatedMachine:
    """Describe a host with `gpus`, such as `h100:8,flex170:2`.

    The same seed gives the same serials and UUIDs.
    """
    models = _parse(gpus)
    rng = random.Random(seed)
    rack: dict[str, str | int] = {
        "chassis_serial": _serial(rng),
        "cluster_uuid": rng.randbytes(16).hex(),
    }
    cards: list[SimulatedDevice] = []
    for position, model in enumerate(models):
        card = _card(model, position, len(models))
        if model.integrated:
            card.address = INTEGRATED_ADDRESS
            card.root = "pci0000:00"
            card.numa_node = -1
        card.drm = 1 + sum(other.drm is not None for other in cards) if model.drm else None  # 0 is the BMC's.
        if model.vendor_id == NVIDIA:
            card.minor = sum(other.minor is not None for other in cards)
            card.nvml["uuid"] = f"GPU-{uuid.UUID(bytes=rng.randbytes(16))}"
        if model.gpus_per_serial:
            alike = [other for other in cards if other.device_id == model.device_id]
            shares_a_board = len(alike) % model.gpus_per_serial
            card.nvml["serial"] = alike[-1].nvml["serial"] if shares_a_board else _serial(rng)
        if model.rack_scale:
            card.nvml |= {**rack, "clique_id": 2}
        cards.append(card)
    system: dict[str, str | int] = {"driver_version": SimulatedMachine.driver_version, "cuda_version": 12080}
    boot, product = (str(uuid.UUID(bytes=rng.randbytes(16), version=4)) for _ in range(2))
    host = SimulatedMachine(
        cards, system, boot_id=boot, product_name="gpuyard simulator", product_uuid=product
    )
    _add_nics(host)
    return host


def new_card(like: SimulatedDevice, model: str | None, seed: str) -> SimulatedDevice:
    """Describe a card that is fresh from the factory, and by default of the same model as `like`."""
    model = model or next((name for name, m in MODELS.items() if m.device_id == like.device_id), None)
    if not model:
        raise GpuyardError(f"the card at {like.address} is of no simulated model, so name the new card's")
    cards = machine(model, seed).cards
    if len(cards) > 1 or cards[0].address == INTEGRATED_ADDRESS:
        raise GpuyardError(f"{model!r} is not the model of one card, such as h100")
    return cards[0]


def _add_nics(host: SimulatedMachine) -> None:
    """Give a board with switches a NIC under each PCIe root. The first has a second port with no cable."""
    linked = [card for card in host.cards[::2] if "switch_links" in card.nvml]
    places = [(card, 0, "up") for card in linked] + [(card, 1, "uncabled") for card in linked[:1]]
    for number, (card, function, state) in enumerate(places):
        domain, bus, _ = card.address.split(":")
        address = f"{domain}:{int(bus, 16) + 2:02x}:00.{function}"
        host.nics[f"mlx5_{number}"] = card.address
        host.ports[f"mlx5_{number}"] = SimulatedPort(address, card.root or "", state)


def _card(model: Model, position: int, count: int) -> SimulatedDevice:
    """Describe the GPU at `position`.

    Each PCIe root has two GPUs, and each NUMA node has half of the roots.
    """
    drivers = [model.driver, "vfio-pci"]
    if model.driver == "xe":
        drivers.append("xe-vfio-pci")
    domain, root = divmod(position // 2, len(_ROOT_BUSES))
    return SimulatedDevice(
        address=f"{domain:04x}:{_ROOT_BUSES[root] + 1 + position % 2:02x}:00.0",
        vendor_id=model.vendor_id,
        device_id=model.device_id,
        class_code=model.class_code,
        driver=model.driver,
        takes=drivers,
        root=f"pci{domain:04x}:{_ROOT_BUSES[root]:02x}",
        numa_node=int(position // 2 * 4 >= count),
        sysfs=dict(model.sysfs),
        nvml=dict(model.nvml),
        pcie_generation=model.pcie_generation,
        pcie_lanes=model.pcie_lanes,
    )


def _parse(gpus: str) -> list[Model]:
    models: list[Model] = []
    for item in gpus.lower().split(","):
        match = re.fullmatch(r"\s*([a-z0-9]+)\s*(?::\s*([0-9]{1,9})\s*)?", item)
        count = int(match[2] or 1) if match else 0
        if not match or not count:
            raise GpuyardError(f"{item!r} in --gpus is not a model with a count of 1 or more, such as h100:8")
        if match[1] not in MODELS:
            raise GpuyardError(f"there is no model {match[1]!r}; the models are {', '.join(MODELS)}")
        if len(models) + count > MAX_GPUS:
            raise GpuyardError(f"a simulated host has {MAX_GPUS} GPUs at most")
        models += [MODELS[match[1]]] * count
    if sum(model.integrated for model in models) > 1:
        raise GpuyardError("a simulated host has one integrated GPU at most")
    return models


def _serial(rng: random.Random) -> str:
    return f"165{rng.randrange(10**10):010d}"
