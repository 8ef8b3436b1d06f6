"""Lists what a pod depends on, each with the nodes that provide it before the move and after it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial

from gpuyard.allocator.device import is_extended_resource
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.modes import Mode
from gpuyard.cli.kubectl.commands.migrate.offer import is_discovered_label, is_gpu_resource, serving_class
from gpuyard.cli.kubectl.commands.migrate.planning.cluster_view import Nodes
from gpuyard.cli.kubectl.commands.migrate.planning.forecast import Forecast
from gpuyard.cli.kubectl.commands.migrate.planning.pod_needs import PodNeeds
from gpuyard.kube.objects import ResourceClaimSpec
from gpuyard.vendors.maintenance_lookup import toolkit_provider
from gpuyard.vendors.registry import vendor_profiles, vendor_settings

_NFD_PREFIX = "feature.node.kubernetes.io/"
_EDIT_CLAIM = "edit the claim, or leave these nodes with the vendor's DRA driver"

Explanation = tuple[str, str]
"""What goes wrong on a node, and the cure."""


@dataclass(frozen=True)
class Dependency:
    name: str
    before: Nodes
    after: Nodes
    describe: Callable[[str], str] | None = None
    """Says how a node provides it afterwards. Without this, the plan lists it only if it fails."""
    explain_loss: Callable[[str], Explanation] | None = None
    """It is None for one whose loss other dependencies explain."""
    missing: str = ""
    """What the pod lacks where no node provides it, if there is more to say than its name."""
    is_unknown: bool = False
    is_gpu: bool = False


class DependencyFinder:
    def __init__(self, forecast: Forecast) -> None:
        self._forecast = forecast
        self._before = forecast.before
        self._after = forecast.after
        self._changed = cache(self._nodes_with_changed_label)
        self._topology = cache(self._topology_key)
        self._runtime = cache(self._runtime_class)

    def find(self, needs: PodNeeds) -> list[Dependency]:
        """A pod fits on the nodes that provide all of these. Taints are left out."""
        found = [self._resource(name, needs) for name in sorted(needs.resources)]
        if needs.claims:
            found.append(self._claims(needs.claims))
        found += self._labels(needs)
        found += [self._topology(key, required) for key, required in sorted(needs.topology_keys.items())]
        if needs.runtime_class:
            found.append(self._runtime(needs.runtime_class))
        if needs.needs_toolkit:
            found.append(self._toolkit())
        if needs.node_name:
            pinned = self._before.names & {needs.node_name}
            found.append(Dependency(f"the node {needs.node_name}", pinned, pinned))
        return found

    def _resource(self, name: str, needs: PodNeeds) -> Dependency:
        amount = needs.resources[name]
        before, after = self._before.offering(name, amount), self._after.offering(name, amount)
        if not is_extended_resource(name):
            return Dependency(name, before, after, missing=f"no node has that much {name}")
        refusing = self._forecast.one_per_container(name) if name in needs.several_in_one_container else None

        def describe(node: str) -> str:
            class_name = serving_class(self._after.snapshot, node, name)
            return f"served by the class {class_name}" if class_name else "served by a device plugin"

        def explain_loss(node: str) -> Explanation:
            if refusing and node in refusing:
                cure = "ask for one, or turn failRequestsGreaterThanOne off"
                return "the node's config gives a container one replica at most", cure
            count = self._after.counts(name)[node]
            if count >= amount:
                return f"DRA cannot give one pod {amount} devices", "use --to dp"
            return f"{count} offered and {amount} needed", self._forecast.resource_cure(node, name)

        is_gpu = is_gpu_resource(name) or before != after
        missing = f"no node offers {amount} of {name}"
        if refusing:
            # The vendor's plugin refuses such a container too, under the config that was imported from it.
            before -= refusing - self._forecast.nodes_with_several_replicas(name)
            after -= refusing
            missing += " to one container"
        return Dependency(
            name, before, after, describe if is_gpu else None, explain_loss, missing, is_gpu=is_gpu
        )

    def _labels(self, needs: PodNeeds) -> Iterator[Dependency]:
        if not (needs.node_selector or needs.terms):
            return
        before = self._before.selected_by(needs.node_selector, needs.terms)
        after = self._after.selected_by(needs.node_selector, needs.terms)
        yield Dependency("its node selector", before, after, missing="no node has the labels that it selects")
        everywhere = self._before.names
        lost = before - after
        requirements = needs.label_requirements
        for key in sorted({requirement["key"] for requirement in requirements}):
            # Terms are alternatives, so a requirement that stops matching costs only the nodes that are lost.
            blamed = frozenset().union(
                *(
                    lost & (self._before.meeting(each) - self._after.meeting(each))
                    for each in requirements
                    if lost and each["key"] == key
                )
            )
            is_listed = is_discovered_label(key) or self._changed(key) or self._may_go_with_operator(key)
            yield Dependency(
                key,
                everywhere,
                everywhere - blamed if blamed else everywhere,
                partial(self._describe_label, key) if is_listed else None,
                partial(self._explain_label, key),
            )

    def _describe_label(self, key: str, node: str) -> str:
        if self._may_go_with_operator(key):
            return "the label stays while Node Feature Discovery does, which the operator's chart may remove"
        if node in self._changed(key):
            return f"{self._label_change(key, node)}, and the pod still matches"
        return "the label stays"

    def _explain_label(self, key: str, node: str) -> Explanation:
        return self._label_change(key, node), self._forecast.label_cure(node, key)

    def _label_change(self, key: str, node: str) -> str:
        old, new = self._before.labels(node).get(key), self._after.labels(node).get(key)
        if new is None:
            return "gpuyard does not write this label"
        return f"the label appears, as {new}" if old is None else f"the label goes from {old} to {new}"

    def _may_go_with_operator(self, key: str) -> bool:
        return key.startswith(_NFD_PREFIX) and bool(self._forecast.taken_over)

    def _nodes_with_changed_label(self, key: str) -> Nodes:
        before, after = self._before.labels, self._after.labels
        return frozenset(
            node for node in self._forecast.moved if before(node).get(key) != after(node).get(key)
        )

    def _topology_key(self, key: str, required: bool) -> Dependency:
        """The pod is placed as before only if the same nodes share a value of the key."""
        before = self._before.with_label(key) if required else self._before.names
        after = self._after.with_label(key) if required else self._after.names
        changed = self._changed(key)
        if changed:
            pairs = {
                (self._before.labels(n).get(key), self._after.labels(n).get(key)) for n in self._before.names
            }
            olds, news = ({pair[side] for pair in pairs} for side in (0, 1))
            is_renaming = len(pairs) == len(olds) == len(news) and all(
                (a is None) == (b is None) for a, b in pairs
            )
            after = after if is_renaming else after - changed

        def explain_loss(node: str) -> Explanation:
            change, cure = self._explain_label(key, node)
            return f"it is a topology key, and {change}", cure

        describe = partial(self._describe_label, key) if changed or is_discovered_label(key) else None
        return Dependency(key, before, after, describe, explain_loss, f"no node has its topology key {key}")

    def _claims(self, given: Mapping[str, ResourceClaimSpec | None]) -> Dependency:
        claims = {name: spec for name, spec in given.items() if spec is not None}
        name = "claim " + ", ".join(given)
        nowhere: Nodes = frozenset()
        if len(claims) < len(given):
            missing = "its claim or claim template does not exist"
            is_unknown = not self._forecast.inputs.has_claims
            return Dependency(name, nowhere, nowhere, None, None, missing, is_unknown, is_gpu=True)
        before, after = self._before.claim_fit(claims), self._after.claim_fit(claims)
        drivers = before.drivers | after.drivers
        lacking = drivers & self._forecast.lacking_drivers
        refusal = self._refused_config(claims)

        def explain_loss(node: str) -> Explanation:
            if lacking:
                return (
                    f"gpuyard has no driver {min(lacking)}",
                    "leave these nodes with the vendor's DRA driver",
                )
            if self._forecast.targets.get(node) is Mode.DP:
                return "a device plugin serves no claim", "use --to dra"
            if refusal:
                return refusal
            if after.error:
                return after.error, _EDIT_CLAIM
            return "no device of gpuyard's matches the claim", self._forecast.claim_cure(node) or _EDIT_CLAIM

        is_gpu = bool(lacking or not drivers or drivers & self._forecast.gpu_drivers)
        return Dependency(
            name,
            before.nodes,
            after.nodes - self._forecast.moved if refusal else after.nodes,
            (lambda _: "served by gpuyard's DRA driver") if is_gpu else None,
            explain_loss,
            before.error or after.error or "no node has devices that match its claims",
            is_unknown=before.is_unknown or after.is_unknown,
            is_gpu=is_gpu,
        )

    def _refused_config(self, claims: Mapping[str, ResourceClaimSpec]) -> Explanation | None:
        """The scheduler does not read an opaque config, so such a pod is placed and then never starts."""
        spec = self._forecast.inputs.spec
        for opaque in self._opaque_configs(claims):
            for vendor, profile in vendor_profiles().items():
                if opaque.get("driver") != profile.driver:
                    continue
                try:
                    config = profile.parse_config(opaque.get("parameters"))
                except GpuyardError as error:
                    return f"gpuyard refuses its config: {error}", _EDIT_CLAIM
                if config and config.mps and not (spec and vendor_settings(spec)[vendor].allow_mps):
                    return "its config asks for MPS", f"set {vendor}.allowMPS in the policy"
        return None

    def _opaque_configs(self, claims: Mapping[str, ResourceClaimSpec]) -> Iterator[Json]:
        for claim in claims.values():
            devices = claim.get("devices", {})
            configs = list(devices.get("config", ()))
            for request in devices.get("requests", ()):
                for form in request.get("firstAvailable") or [request["exactly"]]:
                    if device_class := self._after.snapshot.classes.get(form["deviceClassName"]):
                        configs += device_class["spec"].get("config", ())
            yield from (config.get("opaque", {}) for config in configs)

    def _runtime_class(self, name: str) -> Dependency:
        title = f"runtimeClassName {name}"
        facts = self._forecast.inputs.runtime_classes
        if not facts:
            everywhere = self._before.names
            return Dependency(
                title, everywhere, everywhere, missing="RuntimeClasses cannot be read", is_unknown=True
            )

        def verdict(node: str) -> tuple[bool, str]:
            moved = self._after.snapshot.nodes[node]
            starts, explanation = facts.after_move(name, moved)
            if starts and facts.has_operator:
                starts, explanation = facts.after_removal(name, moved)
                explanation = f"once the operator has gone, {explanation}"
            if starts and facts.loses_handler(name, moved):
                explanation += "; replace its running pods then, as their containers could not restart"
            return starts, explanation

        nodes = self._before.snapshot.nodes
        before = frozenset(
            n for n in nodes if name in facts.classes and facts.after_move(name, nodes[n]).starts
        )
        after = (before - self._forecast.moved) | {node for node in self._forecast.moved if verdict(node)[0]}
        cure = "set runtime.runtimeClasses or runtime.toolkitImage in the policy, or remove runtimeClassName"
        return Dependency(
            title,
            before,
            after,
            (lambda node: verdict(node)[1]) if name in toolkit_provider().handlers else None,
            lambda node: (verdict(node)[1], cure),
            f"no node has the RuntimeClass {name}",
        )

    def _toolkit(self) -> Dependency:
        spec = self._forecast.inputs.spec
        everywhere = self._before.names
        kept = self._forecast.with_our_toolkit if spec else frozenset()
        explanation = (
            "it asks for no GPU and gets them through the vendor's container toolkit, which gpuyard lacks",
            "request the GPUs, or set runtime.configure and runtime.toolkitImage in the policy",
        )
        after = everywhere - (self._forecast.taken_over - kept)
        return Dependency(toolkit_provider().devices_variable, everywhere, after, None, lambda _: explanation)
