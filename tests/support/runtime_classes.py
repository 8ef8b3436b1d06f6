"""Builds RuntimeClasses, and Nodes whose runtimes report handlers."""

import json

NAMES = ("nvidia", "nvidia-cdi", "nvidia-legacy")
OPERATOR_OWNER = {"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "name": "cluster-policy"}


def runtime_class(name, handler, *, ours=False, operators=False, **fields):
    metadata = {"name": name, "creationTimestamp": "2030-01-01T00:00:00Z"}
    if ours:
        metadata["labels"] = {"app.kubernetes.io/managed-by": "gpuyard"}
        metadata["annotations"] = {"gpuyard.dev/applied": json.dumps({"name": name})}
    if operators:
        metadata["ownerReferences"] = [OPERATOR_OWNER]
    return {"metadata": metadata, "handler": handler, **fields}


def gpu_node(name, *handlers, labels=None, runtime="containerd://2.1.4"):
    status = {
        "conditions": [{"type": "Ready", "status": "True"}],
        "nodeInfo": {"containerRuntimeVersion": runtime},
        "runtimeHandlers": [{"name": handler} for handler in handlers],
    }
    labels = {"gpuyard.dev/nvidia.count": "1"} if labels is None else labels
    return {"metadata": {"name": name, "labels": labels}, "status": status}
