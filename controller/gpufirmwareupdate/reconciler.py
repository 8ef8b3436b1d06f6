"""Carries out GPUFirmwareUpdates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from pydantic import ValidationError

from gpuyard.api.gpufirmwareupdate.crd import (
    IMMUTABLE_WHILE_RUNNING,
    MAX_NODES,
    FirmwareSpec,
    FirmwareState,
    FirmwareStatus,
)
from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import MaintenanceStep
from gpuyard.controller.cache.cluster import ClusterCache
from gpuyard.controller.framework.status import write_status
from gpuyard.controller.maintenance import job_pod
from gpuyard.controller.maintenance.jobs import PREFLIGHT_SECONDS, JobRunner, job_name
from gpuyard.controller.maintenance.rollout import (
    DrainOptions,
    FleetSnapshot,
    MaintenanceFailed,
    NodeTask,
    Rollout,
    RolloutStrategy,
    WaitReasons,
    pci_addresses,
)
from gpuyard.controller.maintenance.unreadable import UnreadableResource, held_rollouts, unreadable_reason
from gpuyard.domain.digest import digest
from gpuyard.domain.node_annotations import ActiveMaintenance
from gpuyard.domain.pci import pci_id
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import GPU_FIRMWARE_UPDATE
from gpuyard.vendors.intel.maintenance.xpu_smi import flash_command
from gpuyard.vendors.intel.profile.models import VENDOR

_ENDED = (FirmwareState.COMPLETED, FirmwareState.ERROR)
_MAX_MESSAGES = 50


@dataclass(frozen=True)
class _Update:
    item: Json
    spec: FirmwareSpec
    revision: str
    status: FirmwareStatus

    @property
    def owner(self) -> str:
        return f"firmware/{self.item['metadata']['name']}"

    def job(self, node: str) -> str:
        return job_name(f"{self.item['metadata']['name']}-fwupdate-{node}", self.revision)


class GpuFirmwareUpdateReconciler:
    def __init__(self, client: Client, observer: ClusterCache, jobs: JobRunner) -> None:
        self.polling = False
        self.unreadable: list[UnreadableResource] = []
        self._client = client
        self._observer = observer
        self._jobs = jobs
        self._updates: list[_Update] = []

    async def rollouts(self, view: FleetSnapshot) -> list[Rollout]:
        found = list(_read(self._observer.firmware.values()))
        self._updates = [update for update in found if isinstance(update, _Update)]
        self.unreadable = [update for update in found if isinstance(update, UnreadableResource)]
        return [self._rollout(view, update) for update in self._updates] + held_rollouts(
            view, self.unreadable
        )

    async def report(self, view: FleetSnapshot, waiting: WaitReasons) -> None:
        for resource in self.unreadable:
            await resource.add_message(self._client, _MAX_MESSAGES)
        self.polling = any(update.status.state is FirmwareState.CHECKING for update in self._updates)
        for update in self._updates:
            if update.status.state not in _ENDED:
                checking = update.status.state is FirmwareState.CHECKING
                status = await self._check(view, update) if checking else _progress(view, update, waiting)
                await write_status(self._client, GPU_FIRMWARE_UPDATE, update.item, status)

    def _rollout(self, view: FleetSnapshot, update: _Update) -> Rollout:
        """Only on the nodes that its status lists, which it does once the content has been checked."""
        spec, running = update.spec, update.status.state not in (FirmwareState.CHECKING, *_ENDED)
        nodes = update.status.node_infos.all_nodes if running else []
        tasks = {
            name: NodeTask(pci_addresses(view.vendor_gpus(name, VENDOR)))
            for name in nodes
            if not view.state(name).outcome(update.owner, update.revision)
        }
        canary = spec.update_method == "canary"
        manner = RolloutStrategy(
            canaries=int(canary),
            hold_after_canaries=canary and spec.hold_after_canary,
            gpu_drain=DrainOptions(spec.drain_timeout_seconds).allowing(spec.pod_deletion, "podDeletion"),
            stops_at_failure=True,
            taint=spec.update_taint,
        )
        return Rollout(
            update.owner, update.revision, VENDOR, manner, tasks, partial(self._flash, view, update), nodes
        )

    async def _flash(
        self, view: FleetSnapshot, update: _Update, node: str, _: ActiveMaintenance
    ) -> str | None:
        return await self._jobs.run(
            update.job(node), update.owner, node, _pod(view, update.spec), update.spec.timeout_seconds
        )

    async def _check(self, view: FleetSnapshot, update: _Update) -> Json:
        spec = update.spec
        nodes = sorted(
            name
            for name, node in view.nodes.items()
            if node.ready and not node.terminating and spec.node_selector.items() <= node.labels.items()
            if any(
                s.gpu and pci_id(s.gpu.pci.device_id) == spec.pci_device_id
                for s in view.vendor_gpus(name, VENDOR)
            )
        )[:MAX_NODES]
        if not nodes:
            return _status(
                update, FirmwareState.ERROR, [f"no ready node that it selects has a GPU {spec.pci_device_id}"]
            )
        name = job_name(f"{update.item['metadata']['name']}-fwcheck", update.revision)
        try:
            blocker = await self._jobs.run(
                name, update.owner, nodes[0], _pod(view, spec, trial=True), PREFLIGHT_SECONDS, trial=True
            )
        except MaintenanceFailed as failure:
            return _status(update, FirmwareState.ERROR, [f"no node was touched, since {failure}"])
        if blocker:
            return _status(update, FirmwareState.CHECKING, [f"checking the content: {blocker}"])
        return _status(update, FirmwareState.DRAINING, [], allNodes=nodes, pendingNodes=nodes)


def _read(items: Sequence[Json]) -> Iterator[_Update | UnreadableResource]:
    for item in sorted(items, key=lambda item: item["metadata"]["creationTimestamp"]):
        revision = digest(
            item["metadata"]["uid"], [item["spec"].get(name) for name in IMMUTABLE_WHILE_RUNNING]
        )
        try:
            status = FirmwareStatus.model_validate(item.get("status", {}))
            spec = FirmwareSpec.model_validate(item["spec"])
            yield _Update(item, spec, revision, status if status.revision == revision else FirmwareStatus())
        except ValidationError as error:  # Only another release's CRD lets that in.
            yield UnreadableResource(
                GPU_FIRMWARE_UPDATE, item, f"firmware/{item['metadata']['name']}", unreadable_reason(error)
            )


def _pod(view: FleetSnapshot, spec: FirmwareSpec, *, trial: bool = False) -> Json:
    tool: Json = {"image": spec.updater_image, "command": flash_command(spec)}
    if (secret := spec.amc_credentials_secret) and not trial:
        keys = {"AMC_USERNAME": "username", "AMC_PASSWORD": "password"}
        tool["env"] = [
            {"name": n, "valueFrom": {"secretKeyRef": {"name": secret, "key": k}}} for n, k in keys.items()
        ]
        tool["terminationMessagePolicy"] = "File"  # What it prints must not reach a status.
    files = [
        "update.sh",
        *("=".join(filter(None, (own.filename, own.checksum))) for own in spec.content.files),
    ]
    return job_pod.base(view, spec.image_pull_secret) | job_pod.intel(
        view, tool, spec.content.container_image, files, trial=trial
    )


def _progress(view: FleetSnapshot, update: _Update, waiting: WaitReasons) -> Json:
    everyone, messages = update.status.node_infos.all_nodes, []
    lists: dict[str, list[str]] = {
        key: [] for key in ("pending", "draining", "updating", "completed", "error")
    }
    for name in everyone:
        outcome, current = (
            view.state(name).outcome(update.owner, update.revision),
            view.active(name, update.owner),
        )
        if current:
            key, why = (
                "updating" if current.step.reached(MaintenanceStep.ACTING) else "draining",
                current.blocker,
            )
        elif outcome:
            key, why = "error" if outcome.failure else "completed", outcome.failure or ""
        elif name in view.nodes:
            key, why = "pending", waiting.get((update.owner, name), "")
        else:  # The Node has gone, and has taken its record along.
            key, why = "completed" if name in update.status.node_infos.completed_nodes else "", ""
        lists.get(key, []).append(name)
        messages += [(key == "pending", f"{name}: {why}")] if why else []
    under_way = lists["draining"] or lists["updating"]
    if lists["error"]:
        state = (
            FirmwareState.ERROR
            if update.status.state is FirmwareState.ERROR_CLEANUP and not under_way
            else FirmwareState.ERROR_CLEANUP
        )
    elif under_way:
        state = FirmwareState.UPDATING if lists["updating"] else FirmwareState.DRAINING
    elif not lists["pending"]:
        state = (
            FirmwareState.COMPLETED if update.status.state is FirmwareState.CLEANUP else FirmwareState.CLEANUP
        )
    else:
        state = (
            FirmwareState.CANARY_DONE
            if update.spec.update_method == "canary" and len(lists["completed"]) == 1
            else FirmwareState.DRAINING
        )
    jobs = [update.job(name) for key in ("updating", "completed", "error") for name in lists[key]]
    infos = {f"{key}Nodes": names for key, names in lists.items()}
    return _status(
        update, state, [text for _, text in sorted(messages)], allNodes=everyone, jobs=jobs, **infos
    )


def _status(update: _Update, state: FirmwareState, messages: Sequence[str], **infos: list[str]) -> Json:
    fields: Json = {"state": state, "revision": update.revision, "nodeInfos": infos}
    fields["messages"] = [text[:1024] for text in messages[:_MAX_MESSAGES]]
    return FirmwareStatus.model_validate(fields).model_dump(mode="json", by_alias=True)
