from gpuyard.api.clusterpolicy.kernel_module import KernelModule
from gpuyard.api.json_types import Json


def module_container(module: KernelModule) -> Json:
    """The `container` of its `moduleLoader`."""
    mappings = [
        mapping.stored()
        | {
            "inTreeModulesToRemove": list(
                dict.fromkeys([module.module_name, *mapping.in_tree_modules_to_remove])
            )
        }
        for mapping in module.kernel_mappings
    ]
    modprobe = {
        "moduleName": module.module_name,
        "modulesLoadingOrder": module.modules_loading_order,
        "firmwarePath": module.firmware_path,
    }
    container = {
        "modprobe": _given(modprobe),
        "kernelMappings": list(map(_given, mappings)),
        "registryTLS": module.registry_tls and module.registry_tls.stored(),
        "version": module.version,
    }
    return _given(container)


def _given(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value}
