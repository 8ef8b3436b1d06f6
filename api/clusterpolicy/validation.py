"""A ClusterPolicy's `validation` section."""

from pydantic import Field

from gpuyard.api.fields import Image, LabelKey, Model


class Validation(Model):
    enabled: bool = False
    """Validate a node when it is new, has rebooted, or has another driver or GPU. A node is always validated
    after maintenance and on request, even if this is off.
    """
    gate: bool = False
    """Taint a node with `gpuyard.dev/unvalidated` until it has passed validation. This needs `enabled`."""
    image: Image | None = None
    """The image of the validation pod, in place of the agent's. Its entrypoint must be gpuyard."""
    rdma_resource: LabelKey | None = None
    """The extended resource through which the validation pod gets the node's RDMA devices."""
    timeout_seconds: int = Field(300, ge=1, le=3600)
    """How long the validation pod may take before the validation fails."""
