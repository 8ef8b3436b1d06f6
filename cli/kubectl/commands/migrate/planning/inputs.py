"""Reads all that a plan is made from, and notes what the user may not read."""

import asyncio
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from pydantic import ValidationError

from gpuyard.allocator.kueue.config import KueueConfig
from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import Mode
from gpuyard.cli.kubectl.commands.migrate.planning.workloads import WORKLOAD_KINDS
from gpuyard.cli.kubectl.commands.migrate.selection import NodeSelection
from gpuyard.cli.kubectl.shared import feature_gates
from gpuyard.cli.kubectl.shared.cluster import if_allowed, list_required
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpu, fetch_gpus
from gpuyard.cli.kubectl.shared.runtime_classes import RuntimeClasses, read_runtime_classes
from gpuyard.kube import kinds
from gpuyard.kube.client import Client, Query
from gpuyard.kube.kinds import Kind
from gpuyard.kube.objects import (
    ConfigMap,
    DeviceClass,
    GenericObject,
    Node,
    ObjectT,
    Pod,
    ResourceClaim,
    ResourceSlice,
)
from gpuyard.kube.pods import UNFINISHED_PODS_SELECTOR
from gpuyard.kube.taint_rules import TaintRuleListing, list_taint_rules
from gpuyard.vendors.registry import vendor_settings

T = TypeVar("T")

_KUEUE_CONFIG = ("kueue-system", "kueue-manager-config")


@dataclass
class Inputs:
    nodes: Mapping[str, Node]
    """All of the cluster's nodes, by name."""
    gpus: Sequence[PhysicalGpu]
    """The GPUs of the selected nodes."""
    spec: PolicySpec | None = None
    config_maps: Mapping[str, ConfigMap] = field(default_factory=dict)
    """Those of the policy's ConfigMaps that exist, by name."""
    layouts: Sequence[GenericObject] = ()
    cordons: Sequence[GenericObject] = ()
    gpu_classes: Sequence[GenericObject] = ()
    device_classes: Sequence[DeviceClass] = ()
    slices: Sequence[ResourceSlice] = ()
    taint_rules: TaintRuleListing = field(default_factory=TaintRuleListing)
    kueue: KueueConfig | None = None
    has_extended_resources: bool = False
    """Whether the feature gate DRAExtendedResource is on. It is looked up only if a node moves to DRA."""
    has_counters: bool = False
    runtime_classes: RuntimeClasses | None = None
    workloads: Mapping[str, Sequence[GenericObject]] = field(default_factory=dict)
    pods: Sequence[Pod] | None = ()
    claims: Sequence[ResourceClaim] = ()
    claim_templates: Sequence[GenericObject] = ()
    has_claims: bool = True
    """Whether the claims and their templates could be read."""
    can_predict: bool = True
    """Whether everything could be read that decides what a node will offer."""
    gaps: list[str] = field(default_factory=list)
    """A sentence for each thing that could not be read."""

    @property
    def spec_or_default(self) -> PolicySpec:
        """Without a policy no node is predicted, but the cluster can still be described as it is."""
        return self.spec or PolicySpec.model_validate({"resourceRegistration": Mode.NONE})


async def read_inputs(client: Client, selection: NodeSelection, *, to_dra: bool, workloads: bool) -> Inputs:
    """Without `workloads`, only what predicts the nodes is read."""
    if to_dra and not await feature_gates.serves_dra(client):
        raise GpuyardError("the cluster does not serve DRA; use --to dp, or see `kubectl gpu doctor`")
    nodes, gpus = await asyncio.gather(list_required(client, kinds.NODE), fetch_gpus(client, selection.gpus))
    inputs = Inputs({node["metadata"]["name"]: node for node in nodes} | selection.nodes, gpus)
    reader = _Reader(client, inputs)
    await asyncio.gather(reader.policy(), reader.settings(), reader.pods())
    if to_dra:
        await reader.dra_features()
    if workloads:
        await reader.workloads()
    inputs.gaps.sort()
    return inputs


@dataclass(frozen=True)
class _Reader:
    client: Client
    inputs: Inputs

    async def policy(self) -> None:
        inputs = self.inputs
        policies = await self._list(kinds.CLUSTER_POLICY, predicts=True)
        if policies is None:
            return
        # Only the policy that is in force has agents.
        policy = next((item for item in policies if item.get("status", {}).get("agents")), None)
        if not policy:
            self._note_gap("gpuyard has no ClusterPolicy in force; see `kubectl gpu doctor`", predicts=True)
            return
        try:
            inputs.spec = PolicySpec.model_validate(policy["spec"])
        except ValidationError:
            gap = "this kubectl-gpu cannot read the ClusterPolicy; use the release that the cluster runs"
            self._note_gap(gap, predicts=True)
            return
        namespace = policy["status"].get("namespace", "")
        settings = vendor_settings(inputs.spec).values()
        names = {
            name for each in settings for name in (each.layout_config_map, each.plugin_config_map) if name
        }
        config_maps = {}
        for name in sorted(names):
            request = self._get_all(kinds.CONFIG_MAP, namespace, name)
            for item in (
                await self._read(f"get the ConfigMap {namespace}/{name}", request, predicts=True) or ()
            ):
                config_maps[name] = item
        inputs.config_maps = config_maps

    async def settings(self) -> None:
        inputs = self.inputs
        inputs.layouts = await self._list(kinds.GPU_PARTITION_LAYOUT, predicts=True) or ()
        inputs.cordons = await self._list(kinds.GPU_CORDON, predicts=True) or ()
        inputs.gpu_classes = await self._list(kinds.GPU_CLASS, predicts=True) or ()
        inputs.device_classes = await self._list(kinds.DEVICE_CLASS, predicts=True) or ()
        inputs.slices = await self._list(kinds.RESOURCE_SLICE, predicts=True) or ()
        inputs.taint_rules = await list_taint_rules(self.client)
        if inputs.taint_rules.forbidden:
            self._note_gap("you may not list DeviceTaintRules", predicts=False)

    async def pods(self) -> None:
        self.inputs.pods = await self._list(kinds.POD, {"fieldSelector": UNFINISHED_PODS_SELECTOR})

    async def dra_features(self) -> None:
        inputs = self.inputs
        # A class that has kept the field proves that the gate is on. A dry run needs more rights.
        inputs.has_extended_resources = any(
            "extendedResourceName" in item["spec"] for item in inputs.device_classes
        )
        if not inputs.has_extended_resources:
            action = "create a DeviceClass in a dry run, which shows whether DRA serves extended resources"
            probe = feature_gates.is_gate_on(self.client, feature_gates.EXTENDED_RESOURCE)
            inputs.has_extended_resources = bool(await self._read(action, probe, predicts=True))
        if inputs.spec and inputs.spec.nvidia.mig_on_demand:
            probe = feature_gates.is_gate_on(self.client, feature_gates.PARTITIONABLE_DEVICES)
            inputs.has_counters = bool(await if_allowed(probe))
        if await self.client.serves(kinds.CLUSTER_QUEUE.api_version, kinds.CLUSTER_QUEUE.plural):
            action = f"get Kueue's ConfigMap {'/'.join(_KUEUE_CONFIG)}"
            for item in await self._read(action, self._get_all(kinds.CONFIG_MAP, *_KUEUE_CONFIG)) or ():
                inputs.kueue = KueueConfig.of(item)

    async def workloads(self) -> None:
        inputs = self.inputs
        listings = await asyncio.gather(*map(self._list, WORKLOAD_KINDS))
        inputs.workloads = {
            kind.name: items or () for kind, items in zip(WORKLOAD_KINDS, listings, strict=True)
        }
        claims, templates = await asyncio.gather(
            self._list(kinds.RESOURCE_CLAIM), self._list(kinds.RESOURCE_CLAIM_TEMPLATE)
        )
        inputs.claims, inputs.claim_templates = claims or (), templates or ()
        inputs.has_claims = claims is not None and templates is not None
        request = read_runtime_classes(self.client, inputs.spec_or_default, list(inputs.nodes.values()))
        inputs.runtime_classes = await self._read("list RuntimeClasses and DaemonSets", request)

    async def _list(
        self, kind: Kind[ObjectT], query: Query | None = None, *, predicts: bool = False
    ) -> list[ObjectT] | None:
        """Return None if that is forbidden. A kind that the cluster does not serve has no objects."""

        async def request() -> list[ObjectT]:
            return await self.client.list_or_none(kind.path(), query) or []

        return await self._read(f"list {kind.plural}", request(), predicts=predicts)

    async def _get_all(self, kind: Kind[ObjectT], namespace: str, name: str) -> list[ObjectT]:
        """The list is empty for a missing object, which is not the same as one that may not be read."""
        item = await self.client.get_or_none(kind.path(namespace, name))
        return [item] if item else []

    async def _read(self, action: str, request: Awaitable[T], *, predicts: bool = False) -> T | None:
        answer = await if_allowed(request)
        if answer is None:
            self._note_gap(f"you may not {action}", predicts=predicts)
        return answer

    def _note_gap(self, gap: str, *, predicts: bool) -> None:
        self.inputs.gaps.append(gap)
        self.inputs.can_predict &= not predicts
