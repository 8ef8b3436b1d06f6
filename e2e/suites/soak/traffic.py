"""Creates and deletes pods that ask for GPUs in every way that gpuyard serves."""

from contextlib import suppress
from itertools import count
from threading import Event, Thread

from e2e.sandbox.kubeapi import claim_templates, pods
from e2e.sandbox.manifests import SLEEP_FOREVER, mig_request, opaque, request
from e2e.sandbox.names import I915, INTEL, NVIDIA, NVIDIA_GPU
from e2e.sandbox.waiting import until
from tests.support.claim_configs import mps, time_slicing

POD_MARKER = "soak/"
"""A pod's last argument is this and its name, by which the isolation checker finds its process."""

_SHARED = "device.attributes['gpuyard.dev'].shared"
_NOT_SHARED = f"!{_SHARED}"
CLAIMS = {
    "whole": {"requests": [request(cel=_NOT_SHARED)]},
    "mixed": {"requests": [request(cel=_NOT_SHARED), request(INTEL, "video")]},
    "function": {"requests": [request(INTEL)]},
    "mig": {"requests": [mig_request("1g.10gb")]},
    "mig-large": {"requests": [mig_request("3g.40gb")]},
    "shared": {"requests": [request(cel=_SHARED)]},
    "sliced": {"requests": [request(cel=_NOT_SHARED)], "config": [opaque(time_slicing("Long"))]},
    "mps": {"requests": [request(cel=_NOT_SHARED)], "config": [opaque(mps())]},
    "vfio": {"requests": [request(f"vfio.{NVIDIA}")]},
    "admin": {"requests": [request(cel=_NOT_SHARED, adminAccess=True)]},
}
"""The kinds of pod that have a claim, each with the claim's `devices`."""
LIMITS = {
    "class": ("node-0", {"class.gpuyard.dev/any": 1}),
    "plugin": ("node-1", {NVIDIA_GPU: 1}),
    "plugin-intel": ("node-1", {I915: 1}),
}
"""The kinds of pod that ask for an extended resource, each with its node and its limits."""
KINDS = [*CLAIMS, *LIMITS]

_MAX_PODS = 7
_STEP_SECONDS = 1.5


class Traffic:
    """For as long as its `with` block lasts, each step of its thread replaces one pod by a new one."""

    def __init__(self, api, random):
        self.steps = 0
        self._api = api
        self._random = random
        self._numbers = count()
        self._pods = []
        self._stop = Event()
        self._thread = Thread(target=self._run)
        for kind, devices in CLAIMS.items():
            template = {"metadata": {"name": kind}, "spec": {"spec": {"devices": devices}}}
            api.create(claim_templates("default"), template)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def wait_steps(self, steps):
        wanted = self.steps + steps
        until("the traffic", lambda: self.steps >= wanted)

    def submit(self, kind):
        """Create a pod of that kind, and return its name."""
        name = f"{kind}-{next(self._numbers)}"
        command = ["sh", "-c", SLEEP_FOREVER, POD_MARKER + name]
        main = {"name": "main", "image": "busybox:1.37", "command": command}
        spec = {"containers": [main], "terminationGracePeriodSeconds": 1}
        if kind in LIMITS:
            node, limits = LIMITS[kind]
            spec["nodeSelector"] = {"kubernetes.io/hostname": node}
            main["resources"] = {"limits": limits}
        else:
            spec["resourceClaims"] = [{"name": "gpu", "resourceClaimTemplateName": kind}]
            main["resources"] = {"claims": [{"name": "gpu"}]}
        self._pods.append(name)
        self._api.create(pods("default"), {"metadata": {"name": name}, "spec": spec})
        return name

    def _run(self):
        while not self._stop.wait(_STEP_SECONDS):
            kind = self._random.choice(KINDS)
            index = self._random.choice((0, 0, 1, 3))  # Most often the oldest pod goes.
            by_force = self._random.choice(range(4)) == 0
            with suppress(OSError):  # The API server is one of the things that fail.
                if len(self._pods) >= _MAX_PODS:
                    self._delete(index, by_force)
                self.submit(kind)
            self.steps += 1

    def _delete(self, index, by_force):
        name = self._pods[index]
        # The kubelet itself gives a device plugin's GPU away while a force-deleted pod still runs.
        grace_seconds = "0" if by_force and not name.startswith("plugin") else "1"
        self._api.delete(f"{pods('default')}/{name}", gracePeriodSeconds=grace_seconds)
        del self._pods[index]
