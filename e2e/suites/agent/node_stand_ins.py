"""Stand-ins for the kubelet's services and for another vendor's DRA driver on a node."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc

from e2e.sandbox.names import NVIDIA
from e2e.sandbox.waiting import until
from gpuyard.api.kubelet import (
    deviceplugin_pb2,
    deviceplugin_pb2_grpc,
    dra_pb2,
    podresources_pb2,
    registration_pb2,
)
from gpuyard.api.kubelet.dra_pb2_grpc import add_DRAPluginServicer_to_server
from gpuyard.api.kubelet.podresources_pb2_grpc import add_PodResourcesListerServicer_to_server
from gpuyard.api.kubelet.registration_pb2_grpc import add_RegistrationServicer_to_server


class _Server:
    def serve(self, socket, *services):
        socket.parent.mkdir(parents=True, exist_ok=True)
        self._server = grpc.server(ThreadPoolExecutor(2))
        for add in services:
            add(self, self._server)
        self._server.add_insecure_port(f"unix://{socket}")
        self._server.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.stop(0).wait()


class VendorDriver(_Server):
    """Another DRA driver for gpu.nvidia.com, which names a GPU by its minor as NVIDIA's does."""

    def __init__(self, node, minor):
        self._node = node
        self._minor = minor
        self.registered = False
        socket = node.sandbox.kubelet_root / "plugins_registry/any-name.sock"
        self.serve(socket, add_RegistrationServicer_to_server, add_DRAPluginServicer_to_server)
        pool = {"name": node.name, "generation": 5, "resourceSliceCount": 1}
        devices = [{"name": f"gpu-{minor}", "attributes": {"type": {"string": "gpu"}}}]
        spec = {"driver": NVIDIA, "nodeName": node.name, "pool": pool, "devices": devices}
        self.slice = {"metadata": {"generateName": "vendor-"}, "spec": spec}

    def GetInfo(self, *_):
        return registration_pb2.PluginInfo(type="DRAPlugin", name=NVIDIA, supported_versions=["v1.DRAPlugin"])

    def NotifyRegistrationStatus(self, status, _):
        self.registered = status.plugin_registered
        return registration_pb2.RegistrationStatusResponse()

    def NodePrepareResources(self, request, _):
        device_node = {"path": f"/dev/nvidia{self._minor}", "type": "c", "major": 195, "minor": self._minor}
        devices = [{"name": "gpu", "containerEdits": {"deviceNodes": [device_node]}}]
        spec = {"cdiVersion": "0.5.0", "kind": "vendor.example/gpu", "devices": devices}
        (self._node.sandbox.cdi_dir / "vendor.json").write_text(json.dumps(spec))
        device = {"pool_name": self._node.name, "device_name": f"gpu-{self._minor}"}
        answer = {"devices": [device | {"cdi_device_ids": ["vendor.example/gpu=gpu"]}]}
        return dra_pb2.NodePrepareResourcesResponse(claims={claim.uid: answer for claim in request.claims})

    def NodeUnprepareResources(self, request, _):
        return dra_pb2.NodeUnprepareResourcesResponse(claims={claim.uid: {} for claim in request.claims})


class PodResources(_Server):
    """The kubelet's PodResources service, which lists each pod's devices, for a node with no kubelet."""

    def __init__(self, node, **containers):
        self.containers = containers
        self.calls = 0
        self.serve(node.kubelet_root / "pod-resources/kubelet.sock", add_PodResourcesListerServicer_to_server)

    def List(self, *_):
        self.calls += 1
        pods = [
            {"namespace": "old", "name": name, "containers": [container]}
            for name, container in self.containers.items()
        ]
        return podresources_pb2.ListPodResourcesResponse(pod_resources=pods)


class DeviceManager(_Server):
    """The kubelet's side of the device plugin interface, on a node that has no kubelet."""

    def __init__(self, node):
        self.lists = {}
        self._folder = node.kubelet_root / "device-plugins"
        self.serve(self._folder / "kubelet.sock", deviceplugin_pb2_grpc.add_RegistrationServicer_to_server)

    def Register(self, request, _):
        threading.Thread(target=self._follow, args=(request,), daemon=True).start()
        return deviceplugin_pb2.Empty()

    def wait_for(self, healthy):
        def healthy_devices():
            return {
                name: [d.ID for d in devices if d.health == "Healthy"]
                for name, devices in self.lists.copy().items()
            }

        until(f"{healthy} to be healthy", lambda: healthy_devices() == healthy)

    def _follow(self, request):
        with (
            grpc.insecure_channel(f"unix://{self._folder / request.endpoint}") as channel,
            suppress(grpc.RpcError),
        ):
            for answer in deviceplugin_pb2_grpc.DevicePluginStub(channel).ListAndWatch(
                deviceplugin_pb2.Empty()
            ):
                self.lists[request.resource_name] = answer.devices
