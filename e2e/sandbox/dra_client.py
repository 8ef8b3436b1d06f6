"""Calls a DRA plugin over its socket, as the kubelet does."""

from collections.abc import Mapping
from pathlib import Path

import grpc

from gpuyard.api.json_types import Json
from gpuyard.api.kubelet import dra_pb2 as messages
from gpuyard.api.kubelet.dra_pb2_grpc import DRAPluginStub

_KUBELET_DEADLINE = 45


class DraClient:
    """Its methods take each claim as the claim's `metadata`."""

    def __init__(self, socket: Path) -> None:
        self.channel = grpc.insecure_channel(f"unix://{socket}", [("grpc.use_local_subchannel_pool", 1)])
        self._stub = DRAPluginStub(self.channel)

    def prepare(self, *claims: Json) -> Mapping[str, messages.NodePrepareResourceResponse]:
        request = messages.NodePrepareResourcesRequest(claims=_references(claims))
        return self._stub.NodePrepareResources(request, timeout=_KUBELET_DEADLINE).claims

    def unprepare(self, *claims: Json) -> Mapping[str, messages.NodeUnprepareResourceResponse]:
        request = messages.NodeUnprepareResourcesRequest(claims=_references(claims))
        return self._stub.NodeUnprepareResources(request, timeout=_KUBELET_DEADLINE).claims


def _references(claims: tuple[Json, ...]) -> list[messages.Claim]:
    return [messages.Claim(namespace=c["namespace"], name=c["name"], uid=c["uid"]) for c in claims]
