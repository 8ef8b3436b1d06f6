"""The devices that a cluster advertises at one moment, and how much of them is allocated."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal

from gpuyard.allocator.device import CounterKey, Device, parse_amount, parse_counters
from gpuyard.allocator.taint_rules import apply_taint_rules
from gpuyard.kube.objects import DeviceClass, Node, ResourceClaim, ResourceSlice
from gpuyard.kube.taint_rules import TaintRuleListing

NO_NODE = ""
"""The key in `Snapshot.devices` of the devices that are not tied to one node."""

INEXACT_NOTE = (
    "You may not list every claim and pod, so a GPU that is shared or has virtual functions "
    "counts as full once any pod uses it."
)


@dataclass
class Snapshot:
    classes: Mapping[str, DeviceClass]
    nodes: Mapping[str, Node]
    devices: dict[str, list[Device]] = field(default_factory=dict)
    """The devices of each node, by the node's name."""
    counter_capacity: dict[CounterKey, Decimal] = field(default_factory=dict)
    counters_in_use: dict[CounterKey, Decimal] = field(default_factory=dict)
    exact: bool = True
    """False if some allocations had to be estimated. `INEXACT_NOTE` explains that to the user."""
    caveats: list[str] = field(default_factory=list)
    """Sentences about the DeviceTaintRules that could not be taken into account."""

    def all_devices(self) -> Iterator[Device]:
        for devices in self.devices.values():
            yield from devices

    def add(self, device: Device) -> None:
        self.devices.setdefault(device.node, []).append(device)

    def add_slices(self, slices: Iterable[ResourceSlice], taint_rules: TaintRuleListing) -> None:
        """Add the devices of each pool's newest generation, with the taints that the rules put on them."""
        specs = sorted((item["spec"] for item in slices), key=lambda spec: spec["pool"].get("generation", 0))
        newest = {(spec["driver"], spec["pool"]["name"]): spec["pool"].get("generation", 0) for spec in specs}
        for spec in specs:
            driver = spec["driver"]
            pool = spec["pool"]["name"]
            node = spec.get("nodeName", NO_NODE)
            if spec["pool"].get("generation", 0) != newest[driver, pool]:
                continue
            if node != NO_NODE and node not in self.nodes:
                continue
            self.counter_capacity.update(parse_counters(driver, pool, spec.get("sharedCounters", ()), "name"))
            for body in spec.get("devices") or ():
                self.add(Device(driver, pool, node, body))
        self.caveats += apply_taint_rules(taint_rules, self.all_devices(), self.classes)

    def add_claims(self, claims: Iterable[ResourceClaim]) -> None:
        """Mark the devices of these claims as allocated. Admin access takes a device from nobody."""
        devices = {(device.driver, device.pool, device.body["name"]): device for device in self.all_devices()}
        for claim in claims:
            for result in claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", ()):
                device = devices.get((result["driver"], result["pool"], result["device"]))
                if device and not result.get("adminAccess"):
                    self.mark_allocated(device, result.get("consumedCapacity"))

    def mark_allocated(self, device: Device, consumed: Mapping[str, str] | None = None) -> None:
        """Count one more claim on the device. Without `consumed`, the claim takes all of its capacity."""
        if not device.claim_count:
            for counter, amount in device.counters.items():
                self.counters_in_use[counter] = self.counters_in_use.get(counter, 0) + amount
        device.claim_count += 1
        if not device.is_shared:
            return
        if not consumed:
            consumed = {name: entry["value"] for name, entry in device.body.get("capacity", {}).items()}
        for name, quantity in consumed.items():
            device.consumed_capacity[name] = device.consumed_capacity.get(name, 0) + parse_amount(quantity)
