"""Settings of NVIDIA's GPU Operator, written from its documentation, and the real ones in ../shared."""

from pathlib import Path

import pytest

REAL_SETTINGS = Path(__file__).parents[3] / "shared/data/gpu-operator"


def real_settings_files():
    if not REAL_SETTINGS.is_dir():
        pytest.skip("the GPU Operator's real settings in ../shared are absent")
    return sorted(REAL_SETTINGS.glob("*.yaml"))


def time_slicing(replicas):
    resources = f"[{{name: nvidia.com/gpu, replicas: {replicas}}}]"
    return f"version: v1\nsharing:\n  timeSlicing:\n    resources: {resources}\n"


MIG_CONFIG = """\
version: v1
mig-configs:
  halves:
  - {devices: all, mig-enabled: true, mig-devices: {3g.40gb: 2}}
"""


def nvidia_object(kind, name, spec, **more):
    version = "v1" if kind == "ClusterPolicy" else "v1alpha1"
    return {
        "apiVersion": f"nvidia.com/{version}",
        "kind": kind,
        "metadata": {"name": name},
        "spec": spec,
    } | more


def config_map(name, data):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}


BUSY_VALUES = {
    "mig": {"strategy": "mixed"},
    "hostPaths": {"kubeletRootDir": "/var/lib/k0s/kubelet"},
    "operator": {"runtimeClass": "gpu", "imagePullSecrets": ["mirror"], "nodeSelector": {"infra": ""}},
    "daemonsets": {"tolerations": [{"key": "team", "value": 7, "effect": "NoSchedule"}]},
    "driver": {
        "version": 580,
        "usePrecompiled": True,
        "rdma": {"enabled": True},
        "env": [{"name": "HTTPS_PROXY", "value": "http://proxy.example:3128"}],
        "upgradePolicy": {"maxUnavailable": "2", "gpuPodDeletion": {"force": True}},
    },
    "devicePlugin": {
        "config": {"create": True, "name": "sharing", "default": "1e3", "data": {"1e3": time_slicing(4)}},
        "env": [{"name": "DP_DISABLE_HEALTHCHECKS", "value": "94,95"}],
    },
    "migManager": {"config": {"create": True, "name": "layouts", "data": {"config.yaml": MIG_CONFIG}}},
    "dcgmExporter": {"serviceMonitor": {"additionalLabels": {"release": "monitoring"}}},
}
"""Partial Helm values that reach every kind of result."""
