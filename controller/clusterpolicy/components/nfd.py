"""The component that creates the NodeFeatureRule, from which Node Feature Discovery labels the GPU nodes."""

from collections.abc import Sequence

from gpuyard.api.json_types import Json
from gpuyard.controller.clusterpolicy.component import Component, Plan
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.kube import kinds
from gpuyard.vendors.registry import vendor_profiles
from gpuyard.vendors.upstream import FeatureRule, PciMatch

# nfd-master always allows this domain, whatever others it is told to deny.
GPU_LABEL = {"gpuyard.feature.node.kubernetes.io/gpu-pci": "true"}

_NAME = "gpuyard"


def plan(snapshot: Snapshot) -> Plan:
    kind = kinds.NODE_FEATURE_RULE
    if not snapshot.spec.use_nfd_labeling:
        # Deleting the rule removes its label, and with that any agents that are still selected by it.
        return Plan(frozen=selects_agents(snapshot))
    if not snapshot.serves(kind):
        message = (
            "Node Feature Discovery is not installed; until it is, the agent is not selected by its label"
        )
        return Plan(condition=ConditionResult("False", "NotInstalled", message))
    # This covers every vendor, because one that has left the policy may still have claims to unprepare.
    any_gpu = [match for profile in vendor_profiles().values() for match in profile.upstream.pci_matches]
    rules = [FeatureRule("gpuyard.pci", GPU_LABEL, any_gpu)]
    for profile in snapshot.profiles:
        rules += profile.upstream.feature_rules
    # On OpenShift, NodeFeatureRules are namespaced.
    crd = snapshot.crds.get(f"{kind.plural}.{kind.group}")
    namespace = snapshot.installation.namespace if crd and crd.namespaced else None
    manifest = kind.manifest(_NAME, namespace, {"rules": [_rule(rule) for rule in rules]})
    labelled = sum(GPU_LABEL.items() <= node.labels.items() for node in snapshot.nodes.values())
    message = f"Node Feature Discovery has found a GPU on {labelled} of the nodes"
    return Plan([manifest], ConditionResult("True", "Applied", message))


def selects_agents(snapshot: Snapshot) -> bool:
    """Return whether the agent's stored DaemonSet selects its nodes by the rule's label."""
    selector = snapshot.agent_pod.get("nodeSelector", {}) if snapshot.agent_pod else {}
    return GPU_LABEL.items() <= selector.items()


def _rule(rule: FeatureRule) -> Json:
    module_terms = [
        {"feature": f"kernel.{feature}", "matchExpressions": {module: {"op": "Exists"}}}
        for module in rule.modules
        for feature in ("loadedmodule", "enabledmodule")
    ]
    alternatives = []
    for pci_term in map(_pci_term, rule.pci_matches):
        if module_terms:
            alternatives += [{"matchFeatures": [pci_term, module_term]} for module_term in module_terms]
        else:
            alternatives.append({"matchFeatures": [pci_term]})
    return {"name": rule.name, "labels": dict(rule.labels), "matchAny": alternatives}


def _pci_term(match: PciMatch) -> Json:
    ids: dict[str, Sequence[int]] = {
        "vendor": [match.vendor_id],
        "class": match.classes,
        "device": match.device_ids,
    }
    expressions = {
        name: {"op": "In", "value": [f"{number:04x}" for number in numbers]}
        for name, numbers in ids.items()
        if numbers
    }
    return {"feature": "pci.device", "matchExpressions": expressions}


COMPONENT = Component("NodeFeatureRuleReady", [kinds.NODE_FEATURE_RULE], plan)
