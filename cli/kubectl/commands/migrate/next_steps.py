"""Works out what is left of this cluster's migration: its nodes, its driver, and the operator's removal.

The order follows from what NVIDIA's pods do when they stop. The driver's pod stops Fabric Manager and unloads
the kernel module, and the toolkit's pod takes its handlers and its CDI setting out of the container runtime.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.maintenance import DRIVER_LABEL, HANDED_OVER, AgentMaintenanceMode, maintenance_mode_label
from gpuyard.api.modes import MODE_LABEL, Mode, labelled_mode
from gpuyard.api.names import DOMAIN
from gpuyard.cli.kubectl.commands.migrate.cluster_facts import ClusterFacts
from gpuyard.cli.kubectl.shared.cluster import list_required
from gpuyard.cli.kubectl.shared.output import CommandResult, counted, join_names
from gpuyard.cli.kubectl.shared.runtime_classes import RuntimeClasses, read_runtime_classes
from gpuyard.cli.kubectl.shared.unserved_resources import policy_in_force
from gpuyard.domain.driver_upgrade import DriverPool
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import CLUSTER_POLICY, GPU_DRIVER, GPU_OPERATOR_POLICY, NODE
from gpuyard.kube.objects import DaemonSet, GenericObject, Node
from gpuyard.kube.pods import namespaced_name
from gpuyard.kube.scheduling import selects_node
from gpuyard.vendors.maintenance_lookup import driver_provider
from gpuyard.vendors.stack_components import Role

_HELM_RELEASE = "meta.helm.sh/release-name"
_HELM_NAMESPACE = "meta.helm.sh/release-namespace"
_NFD_LABEL_PREFIX = "feature.node.kubernetes.io/"


@dataclass(frozen=True)
class NextStep:
    name: str
    """Identifies the step for programs."""
    text: str
    commands: Sequence[str] = ()


@dataclass(frozen=True)
class Advisor:
    """No method does I/O."""

    cluster: ClusterFacts
    runtime: RuntimeClasses
    """This also has all of the nodes, and the policy."""
    pools: Sequence[DriverPool] = ()
    operator_policies: Sequence[GenericObject] = ()

    def steps(self) -> list[NextStep]:
        steps = [*self._move_nodes(), *self._hand_over_driver()]
        if self.cluster.has_operator:
            steps += [*self._keep_cdi(), *self._keep_nfd(), self._remove_operator(), *self._replace_pods()]
        return [*steps, *self._remove_plugins(), *self._tidy_up()]

    def _move_nodes(self) -> Iterator[NextStep]:
        if left := [
            _name(node) for node in self.runtime.nodes if self.cluster.is_served_by_other_stack(node)
        ]:
            text = (
                f"Move the {counted(len(left), 'node')} that another stack still serves: {join_names(left)}."
            )
            yield NextStep("nodes", text, [f"kubectl gpu migrate start {min(left)}"])

    def _nodes_with_operators_driver(self) -> list[Node]:
        drivers = [item.item for item in self.cluster.installed(Role.DRIVER) if item.recognized.switch_label]
        return [node for node in self.runtime.nodes if any(_selects(driver, node) for driver in drivers)]

    def _hand_over_driver(self) -> Iterator[NextStep]:
        nodes = self._nodes_with_operators_driver()
        if not nodes:
            return
        provider = driver_provider()
        handed_over = {provider.deploy_label: HANDED_OVER}
        selectors = [pool.spec.node_selector.items() for pool in self.pools]
        if uncovered := [
            _name(node)
            for node in nodes
            if not any(selector <= (_labels(node) | handed_over).items() for selector in selectors)
        ]:
            text = (
                f"Create a GPUDriver for {join_names(uncovered)}. `kubectl gpu import` prints one with the "
                "operator's image and version, which stays off a node until that is handed over."
            )
            yield NextStep("gpudriver", text, ["kubectl gpu import"])
        name = min(map(_name, nodes))
        release = maintenance_mode_label(provider.vendor)
        driver_label = DRIVER_LABEL.replace(".", r"\.")
        wait = "kubectl wait --timeout=30m"
        # The node's other GPUs keep their driver, and would make the first wait endless.
        gpus = f"pgpu -l {DOMAIN}/vendor={provider.vendor} --field-selector=status.nodeInfo.nodeName={name}"
        text = (
            f"Hand the driver over on {counted(len(nodes), 'node')}, one after another: "
            f"{join_names(map(_name, nodes))}. This reloads the driver, so each is drained first. "
            "Do not skip it: removing the operator stops its driver under the running pods. "
            "If the second wait does not end, the old module is still in use, and the node needs a reboot."
        )
        yield NextStep(
            "driver",
            text,
            [
                f"kubectl drain {name} --ignore-daemonsets",
                # The agent keeps the driver open, and the operator's pod could not unload it.
                f"kubectl label node {name} {release}={AgentMaintenanceMode.RELEASED}",
                f"{wait} {gpus} --for=condition=DriverReady=false",
                f"kubectl label node {name} --overwrite {provider.deploy_label}={HANDED_OVER}",
                f"{wait} node {name} --for=jsonpath='{{.metadata.labels.{driver_label}}}'",
                f"kubectl label node {name} {release}-",
                f"{wait} {gpus} --for=condition=DriverReady",
                f"kubectl uncordon {name}",
            ],
        )

    def _keep_cdi(self) -> Iterator[NextStep]:
        if names := [_name(node) for node in self.runtime.nodes if self.runtime.loses_cdi(node)]:
            text = (
                "Set `runtime.configure: [containerd]` in gpuyard's policy. Only the operator's toolkit "
                f"turns CDI on in the containerd of {join_names(names)}. Without it, no new pod gets a GPU."
            )
            yield NextStep("cdi", text)

    def _release(self) -> tuple[str, str] | None:
        """Return the name and the namespace of the operator's Helm release."""
        return next(filter(None, map(_helm_release, self.operator_policies)), None)

    def _keep_nfd(self) -> Iterator[NextStep]:
        release = self._release()
        others = self.cluster.other_daemon_sets
        in_release = [item for item in others if release and _helm_release(item) == release]
        if not any("node-feature-discovery" in item["metadata"]["name"] for item in in_release):
            return
        spec = self.runtime.spec
        selectors = [spec.node_selector, *(pool.spec.node_selector for pool in self.pools)]
        is_needed = spec.use_nfd_labeling or any(
            key.startswith(_NFD_LABEL_PREFIX) for selector in selectors for key in selector
        )
        text = (
            "Node Feature Discovery is part of the operator's release. It goes with the operator, and "
            f"takes the labels {_NFD_LABEL_PREFIX}* with it. "
        )
        if is_needed:
            text += (
                "gpuyard selects nodes by such labels, so first turn `useNFDLabeling` off, and take them out "
                "of the node selectors of the policy and the GPUDrivers. "
            )
        else:
            text += "gpuyard does not need them. "
        yield NextStep(
            "nfd", f"{text}If anything else does, install Node Feature Discovery by itself afterwards."
        )

    def _remove_operator(self) -> NextStep:
        text = "Remove the operator only once any steps above are done. "
        text += "`doctor` first names the pods that rely on its toolkit."
        if not self._nodes_with_operators_driver():
            text += " The operator runs the driver on no node, so no driver is unloaded."
        if any(map(self.runtime.runs_operators_toolkit, self.runtime.nodes)):
            text += " The toolkit restarts the container runtime as it stops. Containers keep running."
        selecting = self.cluster.daemon_sets_selecting_on_gpu_labels()
        if selecting and self.cluster.installed(Role.FEATURE_DISCOVERY):
            text += (
                " Feature discovery's labels go for a moment, which can restart the pods of the DaemonSets "
                f"that select on them: {join_names(selecting)}."
            )
        commands = ["kubectl gpu doctor"]
        if release := self._release():
            commands.append(f"helm uninstall {release[0]} --namespace {release[1]}")
        else:
            text += " Delete its ClusterPolicy and any NVIDIADrivers, and uninstall it as it was installed."
        return NextStep("operator", text, commands)

    def _replace_pods(self) -> Iterator[NextStep]:
        runtime = self.runtime
        lost = [
            name for name in runtime.classes if any(runtime.loses_handler(name, n) for n in runtime.nodes)
        ]
        if not lost:
            return
        text = (
            f"Replace the pods that have the RuntimeClass {join_names(lost)} when it suits you. They keep "
            "running, but their containers cannot restart without the toolkit's handler."
        )
        with_toolkit = list(filter(runtime.runs_operators_toolkit, runtime.nodes))
        verdicts = {name: runtime.after_removal(name, with_toolkit[0]) for name in sorted(lost)}
        for name, verdict in verdicts.items():
            if not verdict.starts:
                text += f" No new pod with {name} would start: {verdict.explanation}."
        yield NextStep("runtimeClass", text)

    def _remove_plugins(self) -> Iterator[NextStep]:
        clashing = (item for item in self.cluster.stack if item.recognized.clashes)
        if names := [namespaced_name(item.item) for item in clashing if not item.recognized.switch_label]:
            text = f"Uninstall what no operator runs, once every node has moved: {join_names(names)}."
            yield NextStep("plugins", text)

    def _tidy_up(self) -> Iterator[NextStep]:
        deploy_label = driver_provider().deploy_label
        pools = [pool.name for pool in self.pools if pool.spec.node_selector.get(deploy_label) == HANDED_OVER]
        if pools:
            pointer = f"/spec/nodeSelector/{deploy_label.replace('/', '~1')}"
            patch = f"""--type=json --patch='[{{"op": "remove", "path": "{pointer}"}}]'"""
            commands = [f"kubectl patch gpudriver {name} {patch}" for name in pools]
            yield NextStep("newNodes", "With the operator gone, let new nodes get the driver too.", commands)
        modes = {labelled_mode(_labels(node)) for node in self.runtime.nodes} - {None, Mode.NONE}
        if self.cluster.policy_mode is Mode.NONE and modes:
            text = (
                f"Set `resourceRegistration: {min(map(str, modes))}` in gpuyard's policy. Until then, "
                f"a new node is only observed unless it has the label {MODE_LABEL}."
            )
            yield NextStep("mode", text)
        if self.cluster.stack:
            yield NextStep("doctor", "Check that nothing of the other stack is left.", ["kubectl gpu doctor"])


async def read_next_steps(
    client: Client, cluster: ClusterFacts, all_nodes: Sequence[Node] | None = None
) -> CommandResult:
    policy = policy_in_force(await list_required(client, CLUSTER_POLICY))
    spec = PolicySpec.model_validate(policy["spec"] if policy else {"resourceRegistration": Mode.NONE})
    nodes = all_nodes or await list_required(client, NODE)
    advisor = Advisor(
        cluster,
        await read_runtime_classes(client, spec, nodes),
        [DriverPool.from_object(item) for item in await list_required(client, GPU_DRIVER)],
        await client.list_or_none(GPU_OPERATOR_POLICY.path()) or (),
    )
    steps = advisor.steps()
    lines = ["Next steps:" if steps else "No other GPU stack is installed, so no step is left."]
    for number, step in enumerate(steps, 1):
        lines += [f"{number}. {step.text}", *(f"     {command}" for command in step.commands)]
    entries = [{"name": step.name, "text": step.text, "commands": list(step.commands)} for step in steps]
    return CommandResult({"nextSteps": entries}, lines)


def _helm_release(item: GenericObject | DaemonSet) -> tuple[str, str] | None:
    annotations = item["metadata"].get("annotations", {})
    name, namespace = annotations.get(_HELM_RELEASE), annotations.get(_HELM_NAMESPACE)
    return (name, namespace) if name and namespace else None


def _selects(daemon_set: DaemonSet, node: Node) -> bool:
    return selects_node(daemon_set["spec"]["template"]["spec"], _name(node), _labels(node))


def _name(node: Node) -> str:
    return node["metadata"]["name"]


def _labels(node: Node) -> dict[str, str]:
    return node["metadata"].get("labels", {})
