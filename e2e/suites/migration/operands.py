"""Stand-ins for what the GPU Operator's pods do on a node.

Each pod is only BusyBox, and keeps a file on its node for as long as it runs. While that file exists, a
thread of the test does the pod's work. Nothing here uses gpuyard's rules for names, counts or labels.
"""

import json
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc

from e2e.sandbox.names import SLOTS
from e2e.sandbox.node_env import NodeEnv
from gpuyard.api.kubelet import deviceplugin_pb2 as messages
from gpuyard.api.kubelet import deviceplugin_pb2_grpc as services
from gpuyard.simulator.partitions import read_mig, write_mig

RUNNING_FOLDER = "operands"
"""The folder, in the kubelet's root, that has a file for each running pod."""

_CDI_KIND = "k8s.device-plugin.nvidia.com/gpu"
_PROFILE_1G_10GB = 19
_SEVEN_INSTANCES = [(_PROFILE_1G_10GB, start) for start in range(7)]


@dataclass(frozen=True)
class OperatorNode:
    """A node, and what NVIDIA's components say of it."""

    env: NodeEnv
    minors: Mapping[str, int]
    """The minor number of the GPU behind each of the device plugin's IDs."""
    labels: Mapping[str, str]


class DevicePlugin(services.DevicePluginServicer):
    """Advertises nvidia.com/gpu, and gives a container its GPU's device node and UUID."""

    def __init__(self, node: OperatorNode):
        self._node = node
        self._socket = node.env.sandbox.device_plugin_dir / "nvidia-gpu.sock"

    def start(self):
        devices = []
        for id_, minor in self._node.minors.items():
            device_node = {"path": f"/dev/nvidia{minor}", "type": "c", "major": 195, "minor": minor}
            edits = {
                "deviceNodes": [device_node],
                "env": [f"NVIDIA_VISIBLE_DEVICES={id_.partition('::')[0]}"],
            }
            devices.append({"name": _cdi_name(id_), "containerEdits": edits})
        spec = {"cdiVersion": "0.5.0", "kind": _CDI_KIND, "devices": devices}
        (self._node.env.sandbox.cdi_dir / "k8s.device-plugin.nvidia.com-gpu.json").write_text(
            json.dumps(spec)
        )
        self._server = grpc.server(ThreadPoolExecutor(3))
        services.add_DevicePluginServicer_to_server(self, self._server)
        self._server.add_insecure_port(f"unix://{self._socket}")
        self._server.start()
        # As NVIDIA's plugin, it registers once and lists its devices once.
        request = messages.RegisterRequest(
            version="v1beta1", endpoint=self._socket.name, resource_name="nvidia.com/gpu"
        )
        with grpc.insecure_channel(f"unix://{self._socket.with_name('kubelet.sock')}") as channel:
            services.RegistrationStub(channel).Register(request)

    def stop(self):
        self._server.stop(0).wait()
        self._socket.unlink(missing_ok=True)

    def GetDevicePluginOptions(self, *_):
        return messages.DevicePluginOptions()

    def ListAndWatch(self, _, context):
        ended = threading.Event()
        context.add_callback(ended.set)
        devices = [{"ID": id_, "health": "Healthy"} for id_ in self._node.minors]
        yield messages.ListAndWatchResponse(devices=devices)
        ended.wait()

    def Allocate(self, request, _):
        response = messages.AllocateResponse()
        for container in request.container_requests:
            names = [{"name": f"{_CDI_KIND}={_cdi_name(id_)}"} for id_ in container.devices_ids]
            response.container_responses.add(cdi_devices=names)
        return response


def _cdi_name(device_id: str) -> str:
    return device_id.replace("::", "-")


class FeatureDiscovery:
    """Its labels go when it does, as they do when it hands them to Node Feature Discovery in a file."""

    def __init__(self, node: OperatorNode):
        self._node = node

    def start(self):
        self._node.env.set_labels(self._node.labels)

    def stop(self):
        self._node.env.set_labels(dict.fromkeys(self._node.labels))


class MigManager:
    """At each start, it makes the GPU's instances anew unless they are those of `all-1g.10gb`."""

    def __init__(self, node: OperatorNode):
        self._env = node.env
        self.repartitions = 0

    def start(self):
        assert self._env.labels()["nvidia.com/mig.config"] == "all-1g.10gb"
        if self._env.mig_instances() != _SEVEN_INSTANCES:
            self.repartitions += 1
            write_mig(self._env.host.root, SLOTS[0], [(*instance, [1]) for instance in _SEVEN_INSTANCES])
        self._env.set_labels({"nvidia.com/mig.config.state": "success"})

    def stop(self):
        pass


def mig_uuids(env: NodeEnv) -> list[str]:
    """Return the UUIDs of the MIG devices. An instance that is made anew gets another serial number."""
    serials = [
        value.split()[1] for key, value in read_mig(env.host.root, SLOTS[0]).items() if key[:3] == "ci."
    ]
    return [str(env.host.machine.cards[0].nvml.get(f"mig_uuid.{serial}")) for serial in serials]


class Operands:
    """Starts and stops the work of each pod, until the `with` block ends."""

    def __init__(self, nodes: Sequence[OperatorNode]):
        kinds = {
            "device-plugin": DevicePlugin,
            "gpu-feature-discovery": FeatureDiscovery,
            "mig-manager": MigManager,
        }
        self._operands = {
            node.env.sandbox.kubelet_root / RUNNING_FOLDER / switch: kind(node)
            for node in nodes
            for switch, kind in kinds.items()
        }
        self._ended = threading.Event()
        self._thread = ThreadPoolExecutor(1)

    @property
    def repartitions(self) -> int:
        return sum(item.repartitions for item in self._operands.values() if isinstance(item, MigManager))

    def __enter__(self):
        self._work = self._thread.submit(self._follow_pods)
        return self

    def __exit__(self, *_):
        self._ended.set()
        self._work.result()
        self._thread.shutdown()

    def _follow_pods(self):
        running = set()
        while not self._ended.wait(0.1):
            for file, operand in self._operands.items():
                if file.exists() and file not in running:
                    operand.start()
                    running.add(file)
                elif file in running and not file.exists():
                    operand.stop()
                    running.remove(file)
        for file in running:
            self._operands[file].stop()
