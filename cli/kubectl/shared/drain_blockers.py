"""Describes the pods that `drain` cannot evict without a further flag."""

from collections.abc import Collection, Mapping

from gpuyard.domain.text import join_truncated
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
