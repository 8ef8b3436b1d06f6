"""Lists the node's pods: from the kubelet if access to it is configured, or else from the API server."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial
from http import HTTPStatus

from gpuyard.api.errors import GpuyardError
from gpuyard.api.nvsentinel import DEVICES_ANNOTATION
from gpuyard.kube import credentials
from gpuyard.kube.client import Client, Loader
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import POD
from gpuyard.kube.objects import ObjectMeta
from gpuyard.kubeletplugin.allocations import PodInfo
from gpuyard.kubeletplugin.config import Settings

_EXPLANATIONS: dict[int | None, str] = {
    HTTPStatus.UNAUTHORIZED: "it refused our credential",
    HTTPStatus.FORBIDDEN: "we lack the permission to get nodes/pods",
}


def kubelet_access(settings: Settings) -> Loader | None:
    """Return what loads the kubelet's address and credentials, or None if pods come from the API server."""
    if settings.inventory.kubelet_kubeconfig:
        return partial(credentials.load_strictly, settings.inventory.kubelet_kubeconfig)
    if not settings.inventory.kubelet_host:
        return None
    if not credentials.in_pod():
        raise GpuyardError(
            "outside a pod, KUBELET_HOST needs --kubelet-kubeconfig: the API server's credentials are never "
            "sent to a kubelet"
        )
    return partial(credentials.local_kubelet, settings.inventory.kubelet_host)


def pod_lister(settings: Settings, client: Client) -> Callable[[], Awaitable[dict[str, PodInfo]]]:
    """Return a function that lists the node's pods, by `namespace/name`."""
    access = kubelet_access(settings)

    async def list_pods() -> dict[str, PodInfo]:
        if access:
            listed = await _ask_kubelet(access, client.timeout)
        else:
            listed = await client.list_metadata(
                POD.path(), {"fieldSelector": f"spec.nodeName={settings.node_name}"}
            )
        return {f"{metadata['namespace']}/{metadata['name']}": _pod_info(metadata) for metadata in listed}

    return list_pods


async def _ask_kubelet(access: Loader, seconds: float) -> list[ObjectMeta]:
    """Each call makes a new client, so that a rotated token or certificate is used at once."""
    async with aclosing(await Client.from_loader(access, seconds, "the kubelet")) as kubelet:
        try:
            pods = (await kubelet.get("/pods")).get("items") or ()
        except ApiError as error:
            explanation = _EXPLANATIONS.get(error.status, "it cannot list its pods")
            raise GpuyardError(f"the kubelet at {kubelet.server}: {explanation} ({error})") from None
        return [pod["metadata"] for pod in pods]


def _pod_info(metadata: ObjectMeta) -> PodInfo:
    annotations = metadata.get("annotations") or {}
    # The kubelet knows a static pod by another UID than the API server does.
    is_static = annotations.get("kubernetes.io/config.source", "api") != "api"
    uid = None if is_static else metadata["uid"]
    static_uid = annotations.get("kubernetes.io/config.hash") if is_static else None
    return PodInfo(uid, _workload(metadata), annotations.get(DEVICES_ANNOTATION), static_uid)


def _workload(metadata: ObjectMeta) -> str | None:
    """Return the pod's controller as `Kind/name`. A Deployment is named in place of its ReplicaSet."""
    owner = next((owner for owner in metadata.get("ownerReferences") or () if owner.get("controller")), None)
    if not owner:
        return None
    hash_suffix = f"-{(metadata.get('labels') or {}).get('pod-template-hash')}"
    if owner["kind"] == "ReplicaSet" and owner["name"].endswith(hash_suffix):
        return f"Deployment/{owner['name'].removesuffix(hash_suffix)}"
    return f"{owner['kind']}/{owner['name']}"
