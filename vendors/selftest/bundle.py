"""The file that `gpuyard selftest --save` writes, and from which the simulator can replay a host.

A bundle may come from anyone, so every path in it must match a pattern, and every size has a limit.
"""

import json
import math
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, JsonValue, StringConstraints, ValidationError

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.documents import load_json
from gpuyard.domain.gpu import MachineInfo, Unavailability
from gpuyard.domain.text import printable
from gpuyard.vendors.nvidia.profile.readings import DriverReading, GpuReading
from gpuyard.vendors.selftest.inspector import Finding

VERSION = 1
KIND = "gpuyard-selftest-bundle"
MAX_BYTES = 16 * 2**20
MAX_GPUS = 128
MAX_FILES = 512
MAX_FILE_CHARACTERS = 4096

CARD_FILES = (
    "sriov_totalvfs",
    "sriov_drivers_autoprobe",
    "survivability_mode",
    "device_uid",
    *(f"power/{name}" for name in ("control", "runtime_status", "runtime_*_time", "autosuspend_delay_ms")),
    "hwmon/hwmon*/name",
    *(f"hwmon/hwmon*/{quantity}*_*" for quantity in ("temp", "power", "energy")),
    "drm/card*/lmem_*_bytes",
    "drm/card*/gt_*_freq_mhz",
    "drm/card*/gt/gt*/id",
    "drm/card*/gt/gt*/throttle_reason_*",
    "drm/card*/gt/gt*/rc6_*",
    "drm/card*/power/rc6_*",
    "tile*/physical_vram_size_bytes",
    "tile*/gt*/freq0/*_freq",
    "tile*/gt*/freq0/throttle/reason_*",
    "tile*/gt*/gtidle/*",
    "*.mei-gsc*.*/mei/mei*/fw_ver",
)
"""The only files of a GPU's sysfs folder that a bundle may contain, as glob patterns."""
CARD_FILE = "|".join(re.escape(glob).replace(r"\*", "[a-z0-9_]{0,40}") for glob in CARD_FILES)
DRM_NODE = r"/dev/dri/(?:card|renderD)[0-9]{1,3}"
DEVICE_NODE = rf"{DRM_NODE}|/dev/nvidia(?:[0-9]{{1,3}}|ctl|-uvm|-uvm-tools)"


def _matching(pattern: str) -> StringConstraints:
    return StringConstraints(pattern=f"^(?:{pattern})$")


_Address = Annotated[str, _matching(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")]
_Id = Annotated[int, Field(ge=0, le=0xFFFF)]
_Content = Annotated[str, Field(max_length=MAX_FILE_CHARACTERS)]


class RecordedGpu(BaseModel):
    address: _Address
    vendor_id: _Id
    device_id: _Id | None = None
    subsystem_vendor_id: _Id | None = None
    subsystem_device_id: _Id | None = None
    class_code: _Id | None = None
    root: Annotated[str, _matching("pci[0-9a-f]{1,8}:[0-9a-f]{2}")] | None = None
    numa_node: int | None = None
    driver: Annotated[str, _matching("[A-Za-z0-9_-]{1,64}")] | None = None
    parent: _Address | None = None
    drm_nodes: list[Annotated[str, _matching(DRM_NODE)]] = Field([], max_length=8)
    sysfs: dict[Annotated[str, _matching(CARD_FILE)], _Content] = Field({}, max_length=MAX_FILES)
    values: dict[str, float] = {}
    """What gpuyard measured, by Measure."""
    partitions: dict[int, dict[str, float]] = Field({}, max_length=16)
    """What gpuyard measured of each MIG GPU instance, by its ID."""
    nvml: GpuReading | None = None
    nvml_problem: Unavailability | None = None
    device_serial: Annotated[str, _matching("[0-9a-f]{2}(-[0-9a-f]{2}){7}")] | None = None
    queried_memory_mib: int | None = None
    """The size of the memory as the DRM driver's ioctl reported it."""


class RecordedNvidia(BaseModel):
    driver: DriverReading = DriverReading()
    files: list[str] = []
    """The names of the user-space driver's libraries and programs. There are none if it is not installed."""
    uvm_loaded: bool = True
    smi: str | None = None
    """The output of `nvidia-smi -q -x`, or why there is none."""


class RecordedIntel(BaseModel):
    module_versions: dict[Literal["i915", "xe"], _Content] = {}
    smi: dict[Annotated[str, _matching("(discovery|stats)( -d [0-9]{1,3})? -j")], JsonValue] = {}
    """The output of `xpu-smi`, by its arguments."""


class Bundle(BaseModel):
    gpuyard: str | None = None
    machine: MachineInfo = MachineInfo()
    unsupported: Literal["WSL", "Jetson"] | None = None
    device_nodes: list[Annotated[str, _matching(DEVICE_NODE)]] = Field([], max_length=8 * MAX_GPUS)
    cards: list[RecordedGpu] = Field([], max_length=MAX_GPUS)
    nvidia: RecordedNvidia = RecordedNvidia()
    intel: RecordedIntel = RecordedIntel()
    findings: list[Finding] = []


def write_bundle(path: Path, bundle: Bundle) -> None:
    document = {"kind": KIND, "version": VERSION, **bundle.model_dump(mode="json")}
    try:
        path.write_text(json.dumps(document, indent=1) + "\n")
    except OSError as error:
        raise GpuyardError(f"cannot write {path}: {error.strerror}") from None


def read_bundle(path: Path) -> Bundle:
    try:
        with path.open("rb") as file:
            return _parse(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise GpuyardError(f"cannot read {path}: {error.strerror}") from None
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise GpuyardError(printable(f"{path}: {where:.200} is not valid: {first['msg']:.100}")) from None
    except ValueError as error:
        raise GpuyardError(f"{path} is not a usable bundle: {error}") from None


def _parse(data: bytes) -> Bundle:
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MiB")
    document = load_json(data)
    if not isinstance(document, dict) or document.get("kind") != KIND:
        raise ValueError("make one with `gpuyard selftest --save FILE`")
    if (version := document.get("version")) != VERSION:
        raise ValueError(f"it has version {version!r:.20}, and this release reads version {VERSION}")
    _check_scalars(document)
    bundle = Bundle.model_validate(document)
    if len({card.address for card in bundle.cards}) < len(bundle.cards):
        raise ValueError("two of its GPUs have the same PCI address")
    return bundle


def _check_scalars(value: object) -> None:
    """Reject numbers that no driver reports, and escapes that are not characters. JSON allows both."""
    if isinstance(value, dict):
        _check_scalars([*value, *value.values()])
    elif isinstance(value, list):
        for inner in value:
            _check_scalars(inner)
    elif isinstance(value, int | float) and not (abs(value) < 2**64 and math.isfinite(value)):
        raise ValueError("it has a number that does not fit in 64 bits")
    elif isinstance(value, str) and re.search("[\0\ud800-\udfff]", value):
        raise ValueError("it has text with a NUL or a lone surrogate")
