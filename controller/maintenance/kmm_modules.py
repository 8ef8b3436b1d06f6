"""Which of our KMM Modules each node has, and which it should have.

KMM acts on an edit or the deletion of a Module on all of its nodes at once, and `version` can be neither
added to a Module nor protects a node whose kernel mapping goes. So what a Module loads is never edited. Each
revision of `kernelModule` is a Module of its own, and a node's label chooses one of them.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Self

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.json_types import Json
from gpuyard.api.names import DOMAIN
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.workloads.scheduling import agent_node_selector, is_schedulable_on
from gpuyard.domain.digest import digest
from gpuyard.kube.kinds import is_terminating
from gpuyard.vendors.intel.maintenance.kmm import module_container
from gpuyard.vendors.intel.profile.models import VENDOR
from gpuyard.vendors.intel.profile.upstream import PCI_LABEL

FIRST_MODULE_NAME = "gpuyard-gpu"
MODULE_LABEL = f"{DOMAIN}/kernel-module"
"""On a Node. Its value is the revision of the Module that selects the node."""
VERSION_LABEL = f"{DOMAIN}/kernel-module-version"
"""On a Module it keeps the `version` that KMM is not given. On a Node it allows that version."""
OWNER = f"kernel-module/{VENDOR}"

_KMM = "kmm.node.kubernetes.io"
_NAME_VARIABLE = re.compile(r"\$MOD_NAME\b|\$\{MOD_NAME\}")
_MODPROBE = ("moduleName", "modulesLoadingOrder", "firmwarePath")


@dataclass(frozen=True)
class ModuleDriver:
    """What a Module loads, as the `container` of its `moduleLoader`."""

    container: Json

    @classmethod
    def of(cls, container: Json) -> Self:
        """Keeps only what the policy can set, since the API server adds KMM's defaults."""
        kept = {key: container.get(key) for key in ("kernelMappings", "registryTLS", "version")}
        modprobe = {key: container.get("modprobe", {}).get(key) for key in _MODPROBE}
        copy = _without_empty(kept | {"modprobe": modprobe})
        for mapping in copy.get("kernelMappings", ()):  # An image must not depend on its Module's name.
            if image := mapping.get("containerImage"):
                mapping["containerImage"] = _NAME_VARIABLE.sub(FIRST_MODULE_NAME, image)
        return cls(copy)

    @cached_property
    def revision(self) -> str:
        return digest(self.container)

    @property
    def version(self) -> str | None:
        return self.container.get("version")

    @property
    def without_version(self) -> Json:
        return {key: value for key, value in self.container.items() if key != "version"}

    @property
    def replaced(self) -> set[str]:
        """The in-tree modules that KMM may unload before it loads this one."""
        return {name for mapping in self._mappings for name in mapping.get("inTreeModulesToRemove", ())}

    def for_kernel(self, kernel: str) -> Json | None:
        """Returns the part that matters to a node with this kernel, or None if no mapping serves it."""
        for mapping in self._mappings:
            if not (pattern := _pattern(mapping.get("regexp", ""))):
                return self.without_version
            if pattern.search(kernel.removesuffix("+")):
                return self.without_version | {"kernelMappings": [mapping | {"regexp": ""}]}
        return None

    @property
    def _mappings(self) -> list[Json]:
        return list(self.container.get("kernelMappings", ()))


@dataclass(frozen=True)
class Module:
    item: Json

    @property
    def name(self) -> str:
        return str(self.item["metadata"]["name"])

    @cached_property
    def driver(self) -> ModuleDriver:
        container = self.item["spec"].get("moduleLoader", {}).get("container", {})
        return ModuleDriver.of(
            {"version": self.item["metadata"].get("labels", {}).get(VERSION_LABEL)} | container
        )

    @property
    def revision(self) -> str:
        return str(self.item["spec"]["selector"].get(MODULE_LABEL) or self.driver.revision)

    @property
    def selects_by_label(self) -> bool:
        """False for a Module that an earlier release made, which selects all the nodes with an Intel GPU."""
        return MODULE_LABEL in self.item["spec"]["selector"]

    @property
    def needs_version_label(self) -> bool:
        """True for an earlier release's Module with a `version`, which KMM loads only under that label."""
        return bool(self.item["spec"].get("moduleLoader", {}).get("container", {}).get("version"))

    def is_loaded_on(self, node: NodeView) -> bool:
        return f"{_KMM}/{self.item['metadata']['namespace']}.{self.name}.ready" in node.labels

    def is_used_by(self, node: NodeView) -> bool:
        return node.labels.get(MODULE_LABEL) == self.revision or self.is_loaded_on(node)

    def unlabelled(self, nodes: Iterable[NodeView]) -> list[NodeView]:
        """Returns the nodes that would lose the driver if the Module came to select by label now."""
        if self.selects_by_label or is_terminating(self.item):
            return []
        spec = self.item["spec"]
        pod = {"nodeSelector": spec["selector"], "tolerations": spec.get("tolerations", [])}
        return [
            node
            for node in nodes
            if node.labels.get(MODULE_LABEL) != self.revision
            and (self.is_loaded_on(node) or is_schedulable_on(pod, node))
        ]


def wanted_driver(spec: PolicySpec) -> ModuleDriver | None:
    module = spec.kernel_module
    return ModuleDriver.of(module_container(module)) if module and VENDOR in spec.vendors else None


def find_module(modules: Sequence[Module], revision: str | None) -> Module | None:
    return next((m for m in modules if m.revision == revision and not is_terminating(m.item)), None)


def is_selected(spec: PolicySpec, node: NodeView) -> bool:
    return (agent_node_selector(spec) | {PCI_LABEL: "true"}).items() <= node.labels.items()


def is_current(node: NodeView, wanted: ModuleDriver, modules: Sequence[Module]) -> bool:
    """An edit that concerns only other kernels leaves a node on the Module that it has."""
    if (revision := node.labels.get(MODULE_LABEL)) == wanted.revision:
        return True
    if not (module := find_module(modules, revision)):
        return wanted.for_kernel(node.kernel_version) is None
    if module.needs_version_label and not module.is_loaded_on(node):
        return False
    had = module.driver
    # A new version may stand for a new image behind the same tag. Gaining or losing one changes no driver.
    has_new_version = had.version and wanted.version and had.version != wanted.version
    return not has_new_version and had.for_kernel(node.kernel_version) == wanted.for_kernel(
        node.kernel_version
    )


def obstacle(node: NodeView, wanted: ModuleDriver, namespace: str) -> str | None:
    """Returns why a node that is not current stays as it is."""
    if wanted.for_kernel(node.kernel_version) is None:  # A typo must not cost a fleet its driver.
        return f"no kernel mapping matches {node.kernel_version}"
    # KMM's label counts too, but is not asked for: KMM unloads an earlier release's Module when it changes.
    allowed = map(node.labels.get, (VERSION_LABEL, f"{_KMM}/version-module.{namespace}.{FIRST_MODULE_NAME}"))
    if wanted.version and wanted.version not in allowed:
        return f"it lacks the label {VERSION_LABEL}={wanted.version}"
    return None


@lru_cache(maxsize=256)
def _pattern(regexp: str) -> re.Pattern[str] | None:
    """Returns None for an RE2 expression that Python would refuse or misread."""
    try:
        return None if "[:" in regexp else re.compile(regexp)
    except re.error:
        return None


def _without_empty(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: kept for key, inner in value.items() if (kept := _without_empty(inner))}
    return list(map(_without_empty, value)) if isinstance(value, list) else value
