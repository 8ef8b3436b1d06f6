"""Intel's GPUs by PCI device ID. The table is incomplete, and a GPU that is not in it still works."""

from dataclasses import dataclass

from gpuyard.domain.pci import PciDevice

VENDOR = "intel"
VENDOR_ID = 0x8086


@dataclass(frozen=True)
class ProductFamily:
    name: str
    product_prefix: str
    architecture: str


@dataclass(frozen=True)
class Model:
    name: str
    family: ProductFamily
    memory_gib: int | None = None
    """The nominal size of the memory, if every GPU with this device ID has the same."""

    @property
    def product_name(self) -> str:
        return f"{self.family.product_prefix} {self.name}"


IRIS = ProductFamily("Iris Xe", "Intel Iris Xe", "Xe-LP")
GRAPHICS = ProductFamily("Intel Graphics", "Intel Graphics", "Xe-LPG")
ARC_A = ProductFamily("Arc A-Series", "Intel Arc", "Xe-HPG")
ARC_PRO_A = ProductFamily("Arc Pro A-Series", "Intel Arc Pro", "Xe-HPG")
FLEX = ProductFamily("Data Center Flex", "Intel Data Center GPU", "Xe-HPG")
MAX = ProductFamily("Data Center Max", "Intel Data Center GPU", "Xe-HPC")
ARC_B = ProductFamily("Arc B-Series", "Intel Arc", "Xe2")
ARC_B_INTEGRATED = ProductFamily("Arc B-Series", "Intel Arc", "Xe3")
ARC_PRO_B = ProductFamily("Arc Pro B-Series", "Intel Arc Pro", "Xe2")

MODELS: dict[int | None, Model] = {
    0x4626: Model("Alder Lake-P", IRIS),
    0xA7A0: Model("Raptor Lake-P", IRIS),
    0x7D67: Model("Arrow Lake-S", GRAPHICS),
    0x56A0: Model("A770", ARC_A),
    0x56A1: Model("A750", ARC_A, 8),
    0x56A2: Model("A580", ARC_A, 8),
    0x56A5: Model("A380", ARC_A, 6),
    0x56A6: Model("A310", ARC_A, 4),
    0x56B0: Model("A30M", ARC_PRO_A, 4),
    0x56B1: Model("A40/A50", ARC_PRO_A, 6),
    0x56B2: Model("A60M", ARC_PRO_A, 8),
    0x56B3: Model("A60", ARC_PRO_A, 12),
    0x56C0: Model("Flex 170", FLEX, 16),
    0x56C1: Model("Flex 140", FLEX, 6),
    **dict.fromkeys((0x0B69, 0x0BD0, 0x0BD5), Model("Max 1550", MAX, 128)),
    0x0BD6: Model("Max 1450", MAX, 128),
    **dict.fromkeys((0x0BD9, 0x0BDA, 0x0BDB), Model("Max 1100", MAX, 48)),
    **dict.fromkeys((0xB080, 0xB082, 0xB084, 0xB086), Model("B390", ARC_B_INTEGRATED)),
    **dict.fromkeys((0xB081, 0xB083, 0xB085, 0xB087), Model("B370", ARC_B_INTEGRATED)),
    0xE20B: Model("B580", ARC_B, 12),
    0xE20C: Model("B570", ARC_B, 10),
    0xE211: Model("B60", ARC_PRO_B, 24),
    0xE212: Model("B50", ARC_PRO_B, 16),
    0xE222: Model("B65", ARC_PRO_B),
    0xE223: Model("B70", ARC_PRO_B),
}

ACCELERATOR_IDS = range(0x674C, 0x6751)
"""GPUs whose PCI class is "processing accelerator", which Intel's NPUs have too."""

# The device IDs of one platform share their first byte. These run from Skylake to Panther Lake.
_INTEGRATED_PLATFORMS = set(bytes.fromhex("19 31 3e 45 46 4c 4e 59 5a 7d 87 8a 9a 9b a7 b0"))
_DISCRETE_PLATFORMS = set(bytes.fromhex("0b 49 56 67 e2"))
_INTEGRATED_SLOT = "0000:00:02."


def looks_integrated(device: PciDevice) -> bool:
    """Guess from the PCI bus alone whether a GPU is integrated, for when the driver cannot be asked.

    Every integrated GPU is in the same PCI slot, but a virtual machine may put any GPU anywhere. So a known
    device ID counts for more than the slot.
    """
    platform = (device.device_id or 0) >> 8
    if platform in _INTEGRATED_PLATFORMS or platform in _DISCRETE_PLATFORMS:
        return platform in _INTEGRATED_PLATFORMS
    return device.address.startswith(_INTEGRATED_SLOT)
