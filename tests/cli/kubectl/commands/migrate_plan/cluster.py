"""A cluster that NVIDIA's device plugin serves and gpuyard observes, as the inputs of a plan."""

from dataclasses import replace

from e2e.sandbox.names import NVIDIA_GPU, SLOTS
from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.modes import Mode
from gpuyard.api.physicalgpu.names import PORT_ANNOTATION
from gpuyard.cli.kubectl.commands.migrate.plan import make_plan
from gpuyard.cli.kubectl.commands.migrate.planning.inputs import Inputs
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpu
from gpuyard.cli.kubectl.shared.render import text_lines
from gpuyard.cli.kubectl.shared.runtime_classes import RuntimeClasses
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitioning import Partition, Partitioning, PartitionProfile
from gpuyard.domain.pci import PciDevice
from gpuyard.domain.physicalgpu_status import from_status, to_status

PRODUCT = "nvidia.com/gpu.product"
H100 = "NVIDIA-H100"
SMALL = PartitionProfile("1g.10gb", 19, 9984, 1, 7, {"multiprocessors": 16}, tuple(range(7)), 1)
HALF = PartitionProfile("3g.40gb", 9, 40448, 3, 2, {"multiprocessors": 60}, (0, 4), 4)
FULL = PartitionProfile("7g.80gb", 0, 81152, 7, 1, {"multiprocessors": 132}, (0,), 8)
SLICED = "version: v1\nsharing: {timeSlicing: {resources: [{name: nvidia.com/gpu, replicas: 10}]}}"
CREATED = "2026-01-01T00:00:00Z"


def pod_spec(gpus=1, resource=NVIDIA_GPU, *, terms=None, env=(), **fields):
    """`terms` is a list of lists of (key, operator, value...)."""
    main = {"name": "main", "resources": {"limits": {resource: gpus} if gpus else {}}, "env": list(env)}
    if terms:
        listed = [
            {
                "matchExpressions": [
                    {"key": key, "operator": op, "values": values} for key, op, *values in term
                ]
            }
            for term in terms
        ]
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": listed}}
        fields["affinity"] = {"nodeAffinity": required}
    return {"containers": [main], **fields}


def owned_by(kind, name):
    return [{"apiVersion": "example.com/v1", "kind": kind, "name": name, "controller": True}]


class Cluster:
    def __init__(self, **policy):
        self.inputs = Inputs({}, [], workloads={}, pods=[], slices=[], has_extended_resources=True)
        self.set_policy(**policy)

    def set_policy(self, **fields):
        self.inputs.spec = PolicySpec.model_validate({"resourceRegistration": "none", **fields})

    def import_time_slicing(self, text=SLICED):
        self.set_policy(nvidia={"devicePluginConfigMap": "configs"})
        self.inputs.config_maps = {"configs": {"data": {"sliced": text}}}

    def set_runtime_classes(self, *classes, **fields):
        by_name = {item["metadata"]["name"]: item for item in classes}
        nodes = list(self.inputs.nodes.values())
        self.inputs.runtime_classes = RuntimeClasses(self.inputs.spec, by_name, nodes, **fields)

    def add_node(self, name, *, gpus=2, offers=None, labels=None, instances=(), taints=()):
        discovered = {PRODUCT: H100, "nvidia.com/gpu.count": str(gpus), "nvidia.com/gfd.timestamp": "1"}
        offered = {NVIDIA_GPU: gpus} if offers is None else offers
        self.inputs.nodes[name] = node = {
            "metadata": {"name": name, "labels": discovered | {"host": name} | (labels or {})},
            "spec": {"taints": list(taints)},
            "status": {
                "allocatable": {"cpu": "8", "memory": "8Gi"} | {key: str(n) for key, n in offered.items()},
                "conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": CREATED}],
                "nodeInfo": {"kubeletVersion": "v1.35.0", "bootID": "now"},
            },
        }
        for index in range(gpus):
            uuid = f"GPU-{name}-{index}"
            partitions = [Partition(profile, start, f"MIG-{uuid}-{start}") for profile, start in instances]
            gpu = Gpu("nvidia", PciDevice(SLOTS[index], 0x10DE, 0x2330, driver="nvidia"), uuid=uuid)
            partitioning = Partitioning(
                "MIG", bool(instances), False, 7, (SMALL, HALF, FULL), partitions, True
            )
            gpu = replace(gpu, product_name="NVIDIA H100", memory_mib=81559, partitioning=partitioning)
            status = to_status(gpu, "CUDA")
            status["nodeInfo"] = {"nodeName": name, "gpuCount": gpus, "revision": "1", "bootID": "now"}
            metadata = {"name": uuid, "annotations": {PORT_ANNOTATION: "1"}}
            self.inputs.gpus.append(
                PhysicalGpu(name, from_status(status), {"metadata": metadata, "status": status})
            )
        return node

    def add_sliced_node(self, name, **fields):
        labels = {PRODUCT: f"{H100}-SHARED", "nvidia.com/gpu.replicas": "10"}
        labels["nvidia.com/device-plugin.config"] = "sliced"
        return self.add_node(name, offers={NVIDIA_GPU: 20}, labels=labels, **fields)

    def add_mig_node(self, name, config="all-1g.10gb", **fields):
        """The device plugin's MIG strategy is `single`."""
        labels = {
            PRODUCT: f"{H100}-MIG-1g.10gb",
            "nvidia.com/gpu.count": "14",
            "nvidia.com/mig.config": config,
        }
        labels["nvidia.com/mig.config.state"] = "success"
        instances = [(SMALL, start) for start in range(7)]
        return self.add_node(name, offers={NVIDIA_GPU: 14}, labels=labels, instances=instances, **fields)

    def add(self, name, spec, kind="Deployment", *, owners=(), **fields):
        body = {"template": {"spec": spec}, "replicas": 0, **fields}
        metadata = {
            "name": name,
            "namespace": "team",
            "ownerReferences": owners,
            "creationTimestamp": CREATED,
        }
        item = {"metadata": metadata, "spec": {"jobTemplate": {"spec": body}} if kind == "CronJob" else body}
        self.inputs.workloads.setdefault(kind, []).append(item)
        return item

    def add_pod(self, name, spec, node=None, owners=()):
        metadata = {"name": name, "namespace": "team", "ownerReferences": owners}
        pod = {"metadata": metadata, "spec": spec | ({"nodeName": node} if node else {}), "status": {}}
        self.inputs.pods.append(pod)
        return pod

    def plan(self, *nodes, to=Mode.DP):
        return Plan(make_plan(self.inputs, dict.fromkeys(nodes or self.inputs.nodes, to)))


class Plan:
    def __init__(self, result):
        self.is_clear = not result.found_problem
        self.text = "\n".join(text_lines(result, wide=False))
        self.nodes = {entry["node"]: entry for entry in result.data["nodes"]}
        self.manifests = result.data["manifests"]

    def verdicts(self):
        """Return each workload's first verdict other than `runs`, by its name."""
        found = {}
        for entry in self.manifests:
            name = entry["manifest"].partition("/")[2]
            if found.get(name, "runs") == "runs":
                found[name] = entry["verdict"]
        return found

    def failure(self):
        (entry,) = (entry for entry in self.manifests if not entry["served"])
        return entry
