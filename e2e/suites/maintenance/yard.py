"""A site whose controller runs pods on the nodes, and what its tests ask of maintenance."""

import json

from e2e.sandbox import product_image
from e2e.sandbox.kubeapi import DRIVERS, FIRMWARE, RECOVERY, pods
from e2e.sandbox.node_env import samples
from e2e.sandbox.waiting import until
from e2e.suites.maintenance.images import VALIDATOR
from e2e.suites.partitions.workshop import Workshop

HOST_ROOT = "/run/host"
"""Each node has its own /run, so one path serves for all their simulated hosts."""


class Yard(Workshop):
    def __exit__(self, *_):
        try:
            self.api.delete("/apis/policy/v1/namespaces/default/poddisruptionbudgets")
            for collection in (DRIVERS, FIRMWARE, RECOVERY):
                self.api.delete(collection)
            self.api.delete(pods("default"))
            # They need the agents, and the simulated kernels, to end.
            until("our pods to go", lambda: not self.api.get(pods("gpuyard"))["items"])
        finally:
            super().__exit__()

    def launch(self, *flags, **options):
        return super().launch(
            f"--agent-image={product_image.IMAGE}",
            f"--host-root={HOST_ROOT}",
            *flags,
            **options,
        )

    def begin(self, *flags, validation=None, **spec):
        self.start(*flags)
        validation = {"image": VALIDATOR} | (validation or {})
        self.create(nodeSelector={"no": "node"}, validation=validation, **spec)

    def real(self, node, gpus, *flags, driver=True, mode="dra", prepare=None):
        rig = self.node(gpus, real=node)
        self.callback(rig.delete_slices)
        self.callback(rig.wait_for_allocatable, {})
        self.callback(rig.set_mode, None)
        self.callback(self.cordon, rig, None)
        node.space.run("ln", "-sfn", rig.host.root, HOST_ROOT)
        if not driver:
            rig.remove_driver()
        if prepare:
            prepare(rig)
        rig.set_mode(mode)
        rig.launch(*flags)
        return rig

    def cordon(self, rig, wanted):
        self.api.patch(f"/api/v1/nodes/{rig.node.name}", {"spec": {"unschedulable": wanted}})

    def body(self, rig):
        return self.api.get(f"/api/v1/nodes/{rig.node.name}")

    def marks(self, rig):
        """Whether it is cordoned, and its taints, apart from the one that follows from that."""
        spec = self.body(rig)["spec"]
        keys = [taint["key"] for taint in spec.get("taints", ()) if "kubernetes.io/" not in taint["key"]]
        return spec.get("unschedulable", False), keys

    def wait_for_condition(self, rig, type_, reason, saying=""):
        def found():
            seen = next((c for c in self.body(rig)["status"]["conditions"] if c["type"] == type_), {})
            if seen.get("reason") != reason or saying not in seen["message"]:
                raise OSError(seen)
            return seen

        return until(f"{type_} to be {reason}", found)

    def wait_for_status(self, path, wanted):
        """`wanted` is given the status of the current generation."""

        def found():
            body = self.api.get(path)
            status, generation = body.get("status"), body["metadata"]["generation"]
            if not (status and status.get("observedGeneration", generation) == generation and wanted(status)):
                raise OSError(json.dumps(status))
            return status

        return until(path, found)

    def values(self, metric, by, **labels):
        return {
            s.labels[by]: s.value for s in samples(self.controller.get("/metrics").text, metric, **labels)
        }

    def living(self):
        items = self.api.get(pods("default"))["items"]
        return sorted(pod["metadata"]["name"] for pod in items if "deletionTimestamp" not in pod["metadata"])

    def guard(self, name):
        """Put a pod behind a budget of its own name, which allows no eviction. Returns the budget's path."""
        path, labels = "/apis/policy/v1/namespaces/default/poddisruptionbudgets", {"app": name}
        self.api.patch(f"{pods('default')}/{name}", {"metadata": {"labels": labels}})
        self.add(path, f"keep-{name}", spec={"minAvailable": 1, "selector": {"matchLabels": labels}})
        until("the budget", lambda: self.api.get(f"{path}/keep-{name}")["status"]["currentHealthy"])
        return f"{path}/keep-{name}"
