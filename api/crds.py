"""Lists gpuyard's CustomResourceDefinitions."""

from gpuyard.api.clusterpolicy import crd as policy
from gpuyard.api.gpuclass import crd as gpuclass
from gpuyard.api.gpucordon import crd as cordon
from gpuyard.api.gpudriver import crd
from gpuyard.api.gpufirmwareupdate import crd as firmware
from gpuyard.api.gpupartitionlayout import crd as layout
from gpuyard.api.gpurecoveryplan import crd as recovery
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu import crd as physical


def definitions() -> dict[str, Json]:
    """Return every CRD by its name, such as `clusterpolicies.gpuyard.dev`."""
    crds = (
        module.definition()
        for module in (policy, physical, cordon, layout, gpuclass, crd, firmware, recovery)
    )
    return {crd["metadata"]["name"]: crd for crd in crds}
