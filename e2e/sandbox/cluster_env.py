"""A controller and agents that run on their hosts, each with the chart's account for it."""

import json
import shutil
from itertools import count

from e2e.sandbox.controller_env import ControllerEnv
from e2e.sandbox.daemon import KUBECTL_GPU
from e2e.sandbox.kubeapi import CORDONS, GPU_CLASSES, LAYOUTS, PHYSICAL_GPUS, claims, pods
from e2e.sandbox.node_env import NodeEnv
from e2e.sandbox.waiting import until, until_equal

ANNOTATION = "dgxc.nvidia.com/devices"

_numbers = count()


class ClusterEnv(ControllerEnv):
    rig_type = NodeEnv

    def __init__(self, cluster, simulate, folder):
        super().__init__(cluster)
        self._simulate, self._rigs = simulate, []
        self.history_dir = folder / "history"

    def __exit__(self, *_):
        try:
            self.api.delete(pods("default"))
            until("the pods to go", lambda: not self.api.get(pods("default"))["items"])
            self.api.delete(claims("default"))
            for collection in (CORDONS, LAYOUTS, GPU_CLASSES):
                self.api.delete(collection)
            for rig in self._rigs:
                rig.stop_agents()
                shutil.rmtree(rig.state_dir, ignore_errors=True)
        finally:
            super().__exit__()
            self.api.delete(PHYSICAL_GPUS)

    def launch(self, *flags, **options):
        return super().launch(f"--history-dir={self.history_dir}", *flags, **options)

    def open(self, mode="dra", **inventory):
        self.start()
        # No node is selected for the DaemonSet, which has no image here.
        inventory = {"clusterName": "east"} | inventory
        self.create(resourceRegistration=mode, nodeSelector={"no": "node"}, inventory=inventory)

    def node(self, gpus=None, provider=None, real=None):
        """A rig whose agent has a token that is bound to its Node, so that the admission policy applies."""
        node = real or self.cluster.add_bare_node(f"host-{next(_numbers)}")
        if not real:
            self.callback(self.api.delete, f"/api/v1/nodes/{node.name}")
        if provider:
            self.api.patch(f"/api/v1/nodes/{node.name}", {"spec": {"providerID": provider}})
        self._rigs.append(rig := self.rig_type(self.cluster, node, "default", self._simulate))
        rig.token = self.cluster.token(bound_to={"apiVersion": "v1", "kind": "Node", "name": node.name})
        rig.kubeconfig = self.cluster.write_kubeconfig(f"agent-{node.name}", rig.token)
        if gpus:
            rig.simulate(gpus)
        return rig

    def secret(self, name, **data):
        path = "/api/v1/namespaces/gpuyard/secrets"
        self.api.delete(f"{path}/{name}")
        self.add(path, name, stringData=data)
        return {"name": name}

    # What they did

    def labels(self, rig):
        return self.api.get(f"/api/v1/nodes/{rig.node.name}")["metadata"].get("labels", {})

    def wait_for_labels(self, rig, **wanted):
        """None for a label that should be absent."""
        return until(
            f"the labels {wanted}",
            lambda: (
                all((found := self.labels(rig)).get(key) == value for key, value in wanted.items())
                and [found]
            ),
        )[0]

    def wait_for_patches(self, rig, count):
        """Each is logged only once the server has answered."""
        line = "labelled", rig.node.name
        until_equal(
            lambda: [(own["msg"], own.get("node")) for own in self.controller.logs()].count(line), count
        )

    def physical(self, rig):
        return self.api.get(PHYSICAL_GPUS, fieldSelector=f"status.nodeInfo.nodeName={rig.node.name}")["items"]

    def wait_for_phases(self, rig, *wanted, key="phase"):
        def statuses():
            found = [item["status"] for item in self.physical(rig)]
            if (seen := tuple((s | s["driverBinding"]).get(key) for s in found)) != wanted:
                raise OSError(seen)
            return found

        return until(f"{wanted}", statuses)

    def ask(self, *arguments):
        port = self.controller.url("history").rpartition(":")[2]
        return self.cluster.space.call(KUBECTL_GPU, *arguments, f"--local-port={port}", KUBECONFIG="/nowhere")

    def kubectl_gpu(self, *arguments, code=0, **env):
        env = {"KUBECONFIG": str(self.cluster.kubeconfig)} | env
        done = self.cluster.space.call(KUBECTL_GPU, *arguments, **env)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def history(self, done=bool, **query):
        """Its entries, once `done` likes them."""

        def entries():
            answer = self.controller.get("/v1/history", "history", params=query)
            if not (answer.is_success and done(answer.json()["entries"])):
                raise OSError(answer.text)
            return answer.json()["entries"]

        return until("the history", entries)

    def exported(self):
        """The records that the controllers have printed."""
        lines = [line for controller in self._controllers for line in controller.logs()]
        return [line for line in lines if line["msg"] == "gpu serial number reading"]

    def everything_said(self):
        logs = [controller.process.log.read_text() for controller in self._controllers]
        objects = self.cluster.kubectl("get", "gpupolicy,events,configmaps,daemonsets", "-A", "-o", "json")
        return json.dumps([logs, objects])


def serials(rig):
    return [card.nvml.get("serial") for card in rig.host.machine.cards]


def of_kind(entries, kind, *keys):
    return [tuple(entry.get(key) for key in keys) for entry in entries if entry["kind"] == kind]


def wait_for_annotation(rig, name, devices):
    wanted = devices and json.dumps({"devices": devices}, separators=(",", ":"))
    until(
        f"{name} to have {wanted}",
        lambda: rig.pod(name)["metadata"].get("annotations", {}).get(ANNOTATION) == wanted,
    )
