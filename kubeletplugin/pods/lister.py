"""The node's pods, from the kubelet if we are told how to reach it, or else from the API server."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial
from http import HTTPStatus

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.nvsentinel import DEVICES_ANNOTATION
from gpuyard.kube import credentials
from gpuyard.kube.client import Client, Loader
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import POD
from gpuyard.kubeletplugin.allocations import PodInfo
from gpuyard.kubeletplugin.config import Settings

_ADVICE: dict[int | None, str] = {
    HTTPStatus.UNAUTHORIZED: "it refused our credential",
    HTTPStatus.FORBIDDEN: "we lack the permission to get nodes/pods",
}


def kubelet_access(settings: Settings) -> Loader | None:
    if path := settings.inventory.kubelet_kubeconfig:
        return partial(credentials.load_strictly, path)
    if not (host := settings.inventory.kubelet_host):
        return None
    if not credentials.in_pod():
        raise GpuyardError(
            "outside a pod, KUBELET_HOST needs --kubelet-kubeconfig: the API server's credentials are never "
            "sent to a kubelet"
        )
    return partial(credentials.local_kubelet, host)


def pod_lister(settings: Settings, client: Client) -> Callable[[], Awaitable[dict[str, PodInfo]]]:
    """The pods are by `namespace/name`."""
    access, query = kubelet_access(settings), {"fieldSelector": f"spec.nodeName={settings.node_name}"}

    async def pods() -> dict[str, PodInfo]:
        listed = await (
            _ask_kubelet(access, client.timeout) if access else client.list_metadata(POD.path(), query)
        )
        return {f"{metadata['namespace']}/{metadata['name']}": _pod(metadata) for metadata in listed}

    return pods


async def _ask_kubelet(access: Loader, seconds: float) -> list[Json]:
    """With a new client each time, so that no token or certificate is kept."""
    async with aclosing(await Client.from_loader(access, seconds, "the kubelet")) as kubelet:
        try:
            return [pod["metadata"] for pod in (await kubelet.get("/pods")).get("items") or ()]
        except ApiError as error:
            why = _ADVICE.get(error.status, "it cannot list its pods")
            raise GpuyardError(f"the kubelet at {kubelet.server}: {why} ({error})") from None


def _pod(metadata: Json) -> PodInfo:
    annotations = metadata.get("annotations") or {}
    # The kubelet knows a static pod by another UID than the API server does.
    static = annotations.get("kubernetes.io/config.source", "api") != "api"
    return PodInfo(
        None if static else metadata["uid"], _workload(metadata), annotations.get(DEVICES_ANNOTATION)
    )


def _workload(metadata: Json) -> str | None:
    owner = next((owner for owner in metadata.get("ownerReferences") or () if owner.get("controller")), None)
    if not owner:
        return None
    revision = f"-{(metadata.get('labels') or {}).get('pod-template-hash')}"
    if owner["kind"] == "ReplicaSet" and owner["name"].endswith(revision):
        return f"Deployment/{owner['name'].removesuffix(revision)}"
    return f"{owner['kind']}/{owner['name']}"
