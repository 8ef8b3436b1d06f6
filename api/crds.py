"""Every CustomResourceDefinition of ours."""

from gpuyard.api.physical import crd as physical
from gpuyard.api.policy import crd as policy
from gpuyard.api.schema import Json


def definitions() -> dict[str, Json]:
    return {crd["metadata"]["name"]: crd for crd in (policy.definition(), physical.definition())}
