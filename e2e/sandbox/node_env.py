"""What a test needs of one node: a host, agents, claims, pods, and a look at the results."""

import json
import re
import signal

from prometheus_client.parser import text_string_to_metric_families

from e2e.sandbox.agent import Agent
from e2e.sandbox.daemon import FORKED
from e2e.sandbox.kubeapi import SLICES, claims, pods
from e2e.sandbox.names import NVIDIA
from e2e.sandbox.nodes import KubeletNode
from e2e.sandbox.waiting import until
from gpuyard.kubeletplugin.storage.atomic import locked

SLEEP_FOREVER = "trap exit TERM; sleep infinity & wait"


def request(device_class=NVIDIA, name="gpu", cel=None, **fields):
    selectors = [{"cel": {"expression": cel}}] if cel else []
    return {"name": name, "exactly": {"deviceClassName": device_class, "selectors": selectors, **fields}}


def samples(text, name, **labels):
    """Its parser would add `_total` to DCGM's counters, so it is shown no types."""
    families = text_string_to_metric_families(re.sub("(?m)^#.*", "", text))
    return [s for f in families for s in f.samples if s.name == name and labels.items() <= s.labels.items()]


class NodeEnv:
    def __init__(self, cluster, node, namespace, simulate):
        self.cluster, self.api, self.node, self.namespace = cluster, cluster.api, node, namespace
        self.state_dir = node.kubelet_root / "plugins/gpuyard.dev"
        self.checkpoint = self.state_dir / "checkpoint.json"
        self.kubeconfig = self._metrics_token = None
        self._simulate, self._agents = simulate, []

    # The host and its agents

    def simulate(self, gpus, **fields):
        self.host = self._simulate(gpus, **fields)
        return self.host

    def launch(self, *flags, **options):
        kubeconfig = options.pop("kubeconfig", self.kubeconfig or self.cluster.agent_kubeconfig)
        options.setdefault("command", [FORKED])
        self.agent = Agent(self.node, self.host.root, kubeconfig, "--rescan-interval=0.5", *flags, **options)
        self._agents.append(self.agent)
        return self.agent

    def start(self, *flags, **options):
        """Launch an agent and wait until it has done all that it does at start."""
        agent = self.launch(*flags, **options)
        if isinstance(self.node, KubeletNode):
            agent.wait_ready()
        else:
            until("the agent to start", lambda: ": starting" not in agent.get("/readyz").text)
        return agent

    def restart(self, *flags, **options):
        self.agent.process.stop(signal.SIGKILL)
        return self.start(*flags, **options)

    def stop_agents(self):
        for agent in self._agents:
            agent.process.stop()
        for agent in self._agents:
            assert not [line for line in agent.logs() if "traceback" in line]

    def wait_until_it_says(self, text, path="/readyz"):
        return until(f"{path} to say {text!r}", lambda: text in (r := self.agent.get(path)).text and r)

    # What they did

    def devices(self):
        return {
            d["name"]: d for item in self.api.slices(self.node.name) for d in item["spec"].get("devices", ())
        }

    def taints(self):
        """The keys and values, of those devices that have any."""
        listed = {name: device["taints"] for name, device in self.devices().items() if "taints" in device}
        return {name: {taint["key"]: taint["value"] for taint in own} for name, own in listed.items()}

    def wait_for_taints(self, wanted):
        until(f"the taints {wanted}", lambda: self.taints() == wanted)

    def metric(self, name, **labels):
        return samples(self.agent.get("/metrics").text, name, **labels)

    def scrape_as_prometheus(self):
        """Returns the metrics with the names of pods, which an anonymous scrape does not get."""
        self._metrics_token = self._metrics_token or self.cluster.token("gpuyard-metrics-reader")
        return self.agent.get("/metrics", headers={"Authorization": f"Bearer {self._metrics_token}"}).text

    def holders(self, **labels):
        return samples(self.scrape_as_prometheus(), "gpuyard_gpu_holder_info", **labels)

    def values(self, name, **labels):
        return [sample.value for sample in self.metric(name, **labels)]

    def set_nvml(self, index, **answers):
        with self.host.change() as machine:
            machine.cards[index].nvml |= answers

    def events(self, reason):
        query = f"involvedObject.name={self.node.name},reason={reason}"
        items = self.api.get("/api/v1/namespaces/kube-system/events", fieldSelector=query)["items"]
        return [item["message"] for item in items]

    def delete_slices(self):
        self.api.delete(SLICES, fieldSelector=f"spec.nodeName={self.node.name}")

    def wait_for_offer(self, names):
        until(f"{names} to be on offer", lambda: sorted(self.devices()) == sorted(names))

    def allocatable(self):
        """The GPU resources of which the Node has any."""
        have = self.api.get(f"/api/v1/nodes/{self.node.name}")["status"]["allocatable"]
        return {name: int(count) for name, count in have.items() if "/" in name and count != "0"}

    def wait_for_allocatable(self, wanted):
        until(f"{wanted} to be allocatable", lambda: self.allocatable() == wanted)

    def set_mode(self, mode):
        self.api.patch(
            f"/api/v1/nodes/{self.node.name}", {"metadata": {"labels": {"gpuyard.dev/mode": mode}}}
        )

    def wait_for_event(self, reason):
        return until(reason, lambda: self.events(reason))[-1]

    def specs(self):
        return [json.loads(path.read_text()) for path in self.node.cdi_dir.glob("gpuyard*.json")]

    def granted(self, answer):
        """The device nodes that a runtime would give for a prepare's answer."""
        assert not answer.error, answer.error
        known = {f"{spec['kind']}={d['name']}": (spec, d) for spec in self.specs() for d in spec["devices"]}
        parts = [part for device in answer.devices for name in device.cdi_device_ids for part in known[name]]
        return {
            node["path"] for part in parts for node in part.get("containerEdits", {}).get("deviceNodes", [])
        }

    def held(self):
        with locked(self.state_dir / "checkpoint.lock", 60):
            return {claim["uid"] for claim in json.loads(self.checkpoint.read_text())["claims"]}

    # Standing in for the scheduler and the kubelet

    def result(self, device, driver=NVIDIA, request="gpu", **fields):
        return {"request": request, "driver": driver, "pool": self.node.name, "device": device, **fields}

    def allocate(self, name, *results, config=None):
        results = [self.result(result) if isinstance(result, str) else result for result in results]
        return self.api.allocate(self.namespace, name, results, config)

    def prepare(self, claim, driver=NVIDIA, agent=None):
        return (agent or self.agent).plugin(driver).prepare(claim)[claim["uid"]]

    def unprepare(self, claim, driver=NVIDIA, agent=None):
        answers = (agent or self.agent).plugin(driver).unprepare(claim)
        assert {uid: answer.error for uid, answer in answers.items()} == {claim["uid"]: ""}

    # Real pods

    def create_pod(self, name, *requests, script=SLEEP_FOREVER, config=(), constraints=(), **container):
        asked = {"requests": list(requests or [request()]), "config": list(config)}
        spec = {"devices": asked | {"constraints": list(constraints)}}
        self.api.create(claims(self.namespace), {"metadata": {"name": name}, "spec": spec})
        container = {"resources": {"claims": [{"name": "gpu"}]}} | container
        self._create_pod(name, script, container, resourceClaims=[{"name": "gpu", "resourceClaimName": name}])

    def create_template_pod(self, name, **fields):
        path = f"/apis/resource.k8s.io/v1/namespaces/{self.namespace}/resourceclaimtemplates"
        self.api.create(
            path, {"metadata": {"name": name}, "spec": {"spec": {"devices": {"requests": [request()]}}}}
        )
        fields["resourceClaims"] = [{"name": "gpu", "resourceClaimTemplateName": name}]
        self._create_pod(name, SLEEP_FOREVER, {"resources": {"claims": [{"name": "gpu"}]}}, **fields)

    def create_plain_pod(self, name, limits, script=SLEEP_FOREVER, **fields):
        """One that asks for extended resources, as pods written for a device plugin do."""
        self._create_pod(name, script, {"resources": {"limits": limits}}, **fields)

    def run_plain_pod(self, name, limits, **options):
        self.create_plain_pod(name, limits, **options)
        self.wait_running(name)

    def _create_pod(self, name, script, container, **fields):
        main = {"name": "main", "image": "busybox:1.37", "command": ["sh", "-c", script]}
        spec = {
            **fields,
            "nodeSelector": {"kubernetes.io/hostname": self.node.name},
            "containers": [main | container],
            "terminationGracePeriodSeconds": 1,
        }
        self.api.create(pods(self.namespace), {"metadata": {"name": name}, "spec": spec})

    def pod(self, name):
        return self.api.get(f"{pods(self.namespace)}/{name}")

    def claim(self, name):
        return self.api.get(f"{claims(self.namespace)}/{name}")

    def wait_unschedulable(self, name):
        until(f"{name} to be refused", lambda: "Unschedulable" in str(self.pod(name)["status"]))

    def allocated(self, name):
        return [result["device"] for result in self.claim(name)["status"]["allocation"]["devices"]["results"]]

    def wait_running(self, name, restarts=0):
        def running():
            statuses = self.pod(name)["status"].get("containerStatuses", [])
            return any("running" in s["state"] and s["restartCount"] >= restarts for s in statuses)

        try:
            until(f"{name} to run", running)
        except TimeoutError as error:
            path, query = f"/api/v1/namespaces/{self.namespace}/events", f"involvedObject.name={name}"
            said = [item["message"] for item in self.api.get(path, fieldSelector=query)["items"]]
            raise TimeoutError(f"{error}; its Events: {said}") from None

    def run_pod(self, name, *requests, **options):
        self.create_pod(name, *requests, **options)
        self.wait_running(name)

    def hurry(self, name):
        """After a failed prepare the kubelet waits over a minute, unless the pod changes."""
        self.api.patch(f"{pods(self.namespace)}/{name}", {"metadata": {"labels": {"try": "again"}}})

    def delete_pod(self, name):
        self.api.delete(path := f"{pods(self.namespace)}/{name}")
        until(f"{name} to end", lambda: not self.api.exists(path))

    def shell(self, name, script):
        return self.cluster.kubectl("exec", f"--namespace={self.namespace}", name, "--", "sh", "-c", script)

    def gpu_nodes(self, name):
        """Those that belong to one GPU."""
        return self.shell(name, "cd /dev; ls -d nvidia[0-9]* dri/card* 2>/dev/null; true").split()
