"""Says which of gpuyard's Kernel Module Management (KMM) Modules each node has, and which it should have.

KMM acts on an edit or the deletion of a Module on all of its nodes at once. Its `version` field cannot be
added to an existing Module, and does not protect a node whose kernel mapping goes. So what a Module loads is
never edited. Each revision of `kernelModule` is a Module of its own, and a node's label chooses one of them.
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
from gpuyard.kube.objects import GenericObject, PodSpec
from gpuyard.vendors.maintenance_lookup import kernel_module_provider

FIRST_MODULE_NAME = "gpuyard-gpu"
MODULE_LABEL = f"{DOMAIN}/kernel-module"
"""On a Node, the revision of the Module that selects the node."""
VERSION_LABEL = f"{DOMAIN}/kernel-module-version"
"""On a Module, the `version` that KMM is not given. On a Node, it allows that version."""
OWNER = f"kernel-module/{kernel_module_provider().vendor}"

_KMM_DOMAIN = "kmm.node.kubernetes.io"
_NAME_VARIABLE = re.compile(r"\$MOD_NAME\b|\$\{MOD_NAME\}")
_MODPROBE_FIELDS = ("moduleName", "modulesLoadingOrder", "firmwarePath")


@dataclass(frozen=True)
class ModuleDriver:
    """What a Module loads, in the form of its `moduleLoader.container`."""

    container: Json

    @classmethod
    def from_container(cls, container: Json) -> Self:
        """Keep only what the policy can set, because the API server adds KMM's defaults."""
        fields = {key: container.get(key) for key in ("kernelMappings", "registryTLS", "version")}
        fields["modprobe"] = {key: container.get("modprobe", {}).get(key) for key in _MODPROBE_FIELDS}
        kept = _without_empty(fields)
        # An image must not depend on its Module's name, which differs from revision to revision.
        for mapping in kept.get("kernelMappings", ()):
            if "containerImage" in mapping:
                mapping["containerImage"] = _NAME_VARIABLE.sub(FIRST_MODULE_NAME, mapping["containerImage"])
        return cls(kept)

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
    def replaced_modules(self) -> set[str]:
        """The in-tree modules that KMM may unload before it loads this one."""
        return {name for mapping in self._mappings for name in mapping.get("inTreeModulesToRemove", ())}

    def for_kernel(self, kernel: str) -> Json | None:
        """Return the part that matters to a node with this kernel, or None if no mapping serves it."""
        for mapping in self._mappings:
            pattern = _compile(mapping.get("regexp", ""))
            if not pattern:  # Which mapping KMM chooses is then unknown, so all of them matter.
                return self.without_version
            if pattern.search(kernel.removesuffix("+")):
                return self.without_version | {"kernelMappings": [mapping | {"regexp": ""}]}
        return None

    @property
    def _mappings(self) -> list[Json]:
        return list(self.container.get("kernelMappings", ()))


@dataclass(frozen=True)
class Module:
    item: GenericObject

    @property
    def name(self) -> str:
        return self.item["metadata"]["name"]

    @cached_property
    def driver(self) -> ModuleDriver:
        version = self.item["metadata"].get("labels", {}).get(VERSION_LABEL)
        return ModuleDriver.from_container({"version": version} | self._container)

    @property
    def revision(self) -> str:
        return str(self.item["spec"]["selector"].get(MODULE_LABEL) or self.driver.revision)

    @property
    def selects_by_label(self) -> bool:
        """This is false for an earlier release's Module, which selects every node with such a GPU."""
        return MODULE_LABEL in self.item["spec"]["selector"]

    @property
    def needs_version_label(self) -> bool:
        """KMM loads an earlier release's Module that has a `version` only on nodes with its own label."""
        return bool(self._container.get("version"))

    def is_loaded_on(self, node: NodeView) -> bool:
        return f"{_KMM_DOMAIN}/{self.item['metadata']['namespace']}.{self.name}.ready" in node.labels

    def is_used_by(self, node: NodeView) -> bool:
        return node.labels.get(MODULE_LABEL) == self.revision or self.is_loaded_on(node)

    def unlabelled(self, nodes: Iterable[NodeView]) -> list[NodeView]:
        """Return the nodes that would lose the driver if the Module came to select by label now."""
        if self.selects_by_label or is_terminating(self.item):
            return []
        spec = self.item["spec"]
        pod: PodSpec = {"nodeSelector": spec["selector"], "tolerations": spec.get("tolerations", [])}
        return [
            node
            for node in nodes
            if node.labels.get(MODULE_LABEL) != self.revision
            and (self.is_loaded_on(node) or is_schedulable_on(pod, node))
        ]

    @property
    def _container(self) -> Json:
        container: Json = self.item["spec"].get("moduleLoader", {}).get("container", {})
        return container


def wanted_driver(spec: PolicySpec) -> ModuleDriver | None:
    provider = kernel_module_provider()
    if not spec.kernel_module or provider.vendor not in spec.vendors:
        return None
    return ModuleDriver.from_container(provider.module_container(spec.kernel_module))


def find_module(modules: Sequence[Module], revision: str | None) -> Module | None:
    return next(
        (module for module in modules if module.revision == revision and not is_terminating(module.item)),
        None,
    )


def is_selected(spec: PolicySpec, node: NodeView) -> bool:
    selector = agent_node_selector(spec) | {kernel_module_provider().node_label: "true"}
    return selector.items() <= node.labels.items()


def is_current(node: NodeView, wanted: ModuleDriver, modules: Sequence[Module]) -> bool:
    """An edit that concerns only other kernels leaves a node on the Module that it has."""
    revision = node.labels.get(MODULE_LABEL)
    if revision == wanted.revision:
        return True
    module = find_module(modules, revision)
    if not module:
        return wanted.for_kernel(node.kernel_version) is None
    if module.needs_version_label and not module.is_loaded_on(node):
        return False
    # A new version may stand for a new image behind the same tag. Gaining or losing one changes no driver.
    if module.driver.version and wanted.version and module.driver.version != wanted.version:
        return False
    return module.driver.for_kernel(node.kernel_version) == wanted.for_kernel(node.kernel_version)


def change_obstacle(node: NodeView, wanted: ModuleDriver, namespace: str) -> str | None:
    """Return why a node that is not current stays as it is."""
    if wanted.for_kernel(node.kernel_version) is None:  # A typo must not cost a fleet its driver.
        return f"no kernel mapping matches {node.kernel_version}"
    # KMM's label counts too, but is not asked for: KMM unloads an earlier release's Module when it changes.
    labels = VERSION_LABEL, f"{_KMM_DOMAIN}/version-module.{namespace}.{FIRST_MODULE_NAME}"
    if wanted.version and all(node.labels.get(label) != wanted.version for label in labels):
        return f"it lacks the label {VERSION_LABEL}={wanted.version}"
    return None


@lru_cache(maxsize=256)
def _compile(regexp: str) -> re.Pattern[str] | None:
    """Return None for an RE2 expression that Python would refuse or misread."""
    try:
        return None if "[:" in regexp else re.compile(regexp)
    except re.error:
        return None


def _without_empty(value: Any) -> Any:
    """Return a deep copy without the keys whose values are empty."""
    if isinstance(value, dict):
        copies = {key: _without_empty(inner) for key, inner in value.items()}
        return {key: inner for key, inner in copies.items() if inner}
    return [_without_empty(inner) for inner in value] if isinstance(value, list) else value
