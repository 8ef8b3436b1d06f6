"""Pods of every kind, coming and going."""

from contextlib import suppress
from itertools import count
from threading import Event, Thread

from e2e.sandbox.kubeapi import pods
from e2e.sandbox.names import I915, INTEL, NVIDIA, NVIDIA_GPU
from e2e.sandbox.node_env import SLEEP_FOREVER, request
from e2e.sandbox.waiting import until
from e2e.suites.partitions.workshop import opaque, profile
from tests.support.claim_configs import mps, time_slicing

MARK = "soak/"
TEMPLATES = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaimtemplates"

_ALONE, _SHARED = (f"{'!' * alone}device.attributes['gpuyard.dev'].shared" for alone in (True, False))
CLAIMS = {
    "whole": {"requests": [request(cel=_ALONE)]},
    "mixed": {"requests": [request(cel=_ALONE), request(INTEL, "video")]},
    "function": {"requests": [request(INTEL)]},
    "mig": {"requests": [profile("1g.10gb")]},
    "mig-large": {"requests": [profile("3g.40gb")]},
    "shared": {"requests": [request(cel=_SHARED)]},
    "sliced": {"requests": [request(cel=_ALONE)], "config": [opaque(time_slicing("Long"))]},
    "mps": {"requests": [request(cel=_ALONE)], "config": [opaque(mps())]},
    "vfio": {"requests": [request(f"vfio.{NVIDIA}")]},
    "admin": {"requests": [request(cel=_ALONE, adminAccess=True)]},
}
LIMITS = {
    "class": ("node-0", {"class.gpuyard.dev/any": 1}),
    "plugin": ("node-1", {NVIDIA_GPU: 1}),
    "plugin-intel": ("node-1", {I915: 1}),
}

_AT_ONCE = 7
_STEP_SECONDS = 1.5


class Traffic:
    def __init__(self, api, chance, kinds):
        self.steps = 0
        self._api, self._chance, self._kinds = api, chance, kinds
        self._numbers, self._living, self._stop = count(), [], Event()
        self._thread = Thread(target=self._run)
        for kind, devices in CLAIMS.items():
            api.create(TEMPLATES, {"metadata": {"name": kind}, "spec": {"spec": {"devices": devices}}})

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def pass_by(self, steps):
        wanted = self.steps + steps
        until("the traffic", lambda: self.steps >= wanted)

    def submit(self, kind):
        name = f"{kind}-{next(self._numbers)}"
        main = {"name": "main", "image": "busybox:1.37", "command": ["sh", "-c", SLEEP_FOREVER, MARK + name]}
        spec = {"containers": [main], "terminationGracePeriodSeconds": 1}
        if kind in LIMITS:
            node, limits = LIMITS[kind]
            spec["nodeSelector"], main["resources"] = {"kubernetes.io/hostname": node}, {"limits": limits}
        else:
            spec["resourceClaims"] = [{"name": "gpu", "resourceClaimTemplateName": kind}]
            main["resources"] = {"claims": [{"name": "gpu"}]}
        self._living.append(name)
        self._api.create(pods("default"), {"metadata": {"name": name}, "spec": spec})
        return name

    def _run(self):
        while not self._stop.wait(_STEP_SECONDS):
            kind, age, by_force = (self._chance.choice(own) for own in (self._kinds, (0, 0, 1, 3), range(4)))
            with suppress(OSError):  # The API server is one of the things that fail.
                if len(self._living) >= _AT_ONCE:
                    # The kubelet itself gives a plugin's GPU away while a force-deleted pod runs on.
                    forced = not (by_force or self._living[age].startswith("plugin"))
                    self._api.delete(
                        f"{pods('default')}/{self._living[age]}", gracePeriodSeconds="0" if forced else "1"
                    )
                    del self._living[age]
                self.submit(kind)
            self.steps += 1
