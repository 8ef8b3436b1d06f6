"""What a test needs around the controller: policies, Nodes with no kubelet, and the peers' CRDs."""

from contextlib import ExitStack

import pytest

from e2e.sandbox.controller import Controller
from e2e.sandbox.daemon import FORKED
from e2e.sandbox.kubeapi import AGENTS, LEASE, POLICIES, SLICES, claims
from e2e.sandbox.names import NVIDIA
from e2e.sandbox.programs import PROJECT
from e2e.sandbox.waiting import until

CRDS = PROJECT.parent / "shared/data/crds"
EVENTS = "/api/v1/namespaces/kube-system/events"


def policy(name="default", **spec):
    metadata, spec = {"name": name}, {"resourceRegistration": "dra"} | spec
    return {"apiVersion": "gpuyard.dev/v1alpha1", "kind": "ClusterPolicy", "metadata": metadata, "spec": spec}


class ControllerEnv(ExitStack):
    """Leaving it takes the cluster back to where it was, through the controller's own teardown."""

    def __init__(self, cluster):
        super().__init__()
        self.cluster, self.api, self._controllers = cluster, cluster.api, []

    def __exit__(self, *_):
        try:
            self.api.delete(claims("default"))
            self.api.delete(POLICIES)
            if self.api.get(POLICIES)["items"] and not any(c.process.running() for c in self._controllers):
                self.start()
            until("the policies to go", lambda: not self.api.get(POLICIES)["items"])
        finally:
            codes = [c.process.stop() for c in self._controllers if c.process.running()]
            super().__exit__(None, None, None)
            self.api.delete(EVENTS)
        assert not any(codes), self.controller.process.log.read_text()[-3000:]
        tracebacks = [line for c in self._controllers for line in c.logs() if "traceback" in line]
        assert not tracebacks, tracebacks[0]

    def launch(self, *flags, **options):
        """The long resync shows that whatever happens next is the watches' doing."""
        if not any(c.process.running() for c in self._controllers):
            self.api.delete(LEASE)  # Or one that was killed would be waited for.
        options.setdefault("command", [FORKED])
        usual = "--resync-interval=600", "--lease-duration=90"
        self.controller = Controller(self.cluster, *usual, *flags, **options)
        self._controllers.append(self.controller)
        return self.controller

    def start(self, *flags, **options):
        self.launch(*flags, **options).wait_ready()
        return self.controller

    # The policy

    def create(self, name="default", **spec):
        self.api.create(POLICIES, policy(name, **spec))
        return self.settled(name)

    def change(self, name="default", **spec):
        self.api.patch(f"{POLICIES}/{name}", {"spec": spec})
        return self.settled(name)

    def settled(self, name="default"):
        def current():
            body = self.api.get(f"{POLICIES}/{name}")
            return body["status"]["observedGeneration"] == body["metadata"]["generation"] and body["status"]

        return until("the controller to have seen the policy", current)

    def conditions(self, name="default"):
        return {c["type"]: c for c in self.api.get(f"{POLICIES}/{name}")["status"].get("conditions", [])}

    def wait_for(self, condition, reason, saying="", name="default"):
        def found():
            seen = self.conditions(name).get(condition, {})
            if seen.get("reason") == reason and saying in seen["message"]:
                return seen
            raise OSError(seen)

        return until(f"{condition} to be {reason}", found)

    def wait_for_event(self, reason):
        return until(reason, lambda: self.api.get(EVENTS, fieldSelector=f"reason={reason}")["items"])[-1]

    # The cluster around it

    def agent_pod(self):
        return self.api.get(AGENTS)["spec"]["template"]["spec"]

    def names(self, path):
        return sorted(item["metadata"]["name"] for item in self.api.get(path)["items"])

    def add(self, path, name, labels=None, **fields):
        self.callback(self.api.delete, f"{path}/{name}")
        return self.api.create(path, {"metadata": {"name": name, "labels": labels or {}}, **fields})

    def add_node(self, name, labels=None, **allocatable):
        have = {"cpu": "1500m", "memory": "1Gi"} | allocatable
        self.add("/api/v1/nodes", name, labels, status={"capacity": have, "allocatable": have})

    def add_slice(self, node, count, driver=NVIDIA, *, ours=True, name=None, generation=1, attributes=None):
        attributes = {"type": {"string": "gpu"}} | (attributes or {})
        if ours:
            attributes |= {"gpuyard.dev/type": {"string": "gpu"}, "gpuyard.dev/vendor": {"string": "any"}}
        devices = [{"name": f"gpu-{n}", "attributes": attributes} for n in range(count)]
        pool = {"name": node, "generation": generation, "resourceSliceCount": 1}
        spec = {"driver": driver, "nodeName": node, "pool": pool, "devices": devices}
        self.add(SLICES, name or f"{node}-{driver}", {"app.kubernetes.io/managed-by": "gpuyard"}, spec=spec)

    def reserve(self, pod, node):
        """A claim as it is while `pod` runs. The pod is real, or the claim would be freed."""
        spec = {"schedulingGates": [{"name": "test"}], "containers": [{"name": "main", "image": "none"}]}
        uid = self.add("/api/v1/namespaces/default/pods", pod, spec=spec)["metadata"]["uid"]
        self.api.allocate(
            "default", pod, [{"request": "gpu", "driver": NVIDIA, "pool": node, "device": "gpu-0"}]
        )
        status = {"reservedFor": [{"resource": "pods", "name": pod, "uid": uid}]}
        self.api.patch(f"{claims('default')}/{pod}/status", {"status": status})

    def install_crds(self, pattern):
        if not (paths := sorted(CRDS.glob(pattern))):
            pytest.skip(f"the peers' CRDs are not in {CRDS}")
        files = [f"--filename={path}" for path in paths]
        self.callback(self.cluster.kubectl, "delete", "--ignore-not-found", *files)
        self.cluster.kubectl("apply", "--server-side", *files)
        self.cluster.wait_for_crds(*files)
        return files
