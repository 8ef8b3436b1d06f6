"""Converts between the GPU model and the status of a PhysicalGPU."""

from collections.abc import Mapping
from typing import Any

from gpuyard.api.json_types import Json
from gpuyard.api.modes import MigStrategy
from gpuyard.api.physicalgpu.names import MAX_PROFILES, BindingMode, ConditionType
from gpuyard.domain.gpu import OFF_BUS, Gpu, PowerLimits, Sharing, UnavailableReason
from gpuyard.domain.partitioning import Partition, Partitioning, PartitionProfile
from gpuyard.domain.pci import PciDevice
from gpuyard.domain.plugin_config import PluginConfig

MAX_TEXT = 253

_UNPARTITIONED = "None"


def to_status(gpu: Gpu, compute_api: str) -> Json:
    """Return the parts of a PhysicalGPU's status that describe the hardware."""
    pci = gpu.pci
    partitioning = gpu.partitioning
    sharing = gpu.sharing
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
                "supported": partitioning is not None,
                "technology": partitioning and partitioning.technology,
                "totalSlices": partitioning and partitioning.total_slices,
                "switchable": (partitioning and partitioning.switchable) or None,
                "profiles": partitioning
                and [_profile(profile) for profile in partitioning.profiles[:MAX_PROFILES]],
            },
        },
        "currentState": {
            "gpuUUID": gpu.uuid,
            "driverVersion": gpu.driver_version,
            "computeAPIVersion": gpu.compute_api_version,
            "powerLimitCurrentW": gpu.power.current,
            "powerLimitEnforcedW": gpu.power.enforced,
            "partition": {
                "mode": partitioning
                and (partitioning.technology if partitioning.enabled else _UNPARTITIONED),
                "instances": [_instance(partition) for partition in gpu.partitions[:MAX_PROFILES]],
                "virtualFunctions": list(partitioning.functions) if partitioning else None,
            },
            "sharing": sharing and _sharing(sharing),
            "devicePluginConfig": gpu.plugin_config and _plugin_config(gpu.plugin_config),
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
    """Return the GPU that a status describes, or None if the agent has not filled the status in yet.

    The only problem that is restored is that the GPU is gone.
    """
    pci = status.get("pciInfo", {})
    capabilities = status.get("capabilities", {})
    state = status.get("currentState", {})
    if not (pci.get("address") and capabilities.get("vendor")):
        return None

    def pci_number(section: str, key: str = "id") -> int | None:
        text = pci.get(section, {}).get(key)
        return int(text, 16) if text else None

    sharing = state.get("sharing")
    config = state.get("devicePluginConfig")
    conditions = {condition["type"]: condition["status"] for condition in status.get("conditions", [])}
    return Gpu(
        capabilities["vendor"],
        PciDevice(
            pci["address"],
            pci_number("vendor") or 0,
            pci_number("device"),
            subsystem_vendor_id=pci_number("subsystemVendor"),
            subsystem_device_id=pci_number("subsystemDevice"),
            class_code=pci_number("class", "code"),
            root=pci.get("root"),
            numa_node=pci.get("numaNode"),
            driver=status.get("driverBinding", {}).get("driver") or None,
        ),
        uuid=state.get("gpuUUID"),
        serial=status.get("identity", {}).get("serial"),
        chassis_serial=status.get("identity", {}).get("chassisSerial"),
        product_name=capabilities.get("productName"),
        architecture=capabilities.get("architecture"),
        memory_mib=capabilities.get("memoryMiB"),
        driver_version=state.get("driverVersion"),
        compute_capability=capabilities.get("computeCapability"),
        compute_api_version=state.get("computeAPIVersion"),
        host_driver=state.get("hostDriver"),
        link_group=state.get("linkGroup"),
        fabric_clique=state.get("fabricClique"),
        firmware=state.get("firmware", {}),
        power=PowerLimits(
            least=capabilities.get("powerLimitMinW"),
            most=capabilities.get("powerLimitMaxW"),
            current=state.get("powerLimitCurrentW"),
            enforced=state.get("powerLimitEnforcedW"),
        ),
        partitioning=_partitioning(capabilities.get("partitionSupport", {}), state.get("partition", {})),
        virtual=state.get("virtual"),
        passthrough=state.get("passthroughOnly", False),
        sharing=_read_sharing(sharing) if sharing else None,
        plugin_config=_read_plugin_config(config) if config else None,
        problem=OFF_BUS if conditions.get(ConditionType.PRESENT) == "False" else None,
    )


def binding_mode(gpu: Gpu) -> BindingMode:
    if not gpu.pci.driver:
        return BindingMode.UNBOUND
    if "vfio" in gpu.pci.driver:
        return BindingMode.PASSTHROUGH
    if gpu.problem and gpu.problem.kind is UnavailableReason.NO_DRIVER:
        return BindingMode.UNKNOWN
    return BindingMode.COMPUTE


def without_unknowns(fields: Mapping[str, Any]) -> Json:
    """Drop the fields whose value is unknown or empty, and cut texts to the length that the schema allows."""
    known = {}
    for key, value in fields.items():
        kept = value
        if isinstance(value, Mapping):
            kept = without_unknowns(value)
        elif isinstance(value, str):
            kept = value[:MAX_TEXT]
        if kept not in (None, {}, []):
            known[key] = kept
    return known


def _hex(number: int | None) -> str | None:
    return None if number is None else f"{number:04x}"


def _sharing(sharing: Sharing) -> Json:
    source = {"byDevicePluginConfig": sharing.by_plugin_config or None}
    return {"shares": sharing.shares, "memoryMiB": sharing.memory_mib, **source}


def _read_sharing(sharing: Json) -> Sharing:
    return Sharing(
        sharing.get("shares"), sharing.get("memoryMiB"), sharing.get("byDevicePluginConfig", False)
    )


def _plugin_config(config: PluginConfig) -> Json:
    return {
        "name": config.name,
        "migStrategy": config.mig_strategy and config.mig_strategy.value,
        "replicas": config.replicas,
        "renameByDefault": config.renames or None,
        "failRequestsGreaterThanOne": config.one_per_container or None,
        "packed": config.packs or None,
    }


def _read_plugin_config(config: Json) -> PluginConfig:
    strategy = config.get("migStrategy")
    return PluginConfig(
        config["name"],
        MigStrategy(strategy) if strategy else None,
        config.get("replicas", {}),
        renames=config.get("renameByDefault", False),
        one_per_container=config.get("failRequestsGreaterThanOne", False),
        packs=config.get("packed", False),
    )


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
            name=item.get("name", ""),
            id=item.get("profileID", 0),
            memory_mib=item.get("memoryMiB", 0),
            slices=item.get("sliceCount", 0),
            max_instances=item.get("maxInstances", 0),
            resources=item.get("resources", {}),
            starts=tuple(item.get("starts", ())),
            size=item.get("size", 0),
        )
        for item in support.get("profiles", ())
    )
    named = {profile.name: profile for profile in profiles}
    return Partitioning(
        technology=support.get("technology", ""),
        enabled=partition.get("mode", _UNPARTITIONED) != _UNPARTITIONED,
        total_slices=support.get("totalSlices"),
        profiles=profiles,
        partitions=tuple(
            Partition(
                named[item["profile"]], item["start"], item.get("uuid"), (0,), item.get("computeSlices")
            )
            for item in partition.get("instances", ())
            if item["profile"] in named
        ),
        switchable=support.get("switchable", False),
        functions=tuple(partition.get("virtualFunctions", ())),
    )
