"""`NodeEnv`: one node of the sandbox, with its simulated GPUs, its agents and the pods that run on it."""

import json
import signal
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import httpx
from prometheus_client.samples import Sample

from e2e.sandbox.agent import Agent
from e2e.sandbox.cluster import Cluster
from e2e.sandbox.daemon import FORKED
from e2e.sandbox.hosts import HostFactory, host_factory
from e2e.sandbox.kubeapi import EVENTS, PHYSICAL_GPUS, SLICES, claim_templates, claims, pods
from e2e.sandbox.manifests import SLEEP_FOREVER, request
from e2e.sandbox.metrics import parse_samples
from e2e.sandbox.names import GPU, NVIDIA, SLOTS
from e2e.sandbox.nodes import KubeletNode, Node
from e2e.sandbox.waiting import NotYet, until, until_equal
from gpuyard.api.json_types import Json
from gpuyard.api.kubelet.dra_pb2 import NodePrepareResourceResponse
from gpuyard.kubeletplugin.storage.atomic import locked
from gpuyard.simulator.host import SimulatedHost
from gpuyard.simulator.partitions import read_mig

DEVICES_ANNOTATION = "dgxc.nvidia.com/devices"


class NodeEnv:
    """What a test does on one node and observes of it. Its pods and claims are in `namespace`."""

    host: SimulatedHost
    """The node's simulated hardware, which `simulate` creates."""
    agent: Agent
    """The agent that was launched last."""
    token: str
    """The agents' token, once `bind_token_to_node` has been called."""

    def __init__(
        self,
        cluster: Cluster,
        sandbox: Node,
        namespace: str = "default",
        create_host: HostFactory | None = None,
    ) -> None:
        self.cluster = cluster
        self.api = cluster.api
        self.sandbox = sandbox
        """The node's folders and, on a real node, its kubelet and containerd."""
        self.name = sandbox.name
        self.path = f"/api/v1/nodes/{sandbox.name}"
        self.namespace = namespace
        self.state_dir = sandbox.kubelet_root / "plugins/gpuyard.dev"
        self.kubeconfig: Path | None = None
        """The agents' kubeconfig. With None they use the cluster's, whose token is bound to no node."""
        self.agents: list[Agent] = []
        self._create_host = create_host or host_factory(sandbox.folder)
        self._metrics_token: str | None = None

    @property
    def checkpoint(self) -> Path:
        return self.state_dir / "checkpoint.json"

    # The simulated hardware

    def simulate(self, gpus: str, **fields: Any) -> SimulatedHost:
        self.host = self._create_host(gpus, **fields)
        return self.host

    def set_card(self, index: int, **fields: Any) -> None:
        with self.host.change() as machine:
            vars(machine.cards[index]).update(fields)

    def set_nvml(self, index: int, **answers: Any) -> None:
        with self.host.change() as machine:
            machine.cards[index].nvml |= answers

    def unset_nvml(self, index: int, key: str) -> None:
        with self.host.change() as machine:
            del machine.cards[index].nvml[key]

    def remove_driver(self) -> None:
        """Remove NVIDIA's driver from the host, and unbind its GPUs."""
        with self.host.change() as machine:
            machine.driver_root = None
            for card in machine.cards:
                if card.driver == "nvidia":
                    card.driver = None

    def serials(self) -> list[Any]:
        return [card.nvml.get("serial") for card in self.host.machine.cards]

    def kernel_drivers(self) -> list[str | None]:
        return [card.driver for card in self.host.machine.cards]

    def mig_instances(self, index: int = 0) -> list[tuple[int, ...]]:
        """Return the profile ID and the start of each GPU instance, as the simulated driver has them."""
        state = read_mig(self.host.root, SLOTS[index])
        instances = [value for key, value in state.items() if key.startswith("gi.")]
        return sorted(tuple(map(int, instance.split())) for instance in instances)

    # The agents

    def bind_token_to_node(self) -> None:
        """Give the agents a token that is bound to this Node, as the chart's admission policy demands."""
        self.token = self.cluster.node_token(self.name)
        self.kubeconfig = self.cluster.write_kubeconfig(f"agent-{self.name}", self.token)

    def launch_agent(self, *flags: str, **options: Any) -> Agent:
        """Start an agent process, without waiting for it."""
        if "kubeconfig" in options:
            kubeconfig = options.pop("kubeconfig")
        else:
            kubeconfig = self.kubeconfig or self.cluster.agent_kubeconfig
        options.setdefault("command", [FORKED])
        flags = ("--rescan-interval=0.5", *flags)
        self.agent = Agent(self.sandbox, self.host.root, kubeconfig, *flags, **options)
        self.agents.append(self.agent)
        return self.agent

    def start_agent(self, *flags: str, **options: Any) -> Agent:
        """Start an agent process, and wait until it has finished starting."""
        agent = self.launch_agent(*flags, **options)
        if isinstance(self.sandbox, KubeletNode):
            agent.wait_ready()
        else:  # With no kubelet to register with, it never becomes ready.
            until("the agent to start", lambda: ": starting" not in agent.get("/readyz").text)
        return agent

    def restart_agent(self, *flags: str, **options: Any) -> Agent:
        """Kill the agent with SIGKILL, and start another."""
        self.agent.process.stop(signal.SIGKILL)
        return self.start_agent(*flags, **options)

    def stop_agents(self) -> None:
        """Stop every agent, and fail if any has logged a traceback."""
        for agent in self.agents:
            agent.process.stop()
        for agent in self.agents:
            assert not agent.tracebacks(), agent.tracebacks()[0]

    def wait_for_response(self, text: str, path: str = "/readyz") -> httpx.Response:
        """Wait until the agent's HTTP response at `path` contains `text`."""

        def response() -> httpx.Response:
            found = self.agent.get(path)
            if text not in found.text:
                raise NotYet(found.text[:2000])
            return found

        return until(f"{path} to say {text!r}", response)

    # The agent's metrics

    def metric_samples(self, name: str, **labels: str) -> list[Sample]:
        return parse_samples(self.agent.get("/metrics").text, name, **labels)

    def metric_values(self, name: str, **labels: str) -> list[float]:
        return [sample.value for sample in self.metric_samples(name, **labels)]

    def scrape_as_prometheus(self) -> str:
        """Return the metrics with the names of pods, which an anonymous scrape does not get."""
        if not self._metrics_token:
            self._metrics_token = self.cluster.token("gpuyard-metrics-reader")
        return self.agent.get("/metrics", headers={"Authorization": f"Bearer {self._metrics_token}"}).text

    def consumer_samples(self, **labels: str) -> list[Sample]:
        return parse_samples(self.scrape_as_prometheus(), "gpuyard_gpu_holder_info", **labels)

    # The node's ResourceSlices

    def devices(self) -> dict[str, Json]:
        """Return the advertised devices by name."""
        specs = [item["spec"] for item in self.api.slices(self.name)]
        return {device["name"]: device for spec in specs for device in spec.get("devices", ())}

    def wait_for_devices(self, names: Sequence[str]) -> None:
        """Wait until exactly these devices are advertised."""
        until_equal(lambda: sorted(self.devices()), sorted(names))

    def device_uuids(self) -> dict[str, str]:
        return {name: device["attributes"]["uuid"]["string"] for name, device in self.devices().items()}

    def device_taints(self) -> dict[str, dict[str, str]]:
        """Return the keys and values of the taints, for each device that has any."""
        return {
            name: {taint["key"]: taint["value"] for taint in device["taints"]}
            for name, device in self.devices().items()
            if "taints" in device
        }

    def wait_for_device_taints(self, wanted: dict[str, dict[str, str]]) -> None:
        until_equal(self.device_taints, wanted)

    def delete_slices(self) -> None:
        self.api.delete(SLICES, fieldSelector=f"spec.nodeName={self.name}")

    # The Node object and its Events

    def labels(self) -> dict[str, str]:
        return dict(self.api.get(self.path)["metadata"].get("labels", {}))

    def set_labels(self, labels: Mapping[str, str | None]) -> None:
        """A value of None removes the label."""
        self.api.patch(self.path, {"metadata": {"labels": labels}})

    def set_mode(self, mode: str | None) -> None:
        self.set_labels({"gpuyard.dev/mode": mode})

    def wait_for_labels(self, wanted: Mapping[str, str | None]) -> dict[str, str]:
        """Wait for these labels, where None means absent, and return all of the Node's labels."""
        labels: dict[str, str] = {}

        def current() -> dict[str, str | None]:
            nonlocal labels
            labels = self.labels()
            return {key: labels.get(key) for key in wanted}

        until_equal(current, dict(wanted))
        return labels

    def allocatable(self) -> dict[str, int]:
        """Return the extended resources of which the Node has any."""
        resources = self.api.get(self.path)["status"]["allocatable"]
        return {name: int(amount) for name, amount in resources.items() if "/" in name and amount != "0"}

    def wait_for_allocatable(self, wanted: dict[str, int]) -> None:
        until_equal(self.allocatable, wanted)

    def set_unschedulable(self, unschedulable: bool | None) -> None:
        self.api.patch(self.path, {"spec": {"unschedulable": unschedulable}})

    def is_cordoned(self) -> bool:
        return bool(self.api.get(self.path)["spec"].get("unschedulable"))

    def taint_keys(self) -> list[str]:
        """Return the keys of the Node's taints, apart from those that Kubernetes itself sets."""
        taints = self.api.get(self.path)["spec"].get("taints", ())
        return [taint["key"] for taint in taints if "kubernetes.io/" not in taint["key"]]

    def is_in_service(self) -> bool:
        """Say whether the Node is neither cordoned nor tainted."""
        return not self.is_cordoned() and not self.taint_keys()

    def wait_for_condition(self, condition_type: str, reason: str, saying: str = "") -> Json:
        """Wait until that condition of the Node has `reason`, and `saying` in its message."""

        def condition() -> Json:
            conditions = self.api.get(self.path)["status"]["conditions"]
            found: Json = next((item for item in conditions if item["type"] == condition_type), {})
            if found.get("reason") != reason or saying not in found["message"]:
                raise NotYet(found)
            return found

        return until(f"{condition_type} to be {reason}, saying {saying!r}", condition)

    def events(self, reason: str) -> list[str]:
        """Return the messages of the Node's Events with that reason."""
        selector = f"involvedObject.name={self.name},reason={reason}"
        return [event["message"] for event in self.api.get(EVENTS, fieldSelector=selector)["items"]]

    def wait_for_event(self, reason: str) -> str:
        return until(f"an Event {reason}", lambda: self.events(reason))[-1]

    # The node's PhysicalGPUs

    def physical_gpus(self) -> list[Json]:
        selector = f"status.nodeInfo.nodeName={self.name}"
        return list(self.api.get(PHYSICAL_GPUS, fieldSelector=selector)["items"])

    def label_physical_gpu(self, index: int, labels: Mapping[str, str | None]) -> None:
        path = f"{PHYSICAL_GPUS}/{self.name}-{GPU[index].removeprefix('gpu-')}"
        until("its PhysicalGPU", lambda: self.api.patch(path, {"metadata": {"labels": labels}}))

    def wait_for_phases(self, *wanted: str) -> list[Json]:
        """Wait until the PhysicalGPUs have these phases, in the order of their slots. Return the statuses."""
        return self._wait_for_status_field("phase", wanted)

    def wait_for_management_states(self, *wanted: str) -> list[Json]:
        return self._wait_for_status_field("managementState", wanted)

    def _wait_for_status_field(self, field: str, wanted: tuple[str, ...]) -> list[Json]:
        def statuses() -> list[Json]:
            found = [item["status"] for item in self.physical_gpus()]
            values = tuple((status | status["driverBinding"]).get(field) for status in found)
            if values != wanted:
                raise NotYet(values)
            return found

        return until(f"{field} to be {wanted}", statuses)

    # Calls that the scheduler and the kubelet would make, and what the agent stores for them

    def allocation_result(
        self, device: str, driver: str = NVIDIA, request: str = "gpu", **fields: Any
    ) -> Json:
        return {"request": request, "driver": driver, "pool": self.name, "device": device, **fields}

    def allocate(self, name: str, *results: str | Json, config: list[Json] | None = None) -> Json:
        """Create a claim that is allocated these devices, and return its metadata."""
        listed = [self.allocation_result(item) if isinstance(item, str) else item for item in results]
        return self.api.allocate(self.namespace, name, listed, config)

    def prepare(
        self, claim: Json, driver: str = NVIDIA, agent: Agent | None = None
    ) -> NodePrepareResourceResponse:
        return (agent or self.agent).plugin(driver).prepare(claim)[claim["uid"]]

    def unprepare(self, claim: Json, driver: str = NVIDIA, agent: Agent | None = None) -> None:
        answers = (agent or self.agent).plugin(driver).unprepare(claim)
        errors = {uid: answer.error for uid, answer in answers.items()}
        assert errors == {claim["uid"]: ""}, errors

    def prepared_claims(self) -> set[str]:
        """Return the UIDs of the claims in the agent's checkpoint."""
        with locked(self.state_dir / "checkpoint.lock", 60):
            return {claim["uid"] for claim in json.loads(self.checkpoint.read_text())["claims"]}

    def cdi_specs(self) -> list[Json]:
        return [json.loads(path.read_text()) for path in self.sandbox.cdi_dir.glob("gpuyard*.json")]

    def granted_device_nodes(self, answer: NodePrepareResourceResponse) -> set[str]:
        """Return the device nodes that a container runtime would give for this answer to a prepare."""
        assert not answer.error, answer.error
        edits_by_id = {
            f"{spec['kind']}={device['name']}": [part.get("containerEdits", {}) for part in (spec, device)]
            for spec in self.cdi_specs()
            for device in spec["devices"]
        }
        paths: set[str] = set()
        for prepared in answer.devices:
            for cdi_id in prepared.cdi_device_ids:
                for edits in edits_by_id[cdi_id]:
                    paths.update(device_node["path"] for device_node in edits.get("deviceNodes", ()))
        return paths

    # Pods, which need a real kubelet

    def create_pod(
        self,
        name: str,
        *requests: Json,
        script: str = SLEEP_FOREVER,
        config: Sequence[Json] = (),
        constraints: Sequence[Json] = (),
        **container: Any,
    ) -> None:
        """Create a pod, and a claim of the same name. With no `requests` it asks for one NVIDIA GPU."""
        devices = {"requests": requests or [request()], "config": config, "constraints": constraints}
        self.api.create(claims(self.namespace), {"metadata": {"name": name}, "spec": {"devices": devices}})
        container = {"resources": {"claims": [{"name": "gpu"}]}} | container
        reference = {"name": "gpu", "resourceClaimName": name}
        self.create_custom_pod(name, script, container, resourceClaims=[reference])

    def create_pod_with_template(self, name: str, **fields: Any) -> None:
        """Create a pod whose claim comes from a ResourceClaimTemplate."""
        template = {"metadata": {"name": name}, "spec": {"spec": {"devices": {"requests": [request()]}}}}
        self.api.create(claim_templates(self.namespace), template)
        fields["resourceClaims"] = [{"name": "gpu", "resourceClaimTemplateName": name}]
        self.create_custom_pod(name, SLEEP_FOREVER, {"resources": {"claims": [{"name": "gpu"}]}}, **fields)

    def create_pod_with_limits(
        self, name: str, limits: Mapping[str, int], script: str = SLEEP_FOREVER, **fields: Any
    ) -> None:
        """Create a pod that asks for extended resources, as pods written for a device plugin do."""
        self.create_custom_pod(name, script, {"resources": {"limits": limits}}, **fields)

    def create_custom_pod(self, name: str, script: str, container: Json, **fields: Any) -> None:
        main = {"name": "main", "image": "busybox:1.37", "command": ["sh", "-c", script]}
        spec = {
            **fields,
            "nodeSelector": {"kubernetes.io/hostname": self.name},
            "containers": [main | container],
            "terminationGracePeriodSeconds": 1,
        }
        self.api.create(pods(self.namespace), {"metadata": {"name": name}, "spec": spec})

    def run_pod(self, name: str, *requests: Json, **options: Any) -> None:
        self.create_pod(name, *requests, **options)
        self.wait_running(name)

    def run_pod_with_limits(self, name: str, limits: Mapping[str, int], **options: Any) -> None:
        self.create_pod_with_limits(name, limits, **options)
        self.wait_running(name)

    def delete_pod(self, name: str) -> None:
        path = f"{pods(self.namespace)}/{name}"
        self.api.delete(path)
        until(f"{name} to end", lambda: not self.api.exists(path))

    def pod(self, name: str) -> Json:
        return self.api.get(f"{pods(self.namespace)}/{name}")

    def claim(self, name: str) -> Json:
        return self.api.get(f"{claims(self.namespace)}/{name}")

    def allocated_devices(self, claim_name: str) -> list[str]:
        results = self.claim(claim_name)["status"]["allocation"]["devices"]["results"]
        return [result["device"] for result in results]

    def wait_unschedulable(self, name: str) -> None:
        until(f"{name} to be unschedulable", lambda: "Unschedulable" in str(self.pod(name)["status"]))

    def wait_running(self, name: str, restarts: int = 0) -> None:
        """Wait until a container of the pod runs, after at least that many restarts."""

        def is_running() -> bool:
            statuses = self.pod(name)["status"].get("containerStatuses", [])
            return any("running" in item["state"] and item["restartCount"] >= restarts for item in statuses)

        try:
            until(f"{name} to run", is_running)
        except TimeoutError as error:
            path = f"/api/v1/namespaces/{self.namespace}/events"
            events = self.api.get(path, fieldSelector=f"involvedObject.name={name}")["items"]
            raise TimeoutError(f"{error}; its Events: {[event['message'] for event in events]}") from None

    def wait_running_with_retries(self, name: str) -> None:
        """Wait for a pod whose first prepare may fail, because the last claim is not yet unprepared.

        After a failed prepare the kubelet waits over a minute unless the pod changes, so this changes it.
        """
        tries = count()

        def is_running() -> bool:
            labels = {"try": str(next(tries))}
            pod = self.api.patch(f"{pods(self.namespace)}/{name}", {"metadata": {"labels": labels}})
            return bool(pod["status"]["phase"] == "Running")

        until(f"{name} to run", is_running)

    def wait_for_devices_annotation(self, name: str, devices: Json | None) -> None:
        """Wait until the pod's annotation lists `devices`. With None, wait until it has no annotation."""
        wanted = json.dumps({"devices": devices}, separators=(",", ":")) if devices else None
        until_equal(lambda: self.pod(name)["metadata"].get("annotations", {}).get(DEVICES_ANNOTATION), wanted)

    def shell(self, name: str, script: str) -> str:
        """Run `script` in the pod, and return its output."""
        return self.cluster.kubectl("exec", f"--namespace={self.namespace}", name, "--", "sh", "-c", script)

    def gpu_device_nodes(self, name: str) -> list[str]:
        """Return the pod's device nodes that each belong to one GPU, such as nvidia0 and dri/card1."""
        return self.shell(name, "cd /dev; ls -d nvidia[0-9]* dri/card* 2>/dev/null; true").split()
