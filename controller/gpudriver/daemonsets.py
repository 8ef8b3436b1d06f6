"""Builds the DaemonSets that run the drivers: one for each pool and OS, or kernel if it is precompiled."""

from collections.abc import Iterable

from gpuyard.api.gpudriver.names import DIGEST_ANNOTATION, TEMPLATE_ANNOTATION
from gpuyard.api.json_types import Json
from gpuyard.api.labels import PART_LABEL
from gpuyard.api.maintenance import DRIVER_LABEL
from gpuyard.controller.cache.views import DRIVER_POD_NAME
from gpuyard.controller.config import Installation
from gpuyard.controller.workloads.pods import NO_ACCESS_ACCOUNT
from gpuyard.domain.digest import digest
from gpuyard.domain.driver_upgrade import NodePlan
from gpuyard.kube.kinds import DAEMON_SET
from gpuyard.vendors.maintenance_lookup import driver_provider

DRIVER_PART = "driver"


def desired_daemon_sets(plans: Iterable[NodePlan], installation: Installation) -> list[Json]:
    by_group = {plan.group: plan for plan in plans if not plan.left_alone}
    return [_daemon_set(by_group[group], installation) for group in sorted(by_group)]


def daemon_set_name(group: str) -> str:
    return f"{DRIVER_POD_NAME}-{group.replace('.', '-')}"


def template_digest(daemon_set: Json) -> str:
    return str(daemon_set["spec"]["template"]["metadata"]["annotations"][TEMPLATE_ANNOTATION])


def _daemon_set(plan: NodePlan, installation: Installation) -> Json:
    provider = driver_provider()
    pool = plan.pool
    selector = {"app.kubernetes.io/name": DRIVER_POD_NAME, DRIVER_LABEL: plan.group}
    # This covers every namespace, so that the pod also keeps clear of the vendor's own operator.
    other_drivers = {
        "labelSelector": {"matchLabels": dict(provider.component_labels)},
        "namespaceSelector": {},
        "topologyKey": "kubernetes.io/hostname",
    }
    pod_spec = provider.pod_spec(plan, installation.host_root) | {
        "serviceAccountName": NO_ACCESS_ACCOUNT,
        "automountServiceAccountToken": False,
        "priorityClassName": installation.priority_class,
        "imagePullSecrets": [{"name": name} for name in pool.spec.image_pull_secrets],
        "nodeSelector": {DRIVER_LABEL: plan.group},
        "tolerations": [{"operator": "Exists"}],
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [other_drivers]}},
    }
    annotations = provider.parameter_annotations(pool.configs) | {
        DIGEST_ANNOTATION: pool.revision,
        TEMPLATE_ANNOTATION: digest(pod_spec, pool.configs.repositories, pool.configs.certificates),
    }
    spec: Json = {
        "selector": {"matchLabels": selector},
        # A pod is replaced only in its node's maintenance.
        "updateStrategy": {"type": "OnDelete"},
        "template": {
            "metadata": {"labels": selector | provider.pod_labels(pool.spec), "annotations": annotations},
            "spec": pod_spec,
        },
    }
    labels = selector | {PART_LABEL: DRIVER_PART}
    return DAEMON_SET.manifest(daemon_set_name(plan.group), installation.namespace, spec, labels)
