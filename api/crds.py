"""Every CustomResourceDefinition of ours."""

from gpuyard.api.cordon import crd as cordon
from gpuyard.api.gpuclass import crd as gpuclass
from gpuyard.api.lifecycle import driver, firmware, recovery
from gpuyard.api.partitions import crd as layout
from gpuyard.api.physical import crd as physical
from gpuyard.api.policy import crd as policy
from gpuyard.api.schema import Json


def definitions() -> dict[str, Json]:
    crds = (
        module.definition()
        for module in (policy, physical, cordon, layout, gpuclass, driver, firmware, recovery)
    )
    return {crd["metadata"]["name"]: crd for crd in crds}
