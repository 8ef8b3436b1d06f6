"""A GPU as a PhysicalGPU's status, and back."""

from collections.abc import Mapping
from typing import Any

from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import BindingMode, ConditionType
from gpuyard.domain.gpu import OFF_BUS, Gpu, PowerLimits, Sharing, UnavailableReason
from gpuyard.domain.partitioning import Partition, Partitioning, PartitionProfile
from gpuyard.domain.pci import PciDevice

MAX_TEXT = 253
MAX_PROFILES = 64

_UNPARTITIONED = "None"
_PCI_IDS = ("vendor", "device", "subsystemVendor", "subsystemDevice")


def to_status(gpu: Gpu, compute_api: str) -> Json:
    pci, parts, sharing = gpu.pci, gpu.partitioning, gpu.sharing
    status = {
        "identity": {"of": gpu.identity.title(), "serial": gpu.serial, "chassisSerial": gpu.chassis_serial},
        "pciInfo": {
            "address": gpu.address,
            "class": {"code": _hex(pci.class_code)},
            "vendor": {"id": _hex(pci.vendor_id)},
            "device": {"id": _hex(pci.device_id)},
            "subsystemVendor": {"id": _hex(pci.subsystem_vendor_id)},
            "subsystemDevice": {"id": _hex(pci.subsystem_device_id)},
            "root": pci.root,
            "numaNode": pci.numa_node,
        },
        "capabilities": {
            "vendor": gpu.vendor,
            "productName": gpu.product_name,
            "architecture": gpu.architecture,
            "computeAPI": compute_api,
            "computeCapability": gpu.compute_capability,
            "memoryMiB": gpu.memory_mib,
            "powerLimitMinW": gpu.power.least,
            "powerLimitMaxW": gpu.power.most,
            "partitionSupport": {
                "supported": parts is not None,
                "technology": parts and parts.technology,
                "totalSlices": parts and parts.total_slices,
                "switchable": (parts and parts.switchable) or None,
                "profiles": parts and [_profile(profile) for profile in parts.profiles[:MAX_PROFILES]],
            },
        },
        "currentState": {
            "gpuUUID": gpu.uuid,
            "driverVersion": gpu.driver_version,
            "computeAPIVersion": gpu.compute_api_version,
            "powerLimitCurrentW": gpu.power.current,
            "powerLimitEnforcedW": gpu.power.enforced,
            "partition": {
                "mode": parts and (parts.technology if parts.enabled else _UNPARTITIONED),
                "instances": [_instance(partition) for partition in gpu.partitions[:MAX_PROFILES]],
                "virtualFunctions": list(parts.functions) if parts else None,
            },
            "sharing": sharing and {"shares": sharing.shares, "memoryMiB": sharing.memory_mib},
            "passthroughOnly": gpu.passthrough or None,
            "firmware": gpu.firmware,
            "hostDriver": gpu.host_driver,
            "linkGroup": gpu.link_group,
            "fabricClique": gpu.fabric_clique,
            "virtual": gpu.virtual,
        },
        "driverBinding": {"driver": pci.driver or "", "mode": binding_mode(gpu).value},
    }
    return without_unknowns(status)


def from_status(status: Json) -> Gpu | None:
    """None until the agent has filled it in. Of its problems, it has only that of being gone."""
    pci, able, state = (status.get(key, {}) for key in ("pciInfo", "capabilities", "currentState"))
    if not (pci.get("address") and able.get("vendor")):
        return None
    vendor_id, device_id, subsystem_vendor_id, subsystem_device_id, class_code = (
        int(text, 16) if (text := pci.get(part, {}).get(key)) else None
        for part, key in (*((part, "id") for part in _PCI_IDS), ("class", "code"))
    )
    conditions = {condition["type"]: condition["status"] for condition in status.get("conditions", [])}
    return Gpu(
        able["vendor"],
        PciDevice(
            pci["address"],
            vendor_id or 0,
            device_id,
            subsystem_vendor_id=subsystem_vendor_id,
            subsystem_device_id=subsystem_device_id,
            class_code=class_code,
            root=pci.get("root"),
            numa_node=pci.get("numaNode"),
            driver=status.get("driverBinding", {}).get("driver") or None,
        ),
        uuid=state.get("gpuUUID"),
        serial=status.get("identity", {}).get("serial"),
        chassis_serial=status.get("identity", {}).get("chassisSerial"),
        product_name=able.get("productName"),
        architecture=able.get("architecture"),
        memory_mib=able.get("memoryMiB"),
        driver_version=state.get("driverVersion"),
        compute_capability=able.get("computeCapability"),
        compute_api_version=state.get("computeAPIVersion"),
        host_driver=state.get("hostDriver"),
        link_group=state.get("linkGroup"),
        fabric_clique=state.get("fabricClique"),
        firmware=state.get("firmware", {}),
        power=PowerLimits(
            *(able.get(f"powerLimit{end}W") for end in ("Min", "Max")),
            *(state.get(f"powerLimit{limit}W") for limit in ("Current", "Enforced")),
        ),
        partitioning=_partitioning(able.get("partitionSupport", {}), state.get("partition", {})),
        virtual=state.get("virtual"),
        passthrough=state.get("passthroughOnly", False),
        sharing=Sharing(own.get("shares"), own.get("memoryMiB")) if (own := state.get("sharing")) else None,
        problem=OFF_BUS if conditions.get(ConditionType.PRESENT) == "False" else None,
    )


def binding_mode(gpu: Gpu) -> BindingMode:
    if not gpu.pci.driver:
        return BindingMode.UNBOUND
    if "vfio" in gpu.pci.driver:
        return BindingMode.PASSTHROUGH
    return (
        BindingMode.UNKNOWN
        if gpu.problem and gpu.problem.kind is UnavailableReason.NO_DRIVER
        else BindingMode.COMPUTE
    )


def without_unknowns(fields: Mapping[str, Any]) -> Json:
    """Without what is unknown, and with no text too long for the schema."""
    inner = {
        key: without_unknowns(value)
        if isinstance(value, Mapping)
        else value[:MAX_TEXT]
        if isinstance(value, str)
        else value
        for key, value in fields.items()
    }
    return {key: value for key, value in inner.items() if value not in (None, {}, [])}


def _hex(number: int | None) -> str | None:
    return None if number is None else f"{number:04x}"


def _profile(profile: PartitionProfile) -> Json:
    return {
        "name": profile.name,
        "profileID": profile.id,
        **({"memoryMiB": profile.memory_mib} if profile.memory_mib else {}),
        "sliceCount": profile.slices,
        "maxInstances": profile.max_instances,
        "resources": dict(profile.resources),
        **({"starts": list(profile.starts), "size": profile.size} if profile.starts else {}),
    }


def _instance(partition: Partition) -> Json:
    place = {"profile": partition.profile.name, "start": partition.start}
    return without_unknowns(place | {"uuid": partition.uuid, "computeSlices": partition.slices_used})


def _partitioning(support: Json, partition: Json) -> Partitioning | None:
    if not support.get("supported"):
        return None
    profiles = tuple(
        PartitionProfile(
            name=p.get("name", ""),
            id=p.get("profileID", 0),
            memory_mib=p.get("memoryMiB", 0),
            slices=p.get("sliceCount", 0),
            max_instances=p.get("maxInstances", 0),
            resources=p.get("resources", {}),
            starts=tuple(p.get("starts", ())),
            size=p.get("size", 0),
        )
        for p in support.get("profiles", ())
    )
    named = {profile.name: profile for profile in profiles}
    return Partitioning(
        technology=support.get("technology", ""),
        enabled=partition.get("mode", _UNPARTITIONED) != _UNPARTITIONED,
        total_slices=support.get("totalSlices"),
        profiles=profiles,
        partitions=tuple(
            Partition(named[own["profile"]], own["start"], own.get("uuid"), (0,), own.get("computeSlices"))
            for own in partition.get("instances", ())
            if own["profile"] in named
        ),
        switchable=support.get("switchable", False),
        functions=tuple(partition.get("virtualFunctions", ())),
    )
