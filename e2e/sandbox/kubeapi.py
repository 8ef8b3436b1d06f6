"""The tests' client for the API server. It shares no code with the product's client."""

import ssl
import time
from collections.abc import Mapping
from pathlib import Path

import httpx

from e2e.sandbox.processes import ProcessSpace
from gpuyard.api.json_types import Json

SLICES = "/apis/resource.k8s.io/v1/resourceslices"
CLASSES = "/apis/resource.k8s.io/v1/deviceclasses"
POLICIES = "/apis/gpuyard.dev/v1alpha1/clusterpolicies"
PHYSICAL_GPUS = "/apis/gpuyard.dev/v1alpha1/physicalgpus"
CORDONS = "/apis/gpuyard.dev/v1alpha1/gpucordons"
LAYOUTS = "/apis/gpuyard.dev/v1alpha1/gpupartitionlayouts"
GPU_CLASSES = "/apis/gpuyard.dev/v1alpha1/gpuclasses"
DRIVERS = "/apis/gpuyard.dev/v1alpha1/gpudrivers"
FIRMWARE = "/apis/gpuyard.dev/v1alpha1/gpufirmwareupdates"
REMEDIATIONS = "/apis/gpuyard.dev/v1alpha1/gpuremediations"
RECOVERY = "/apis/gpuyard.dev/v1alpha1/gpurecoveryplans"
AGENTS = "/apis/apps/v1/namespaces/gpuyard/daemonsets/gpuyard-agent"
EVENTS = "/api/v1/namespaces/kube-system/events"
DISRUPTION_BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
LEASE = "/apis/coordination.k8s.io/v1/namespaces/gpuyard/leases/gpuyard-controller"

_RETRIES = 10


def claims(namespace: str) -> str:
    return f"/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaims"


def claim_templates(namespace: str) -> str:
    return f"/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaimtemplates"


def pods(namespace: str) -> str:
    return f"/api/v1/namespaces/{namespace}/pods"


class Refused(OSError):
    """The API server has answered with an error."""


class KubeApi:
    def __init__(self, space: ProcessSpace, server: str, ca_file: Path, token: str) -> None:
        self._space = space
        self._http = httpx.Client(
            base_url=server,
            verify=ssl.create_default_context(cafile=ca_file),
            headers={"Authorization": f"Bearer {token}"},
            trust_env=False,
            timeout=30,
        )

    def get(self, path: str, **query: str) -> Json:
        return dict(self.send("GET", path, query=query).json())

    def exists(self, path: str) -> bool:
        return self.send("GET", path, allow=404).is_success

    def create(self, path: str, body: Json, **query: str) -> Json:
        return dict(self.send("POST", path, body, query).json())

    def patch(self, path: str, body: Json) -> Json:
        return dict(self.send("PATCH", path, body).json())

    def delete(self, path: str, **query: str) -> None:
        self.send("DELETE", path, query=query, allow=404)

    def send(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        query: Mapping[str, str] | None = None,
        allow: int = 0,
    ) -> httpx.Response:
        """Send a request, and raise `Refused` for any error status other than `allow`."""
        headers = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}

        def attempt() -> httpx.Response:
            try:
                with self._space.network():
                    return self._http.request(method, path, json=body, params=query, headers=headers)
            except httpx.TransportError as error:
                raise ConnectionError(f"{method} {path}: {error}") from None

        response = attempt()
        # The server answers 429 while its cache of a new or changed CRD is still filling.
        for _ in range(_RETRIES):
            if response.status_code != 429 or allow == 429:
                break
            time.sleep(int(response.headers.get("Retry-After", 1)))
            response = attempt()
        if not response.is_success and response.status_code != allow:
            raise Refused(f"{method} {path} got {response.status_code}: {response.text[:500]}")
        return response

    def slices(self, node: str) -> list[Json]:
        return list(self.get(SLICES, fieldSelector=f"spec.nodeName={node}")["items"])

    def allocate(
        self, namespace: str, name: str, results: list[Json], config: list[Json] | None = None
    ) -> Json:
        """Create a claim, allocate it as the scheduler would, and return its metadata."""
        requests: dict[str, Json] = {}
        for result in results:
            request, _, subrequest = result["request"].partition("/")
            asked = {"deviceClassName": result["driver"]}
            form = {"firstAvailable": [{"name": subrequest, **asked}]} if subrequest else {"exactly": asked}
            requests[request] = {"name": request, **form}
        spec = {"devices": {"requests": list(requests.values())}}
        self.create(claims(namespace), {"metadata": {"name": name}, "spec": spec})
        status = {"allocation": {"devices": {"results": results, "config": config or []}}}
        return dict(self.patch(f"{claims(namespace)}/{name}/status", {"status": status})["metadata"])

    def close(self) -> None:
        self._http.close()
