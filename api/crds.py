"""Lists gpuyard's CustomResourceDefinitions."""

from gpuyard.api.clusterpolicy import crd as clusterpolicy
from gpuyard.api.gpuclass import crd as gpuclass
from gpuyard.api.gpucordon import crd as gpucordon
from gpuyard.api.gpudriver import crd as gpudriver
from gpuyard.api.gpufirmwareupdate import crd as gpufirmwareupdate
from gpuyard.api.gpuhealthrecord import crd as gpuhealthrecord
from gpuyard.api.gpupartitionlayout import crd as gpupartitionlayout
from gpuyard.api.gpurecoveryplan import crd as gpurecoveryplan
from gpuyard.api.gpuremediation import crd as gpuremediation
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu import crd as physicalgpu

_MODULES = (
    clusterpolicy,
    physicalgpu,
    gpucordon,
    gpupartitionlayout,
    gpuclass,
    gpudriver,
    gpufirmwareupdate,
    gpurecoveryplan,
    gpuhealthrecord,
    gpuremediation,
)


def definitions() -> dict[str, Json]:
    """Return every CRD by its name, such as `clusterpolicies.gpuyard.dev`."""
    crds = [module.definition() for module in _MODULES]
    return {crd["metadata"]["name"]: crd for crd in crds}
