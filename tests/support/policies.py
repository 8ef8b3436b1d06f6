"""Specs that several tests use."""

INTEL_POLICY_SPEC = {
    "resourceRegistration": "dra",
    "resourceMonitoring": True,
    "useNFDLabeling": False,
    "prometheusIntegration": False,
    "enableKueue": False,
    "logLevel": 3,
    "nodeSelector": {"pool": "gpu"},
    "tolerations": [{"key": "gpu", "operator": "Exists", "effect": "NoSchedule"}],
    "pullSecret": {"name": "mine"},
    "dp": {"plugin": "registry.example/intel/plugin:0.37.0", "denyIDs": ["0x4626"], "byPathMode": "all"},
    "dra": {"image": "registry.example/intel/driver:v0.12.0", "podHealthCheck": False, "manageBinding": True},
    "health": {"coreTemperatureThreshold": 88},
    "xpu": {"image": "registry.example/intel/xpumd:v2.2.0", "monitoringResource": "xe_monitoring"},
    "kueue": {"equalResources": [{"name": "all", "localQueues": [{"name": "gpu", "namespace": "default"}]}]},
    "kernelModule": {"kernelMappings": [{"regexp": ".*", "build": {"dockerfileConfigMap": {"name": "xe"}}}]},
}
"""It has each of the top-level fields of Intel's policy."""


def queues(**local_queues):
    """ClusterQueues by name, each with its LocalQueues as `namespace/name`."""
    listed = [
        {
            "name": name,
            "localQueues": [dict(zip(("namespace", "name"), q.split("/"), strict=True)) for q in queues],
        }
        for name, queues in local_queues.items()
    ]
    return {"enableKueue": True, "kueue": {"equalResources": listed}}


def node_affinity(*expressions):
    terms = {"nodeSelectorTerms": [{"matchExpressions": list(expressions)}]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}
