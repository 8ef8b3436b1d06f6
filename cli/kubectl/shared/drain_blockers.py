"""Describes the pods that cannot be evicted without a further flag, or because of a disruption budget."""

from collections.abc import Collection, Iterable, Mapping

from gpuyard.domain.label_selector import matches_selector
from gpuyard.domain.text import join_truncated
from gpuyard.kube.objects import GenericObject, Pod
from gpuyard.kube.pods import DELETE_EMPTY_DIR, EVICTION_RISKS, FORCE

_FLAG_BY_SETTING = {FORCE: "--force", DELETE_EMPTY_DIR: "--delete-emptydir-data"}
_MAX_POD_NAMES = 10


def describe_blockers(missing_settings: Mapping[str, Collection[str]]) -> str | None:
    """Join the messages of `blocker_messages`, or return None if no pod blocks the drain."""
    return "; ".join(blocker_messages(missing_settings)) or None


def blocker_messages(missing_settings: Mapping[str, Collection[str]]) -> list[str]:
    """Return a message for each missing flag. The argument has, for each pod, the settings that it needs."""
    messages = []
    for setting, flag in _FLAG_BY_SETTING.items():
        if pods := sorted(pod for pod, missing in missing_settings.items() if setting in missing):
            messages.append(
                f"cannot evict pods that {EVICTION_RISKS[setting]} (give {flag} to allow it): "
                f"{join_truncated(pods, _MAX_POD_NAMES)}"
            )
    return messages


def budgets_of(pod: Pod, budgets: Iterable[GenericObject]) -> list[GenericObject]:
    """Return the PodDisruptionBudgets that cover the pod."""
    return [
        budget
        for budget in budgets
        if budget["metadata"]["namespace"] == pod["metadata"]["namespace"]
        and budget["spec"].get("selector") is not None
        and matches_selector(budget["spec"]["selector"], pod["metadata"].get("labels", {}))
    ]


def budget_refusal(
    pod: Pod, budgets: Iterable[GenericObject], evictions: Mapping[str, int] | None = None
) -> str | None:
    """Return why a budget would hold up the pod's eviction. `evictions` come before it, by budget UID."""
    for budget in budgets_of(pod, budgets):
        earlier = evictions.get(budget["metadata"]["uid"], 0) if evictions else 0
        if budget.get("status", {}).get("disruptionsAllowed", 0) <= earlier:
            further = "further " if earlier else ""
            return f"the disruption budget {budget['metadata']['name']} allows no {further}eviction now"
    return None
