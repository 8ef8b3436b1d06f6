"""Describes Intel's out-of-tree driver to Kernel Module Management (KMM)."""

from gpuyard.api.clusterpolicy.kernel_module import KernelModule
from gpuyard.api.json_types import Json
from gpuyard.vendors.intel.profile.models import VENDOR
from gpuyard.vendors.intel.profile.upstream import PCI_LABEL


class IntelKernelModule:
    vendor = VENDOR
    node_label = PCI_LABEL

    def module_container(self, module: KernelModule) -> Json:
        mappings = []
        for mapping in module.kernel_mappings:
            # The in-tree module of the same name always has to make way.
            removed = list(dict.fromkeys([module.module_name, *mapping.in_tree_modules_to_remove]))
            mappings.append(_without_empty(mapping.stored() | {"inTreeModulesToRemove": removed}))
        modprobe = {
            "moduleName": module.module_name,
            "modulesLoadingOrder": module.modules_loading_order,
            "firmwarePath": module.firmware_path,
        }
        container = {
            "modprobe": _without_empty(modprobe),
            "kernelMappings": mappings,
            "registryTLS": module.registry_tls.stored() if module.registry_tls else None,
            "version": module.version,
        }
        return _without_empty(container)


def _without_empty(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value}
