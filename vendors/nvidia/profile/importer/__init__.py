"""Converts the settings of NVIDIA's GPU Operator for `kubectl gpu import`."""

from collections.abc import Sequence

from gpuyard.api.modes import Mode
from gpuyard.vendors.importing.conversion import Conversion
from gpuyard.vendors.importing.document import Document
from gpuyard.vendors.importing.settings import Settings
from gpuyard.vendors.nvidia.profile.importer import config_maps, drivers, inputs, leftovers, policy


class OperatorImporter:
    kinds = (inputs.CLUSTER_POLICY, inputs.GPU_CLUSTER, inputs.NVIDIA_DRIVER)

    def recognizes(self, document: Document) -> bool:
        return (
            any(map(document.is_a, self.kinds))
            or inputs.is_values(document)
            or config_maps.is_config(document)
        )

    def convert(self, documents: Sequence[Document], conversion: Conversion) -> None:
        operator = inputs.operator_settings(documents, conversion)
        if operator:
            conversion.mode = _mode(operator, documents)
            policy.convert(operator, conversion)
        config_maps.convert(operator, [item for item in documents if not inputs.is_values(item)], conversion)
        pools = [document for document in documents if document.is_a(inputs.NVIDIA_DRIVER)]
        drivers.convert(operator, pools, conversion)
        if operator:
            leftovers.report(operator, conversion)


def _mode(operator: Settings, documents: Sequence[Document]) -> Mode | None:
    """With the operator's device plugin off, the settings do not say what serves the GPUs instead."""
    operator.skip("clusterPolicy.deployCR")
    if operator.flag("gpuCluster.deployCR") or any(item.is_a(inputs.GPU_CLUSTER) for item in documents):
        if operator.flag("draDriver.computeDomains.enabled", default=True):
            operator.omit("draDriver.computeDomains.enabled", leftovers.NO_COMPUTE_DOMAINS)
        operator.skip("draDriver.computeDomains")
        return Mode.DRA
    operator.skip("draDriver")
    return Mode.DP if operator.flag("devicePlugin.enabled", default=True) else None


IMPORTER = OperatorImporter()
