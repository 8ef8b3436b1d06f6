"""Changes the labels with which a rollout steers a node."""

from collections.abc import Mapping

from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.framework.context import Context
from gpuyard.kube.kinds import NODE


async def set_node_labels(context: Context, node: NodeView, labels: Mapping[str, str | None]) -> None:
    """Write only the labels that differ. A value of None removes its label."""
    changes = {key: value for key, value in labels.items() if node.labels.get(key) != value}
    if changes:
        written = await context.client.patch(NODE.path(name=node.name), {"metadata": {"labels": changes}})
        context.cache.record_write(NODE, written)
