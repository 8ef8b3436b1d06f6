"""The NodeFeatureRule, with which Node Feature Discovery labels the nodes that have a GPU."""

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
        return Plan(frozen=selects_agents(snapshot))  # The label goes with the rule, and the agents with it.
    if not snapshot.serves(kind):
        message = (
            "Node Feature Discovery is not installed; until it is, the agent is not selected by its label"
        )
        return Plan(condition=ConditionResult("False", "NotInstalled", message))
    stacks = [dialect.upstream for dialect in snapshot.profiles]
    # Of every vendor: one that is left out of the policy may still have claims to unprepare.
    any_gpu = FeatureRule(
        "gpuyard.pci", GPU_LABEL, [c for d in vendor_profiles().values() for c in d.upstream.pci_matches]
    )
    rules = [_rule(rule) for rule in (any_gpu, *(rule for stack in stacks for rule in stack.feature_rules))]
    # OpenShift's NFD keeps its rules in namespaces.
    definition = snapshot.crds.get(f"{kind.plural}.{kind.group}")
    namespace = snapshot.installation.namespace if definition and definition.namespaced else None
    labelled = sum(GPU_LABEL.items() <= node.labels.items() for node in snapshot.nodes.values())
    verdict = ConditionResult("True", "Applied", f"nodes on which NFD has found a GPU: {labelled}")
    return Plan([kind.manifest(_NAME, namespace, {"rules": rules})], verdict)


def selects_agents(snapshot: Snapshot) -> bool:
    selector: dict[str, str] = (snapshot.agent_pod or {}).get("nodeSelector", {})
    return GPU_LABEL.items() <= selector.items()


def _rule(rule: FeatureRule) -> Json:
    drivers = [
        [{"feature": f"kernel.{feature}", "matchExpressions": {module: {"op": "Exists"}}}]
        for module in rule.modules
        for feature in ("loadedmodule", "enabledmodule")
    ]
    ways = [
        {"matchFeatures": [_card(card), *driver]} for card in rule.pci_matches for driver in drivers or [[]]
    ]
    return {"name": rule.name, "labels": dict(rule.labels), "matchAny": ways}


def _card(card: PciMatch) -> Json:
    elements: dict[str, Sequence[int]] = {
        "vendor": [card.vendor_id],
        "class": card.classes,
        "device": card.device_ids,
    }
    expressions = {
        name: {"op": "In", "value": [f"{number:04x}" for number in numbers]}
        for name, numbers in elements.items()
        if numbers
    }
    return {"feature": "pci.device", "matchExpressions": expressions}


COMPONENT = Component("NodeFeatureRuleReady", [kinds.NODE_FEATURE_RULE], plan)
