"""The description of a simulated host, from which all of its files are generated.

It is stored in the host's folder, so its field names are fixed.
"""

from dataclasses import dataclass, field

NVIDIA = 0x10DE
INTEL = 0x8086
STATE_FOLDER = ".simulator"
SETTINGS_FOLDER = "sys/kernel/simulated"
"""Where the simulated driver stores what it is told to change. An agent's pod can write only under sys."""
SWITCH_ADDRESS = "0000:00:03.0"


@dataclass(frozen=True)
class LogMessage:
    text: str
    priority: int = 4
    """The facility times 8, plus the level."""
    device: str | None = None
    """The PCI address of the device that the record belongs to."""
    age: int = 0
    """How many seconds ago it was written."""


@dataclass
class Defect:
    """A flaw of a card, which shows as the same fault again after a reset."""

    fault: str
    """The fault, as it was given to `gpuyard simulate fault`."""
    survives_reboot: bool
    delay_seconds: int = 0
    due_ns: int | None = None
    """The uptime at which the fault comes back."""


@dataclass
class SimulatedPort:
    """An InfiniBand device with its one port."""

    address: str
    root: str
    state: str = "up"
    """One of up, down and uncabled."""
    lanes: int = 4
    counters: dict[str, int] = field(default_factory=dict)


@dataclass
class SimulatedDevice:
    """A PCI function: a GPU, a virtual function, or another device of the board."""

    address: str
    vendor_id: int
    device_id: int | None
    class_code: int
    driver: str | None
    subsystem: tuple[int, int] | list[int] | None = None
    root: str | None = None
    numa_node: int = -1
    bindings: int = 0
    """How often a driver has been bound. Increase it to simulate a rebind."""
    minor: int | None = None
    """The N of /dev/nvidiaN."""
    drm: int | None = None
    """The N of /dev/dri/cardN."""
    device_serial: int | None = None
    """The PCIe Device Serial Number."""
    sysfs: dict[str, str] = field(default_factory=dict)
    """Further files in its sysfs folder; `{card}` stands for its DRM folder."""
    recorded: bool = False
    """Whether `sysfs` holds a real GPU's files, to which the simulator adds none."""
    nvml: dict[str, str | int] = field(default_factory=dict)
    """What NVML answers; nvml.c and the files that it includes list the keys.

    An absent key is unsupported.
    """
    parent: str | None = None
    """For a virtual function, the PCI address of its physical GPU."""
    iommu_group: int | None = None
    """The number of the IOMMU group. With None, the device has a group to itself."""
    takes: list[str] = field(default_factory=list)
    """The drivers that can be bound to the device. The first one is bound at boot."""
    open_in: list[str] = field(default_factory=list)
    """The names of the processes that have the device's nodes open."""
    legacy_persistence: bool = False
    """Persistence mode as the kernel driver keeps it. The daemon's kind shows in `open_in`."""
    known_to_persistence_daemon: bool = False
    faults: list[str] = field(default_factory=list)
    xids: list[int] = field(default_factory=list)
    """The Xids that NVML has delivered for this slot."""
    amounts: dict[str, int] = field(default_factory=dict)
    """The size of each fault that has one, such as the width of a narrowed link."""
    defects: list[Defect] = field(default_factory=list)
    counters: dict[str, int] = field(default_factory=dict)
    """How far NVML's answers and the AER files have risen since the boot."""
    slowed_since: dict[str, int] = field(default_factory=dict)
    """For each of NVML's counters of time slowed that is running, the uptime in ns at which it began."""
    named_in_log: bool = False
    """Whether the driver has logged the UUID and the serial, as it does before a GPU's first Xid."""
    insertions: int = 0
    """How often a card has been put in this slot. Each time, the kernel makes the slot's sysfs entry anew."""
    pcie_generation: int = 0
    pcie_lanes: int = 0
    """With 0, the device has no files for its link."""

    def amount(self, fault: str) -> int:
        return self.amounts.get(fault, 0) if fault in self.faults else 0

    @property
    def is_listed_by_nvml(self) -> bool:
        return self.driver == "nvidia" and "init-failed" not in self.faults


@dataclass
class SimulatedMachine:
    cards: list[SimulatedDevice]
    nvml: dict[str, str | int] = field(default_factory=dict)
    """What NVML answers about the system."""
    driver_version: str = "570.86.15"
    """The version in the libraries' file names."""
    driver_root: str | None = "/"
    """None if NVIDIA's user-space driver is not installed."""
    boot_id: str = "00000000-0000-4000-8000-000000000001"
    iommu: bool = True
    vfio_drivers: list[str] = field(default_factory=lambda: ["vfio-pci"])
    """The VFIO drivers that are loaded."""
    uvm_loaded: bool = True
    installed_modules: list[str] | None = None
    """The kernel modules that `modprobe` finds. None if the host has no `modprobe`."""
    modprobe_runs: int = 0
    persistence_daemon_root: str | None = None
    """The folder that `nvidia-persistenced` has as its root, if it runs."""
    missing_symbols: list[str] = field(default_factory=list)
    product_name: str | None = None
    product_uuid: str | None = None
    virtual: bool = False
    nics: dict[str, str] = field(default_factory=dict)
    """InfiniBand devices by name, each with the address of the GPU that it is beside."""
    capture: str | None = None
    """The real output that this host replays."""
    ports: dict[str, SimulatedPort] = field(default_factory=dict)
    """The state of the InfiniBand devices, by name."""
    reboot_requests: int | None = None
    """How often `systemctl reboot` has been run. None if the host has no `systemctl`."""
    unlogged: list[LogMessage] = field(default_factory=list)
    """What the kernel logs when the present change ends. It is not stored."""

    def ports_next_to(self, card: SimulatedDevice) -> list[SimulatedPort]:
        """Return the cabled ports under the card's PCIe root."""
        return [port for port in self.ports.values() if port.root == card.root and port.state != "uncabled"]
