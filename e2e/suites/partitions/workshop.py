"""A site whose simulated kernels answer, and what its tests ask of layouts and GPUs."""

from itertools import count
from threading import Event, Thread

from e2e.sandbox.cluster_env import ClusterEnv
from e2e.sandbox.kubeapi import GPU_CLASSES, LAYOUTS, PHYSICAL_GPUS, pods
from e2e.sandbox.names import GPU, NVIDIA, SLOTS
from e2e.sandbox.node_env import NodeEnv, request
from e2e.sandbox.waiting import until
from gpuyard.simulator.partitions import read_mig

MIG = "mig.nvidia.com"


def profile(name, request_name="gpu", **fields):
    return request(MIG, request_name, f"device.attributes['{NVIDIA}'].profile == '{name}'", **fields)


def mig(part, index=0):
    return f"{GPU[index]}-mig-{part}"


def opaque(parameters, **fields):
    return {"opaque": {"driver": NVIDIA, "parameters": parameters}, **fields}


def from_claim(parameters, **fields):
    return [opaque(parameters, source="FromClaim", **fields)]


class Bench(NodeEnv):
    def instances(self, index=0):
        """The driver's own view: profile ID and start of each GPU instance."""
        state = read_mig(self.host.root, SLOTS[index])
        return sorted(tuple(map(int, value.split())) for key, value in state.items() if key.startswith("gi."))

    def uuids(self):
        return {name: device["attributes"]["uuid"]["string"] for name, device in self.devices().items()}

    def wait_running_despite_a_refusal(self, name):
        """The scheduler may be ahead of the last unprepare."""

        def running():
            self.api.patch(
                f"{pods(self.namespace)}/{name}", {"metadata": {"labels": {"try": str(next(tries))}}}
            )
            return self.pod(name)["status"]["phase"] == "Running"

        tries = count()
        until(f"{name} to run", running)

    def drivers(self):
        return [card.driver for card in self.host.machine.cards]

    def set_card(self, index, **fields):
        with self.host.change() as machine:
            vars(machine.cards[index]).update(fields)

    def remove_driver(self):
        with self.host.change() as machine:
            machine.driver_root = None
            for card in (own for own in machine.cards if own.driver == "nvidia"):
                card.driver = None

    def unset_nvml(self, index, key):
        with self.host.change() as machine:
            del machine.cards[index].nvml[key]

    def label(self, labels):
        self.api.patch(f"/api/v1/nodes/{self.node.name}", {"metadata": {"labels": labels}})

    def label_gpu(self, index, labels):
        path = f"{PHYSICAL_GPUS}/{self.node.name}-{GPU[index].removeprefix('gpu-')}"
        until("its PhysicalGPU", lambda: self.api.patch(path, {"metadata": {"labels": labels}}))


class Workshop(ClusterEnv):
    rig_type = Bench

    def __enter__(self):
        stop = Event()

        def kernel():
            while not stop.wait(0.2):
                for rig in [rig for rig in self._rigs if hasattr(rig, "host")]:
                    rig.host.react()

        (thread := Thread(target=kernel)).start()
        self.callback(thread.join)
        self.callback(stop.set)
        return self

    def layout(self, *groups, name="layout"):
        self.put(LAYOUTS, "GPUPartitionLayout", name, {"nodeSelector": {}, "gpus": list(groups)})

    def gpu_class(self, name, **spec):
        self.put(GPU_CLASSES, "GPUClass", name, spec)

    def put(self, path, kind, name, spec):
        if self.api.exists(f"{path}/{name}"):
            self.api.patch(f"{path}/{name}", {"spec": spec})
        else:
            head = {"apiVersion": "gpuyard.dev/v1alpha1", "kind": kind, "metadata": {"name": name}}
            self.api.create(path, head | {"spec": spec})

    def wait_for_reason(self, reason, saying="", path=f"{LAYOUTS}/layout"):
        """Returns the status."""

        def current():
            body = self.api.get(path)
            (ready,) = body.get("status", {}).get("conditions", [{}])
            seen = ready.get("observedGeneration"), ready.get("reason"), saying in ready.get("message", "")
            if seen != (body["metadata"]["generation"], reason, True):
                raise OSError(body.get("status"))
            return body["status"]

        return until(reason, current)
