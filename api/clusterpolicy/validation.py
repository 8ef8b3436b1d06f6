from pydantic import Field

from gpuyard.api.fields import Image, LabelKey, Model


class Validation(Model):
    enabled: bool = False
    """Validate each node when it is new, has rebooted, or has another driver or card. It is always done
    after maintenance, and on request."""
    gate: bool = False
    """With `enabled`, taint a node with `gpuyard.dev/unvalidated` until it has passed."""
    image: Image | None = None
    """In place of the agent's. It must have gpuyard as its entrypoint."""
    rdma_resource: LabelKey | None = None
    """The extended resource that gives a pod the node's RDMA devices."""
    timeout_seconds: int = Field(300, ge=1, le=3600)
    """For the pod."""
