"""An engineer at a terminal, whose commands and their output are noted."""

import shlex
from contextlib import ExitStack

import yaml

from e2e.sandbox.daemon import KUBECTL_GPU
from e2e.sandbox.kubeapi import claims, pods
from e2e.sandbox.node_env import SLEEP_FOREVER, request
from e2e.sandbox.waiting import until
from e2e.suites.maintenance.images import VALIDATOR
from e2e.suites.maintenance.yard import HOST_ROOT, Yard
from gpuyard.simulator import models
from gpuyard.simulator.host import SimulatedHost

SLOWLY = ("--rescan-interval=1", "--check-interval=1")
_ROLES = {"on-call": ("gpuyard-on-call", "gpuyard-maintainer"), "tenant": ("gpuyard-tenant",)}


class Shift(Yard):
    def __init__(self, cluster, folder):
        def simulate(gpus):
            return SimulatedHost.create(folder / gpus.replace(":", "-"), models.machine(gpus, seed=gpus))

        super().__init__(cluster, simulate, folder)
        self.folder, self.sections, self._users = folder, [], {"admin": cluster.kubeconfig}

    def __exit__(self, *_):
        """The cluster goes too, so nothing is tidied."""
        try:
            for rig in self._rigs:
                rig.stop_agents()
            assert "traceback" not in self.cluster.kubectl(
                "logs", "-ngpuyard", "deployment/gpuyard-controller"
            )
        finally:
            ExitStack.__exit__(self, None, None, None)

    def install(self):
        """The controller is the chart's. The agents are processes, so no node is selected for theirs."""
        values = {
            "agent": {"hostRoot": HOST_ROOT},
            "controller": {"nodeSelector": {"kubernetes.io/hostname": "node-0"}},
            "policy": {"spec": {"nodeSelector": {"no": "node"}, "validation": {"image": VALIDATOR}}},
        }
        (file := self.folder / "values.yaml").write_text(yaml.safe_dump(values))
        said = self.cluster.install_chart(f"--values={file}")
        self.note("helm install gpuyard charts/gpuyard -n gpuyard --create-namespace -f values.yaml", said)
        self.kubectl("kubectl wait --for=condition=Ready gpupolicy/default --timeout=5m")

    def hire(self):
        """Each has the chart's roles and no more. The tenant may also view its own namespace."""
        for name, roles in _ROLES.items():
            self.cluster.kubectl("create", "serviceaccount", name, "--namespace=gpuyard")
            subject = f"--serviceaccount=gpuyard:{name}"
            for role in roles:
                self.cluster.kubectl("create", "clusterrolebinding", role, f"--clusterrole={role}", subject)
            self._users[name] = self.cluster.write_kubeconfig(name, self.cluster.token(name))
        reader = "--role=gpuyard-history-reader", "--serviceaccount=gpuyard:on-call"
        self.cluster.kubectl("create", "rolebinding", "history", "--namespace=gpuyard", *reader)
        self.cluster.kubectl(
            "create", "rolebinding", "view", "--namespace=vision", "--clusterrole=view", subject
        )

    def run(self, line, code=0, user="on-call", once=lambda _: True, note=True):
        """It is run again until `once` likes its output, as a person would."""
        _, _, *arguments = shlex.split(line)
        env = {"KUBECONFIG": str(self._users[user])}

        def attempt():
            done = self.cluster.space.call(KUBECTL_GPU, *arguments, **env)
            assert "Traceback" not in done.stderr, done.stderr
            if done.returncode != code or not once(done.stderr + done.stdout):
                raise OSError(f"{done.returncode}: {done.stderr}{done.stdout}")
            return [done.stderr + done.stdout]

        (said,) = until(line, attempt, longest_pause=2)
        if note:
            self.note(line, said)
        return said

    def note(self, line, said):
        self.sections[-1][1].append((line, said.rstrip()))

    def kubectl(self, line):
        self.note(line, said := self.cluster.kubectl(*shlex.split(line)[1:]))
        return said

    def apply(self, file, kind, name, spec):
        body = {"apiVersion": "gpuyard.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec}
        self.note(
            f"cat {file}", text := yaml.safe_dump(body, sort_keys=False, default_flow_style=None, width=200)
        )
        self.note(f"kubectl apply -f {file}", self.cluster.kubectl("apply", "--filename=-", input=text))

    def submit(self, pod, count, device_class="h100.class.gpuyard.dev"):
        namespace, name = pod.split("/")
        spec = {"devices": {"requests": [request(device_class, count=count)]}}
        self.api.create(claims(namespace), {"metadata": {"name": name}, "spec": spec})
        main = {"name": "main", "image": "busybox:1.37", "command": ["sh", "-c", SLEEP_FOREVER]}
        spec = {
            "containers": [main | {"resources": {"claims": [{"name": "gpu"}]}}],
            "resourceClaims": [{"name": "gpu", "resourceClaimName": name}],
        }
        self.api.create(pods(namespace), {"metadata": {"name": name, "labels": {"app": name}}, "spec": spec})

    def is_running(self, pod):
        """And has never been restarted."""
        namespace, name = pod.split("/")
        statuses = self.api.get(f"{pods(namespace)}/{name}")["status"].get("containerStatuses", ())
        return any("running" in own["state"] and not own["restartCount"] for own in statuses)

    def wait_running(self, pod):
        until(f"{pod} to run", lambda: self.is_running(pod))
