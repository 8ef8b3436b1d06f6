"""The nodes around the controller: their agents, pods, Jobs and validations, acting on the hidden truth."""

from collections import Counter
from itertools import count

from gpuyard.api.maintenance import (
    MAINTENANCE_ANNOTATION,
    VALIDATION_ANNOTATION,
    AgentMaintenanceMode,
    MaintenanceStep,
    maintenance_mode_label,
)
from gpuyard.api.timestamps import timestamp
from gpuyard.controller.maintenance.validation_run import validation_token
from gpuyard.domain.healthrecord.card_faults import by_gpu_id, recorded_card
from gpuyard.domain.node_annotations import ValidationRecord, parse_maintenance_state, to_annotation
from gpuyard.domain.validation_stages import GpuValidation, StageResult
from tests.controller.fleet_model import agent
from tests.controller.fleet_model.api import ApiServer
from tests.controller.fleet_model.clock import MINUTE
from tests.controller.fleet_model.hardware import Card, Node, Slot, Truth
from tests.controller.fleet_model.oracle import Oracle
from tests.controller.maintenance.fake_cluster import OWNED

GPUS_A_NODE = 4
"""Most reconciles read every GPU, so nodes of eight would double the time that a month takes."""

_POD_GRACE_SECONDS = 30
_JOB_SECONDS = 20
_BOOT_SECONDS = 4 * MINUTE
_AGENT_START_SECONDS = 40
_CHECK_SECONDS = 15
_VALIDATION_SECONDS = 50
_MODE_LABEL = maintenance_mode_label("nvidia")


class Fleet:
    def __init__(self, clock, node_count, max_unavailable):
        self.clock = clock
        self.api = ApiServer()
        self.oracle = Oracle(clock, max_unavailable)
        self.counts = Counter()
        self.cards = {}
        self.nodes = {}
        self.on_unwatched_change = lambda: None
        """Called when a pod or a Job has changed, which the controller would find by polling."""
        self._serials = count(10**6)
        self._recorded = {}
        self._changed = {}
        for number in range(node_count):
            self._add_node(Node(f"node-{number:03}"))
        self.slots = {slot.name: slot for node in self.nodes.values() for slot in node.slots}
        self.api.watchers["nodes"].append(self._node_changed)
        self.api.watchers["physicalgpus"].append(self._gpu_changed)
        self.api.watchers["gpucordons"].append(self._cordon_changed)
        self.api.watchers["gpuhealthrecords"].append(self._record_changed)
        self.api.watchers["jobs"].append(self._job_changed)

    @property
    def has_agent_work(self):
        return bool(self._changed)

    def wake_agent(self, node):
        self._changed[node.name] = node

    def delay_agent(self, node, seconds):
        node.agent_due = max(node.agent_due, self.clock.now + seconds)
        self.clock.after(seconds, self.wake_agent, node)

    def run_agents(self):
        changed, self._changed = self._changed, {}
        held = {cordon["spec"]["uuid"] for cordon in self.api.objects["gpucordons"].values()}
        card_faults = by_gpu_id(filter(None, self._recorded.values())) if changed else {}
        for node in changed.values():
            if node.is_up and node.agent_due <= self.clock.now:
                self._run_agent(node, held, card_faults)
                self._changed.pop(node.name, None)

    # What happens to the hardware

    def new_card(self):
        card = Card(f"GPU-{next(self._serials)}")
        self.cards[card.uuid] = card
        return card

    def show_symptom(self, card):
        card.trouble.shows = True
        if card.slot and card.trouble.xid:
            agent.receive_xid(card.slot, card.trouble.xid, self.clock.now)
        if card.slot:
            self.wake_agent(card.slot.node)

    def cure(self, card):
        card.trouble, card.cured_at = None, self.clock.now
        self.wake_agent(card.slot.node)

    def power_cycle(self, node):
        node.boots += 1
        node.is_up = True
        self.delay_agent(node, _AGENT_START_SECONDS)
        for slot in node.slots:
            self._end_pod(slot)
            self._repair(slot.card, by_reboot=True)
        self._report_node(node)

    def evict(self, pod_name):
        slot = self.slots[pod_name]
        self.counts["evictions"] += 1
        deadline = {"deletionTimestamp": timestamp(self.clock.now + _POD_GRACE_SECONDS)}
        slot.pod = pod = slot.pod | {"metadata": slot.pod["metadata"] | deadline}
        self.clock.after(_POD_GRACE_SECONDS, lambda: slot.pod is pod and self._end_pod(slot))

    def workloads_at(self, node, address, second):
        slot = next(slot for slot in self.nodes[node].slots if slot.address == address)
        had_pod = slot.workload and (slot.pod or slot.last_pod_ended >= second)
        return (
            [(f"jobs/{slot.name}", f"StatefulSet/{slot.workload.name}", slot.workload.gpus)]
            if had_pod
            else []
        )

    def _repair(self, card, *, by_reboot):
        if card.truth is Truth.RESET or (card.truth is Truth.REBOOT and by_reboot):
            self.cure(card)
        elif card.truth in (Truth.HIDDEN, Truth.RECURRING):
            card.trouble.shows = False
        elif card.truth is Truth.NEVER and by_reboot:
            self.show_symptom(card)

    def _come_back(self, card):
        card.trouble.is_coming_back = False
        if card.slot and card.slot.is_offered and card.slot.node.is_up:
            self.show_symptom(card)
        elif card.slot:
            self.wake_agent(card.slot.node)

    # The agent, the scheduler and the kubelet

    def _add_node(self, node):
        self.nodes[node.name] = node
        for position in range(GPUS_A_NODE):
            card = self.new_card()
            card.slot = Slot(node, f"0000:{0x18 + position:02x}:00.0", card)
            node.slots.append(card.slot)
        self.api.put("nodes", {"metadata": {"name": node.name, "labels": {}}, "spec": {}, "status": {}})
        self._report_node(node)

    def _report_node(self, node):
        others = self.api.objects["nodes"][node.name]["status"].get("conditions", [])[1:]
        conditions = [{"type": "Ready", "status": str(node.is_up)}, *others]
        status = {"conditions": conditions, "nodeInfo": {"bootID": node.boot_id}}
        self.api.patch("nodes", node.name, {"status": status})
        self.wake_agent(node)

    def _run_agent(self, node, held, card_faults):
        body = self.api.objects["nodes"][node.name]
        mode = body["metadata"]["labels"].get(_MODE_LABEL)
        now = self.clock.now
        for slot in node.slots:
            card = slot.card
            gpu, faults = agent.check(
                slot, self.api, card_faults, now, is_released=mode == AgentMaintenanceMode.RELEASED
            )
            is_out = bool(faults or card.is_lost or card.uuid in held)
            slot.is_offered = not (is_out or mode or body["spec"].get("unschedulable"))
            self.oracle.card_seen(card, is_out=is_out, is_offered=slot.is_offered)
            if slot.is_offered and slot.workload and not slot.pod:
                metadata = {"namespace": "jobs", "name": slot.name, "uid": f"{slot.name}-{now}", **OWNED}
                slot.pod = {"metadata": metadata, "spec": {}}
            if slot.is_offered and card.truth is Truth.RECURRING and not card.trouble.is_coming_back:
                card.trouble.is_coming_back = True
                self.clock.after(card.trouble.period, self._come_back, card)
            agent.publish(slot, self.api, gpu, faults, now, is_held=card.uuid in held)

    def _end_pod(self, slot):
        if slot.pod:
            slot.pod, slot.last_pod_ended = None, self.clock.now
            self.wake_agent(slot.node)
            self.on_unwatched_change()

    def _gpu_changed(self, body, _):
        self.wake_agent(self.slots[body["metadata"]["name"]].node)

    def _cordon_changed(self, body, _):
        self._wake_agent_of(body["spec"]["uuid"])

    def _record_changed(self, body, deleted):
        self._recorded[body["metadata"]["name"]] = None if deleted else recorded_card(body)
        self._wake_agent_of(body["status"]["card"]["uuid"])

    def _wake_agent_of(self, uuid):
        if slot := self.cards[uuid].slot:
            self.wake_agent(slot.node)

    # Jobs and validations

    def _node_changed(self, body, _):
        node = self.nodes[body["metadata"]["name"]]
        self.wake_agent(node)
        self.oracle.node_seen(node, is_cordoned=bool(body["spec"].get("unschedulable")))
        annotations = body["metadata"].get("annotations", {})
        active = parse_maintenance_state(annotations.get(MAINTENANCE_ANNOTATION)).current
        if active and active.step is MaintenanceStep.VALIDATING:
            token = validation_token(active)
            if token not in node.running and token not in annotations.get(VALIDATION_ANNOTATION, ""):
                node.running.add(token)
                tested = [(slot, slot.published[1]) for slot in node.slots if slot.address in active.heals]
                self.clock.after(_VALIDATION_SECONDS, self._end_validation, node, token, tested)

    def validate_on_request(self, slot):
        """Return False if the node is busy with something else."""
        node = slot.node
        if not node.is_up or node.running or not all(other.is_offered for other in node.slots):
            return False
        token = f"smoke-{self.clock.now}"
        node.running.add(token)
        self._end_validation(node, token, [(slot, ())])
        return True

    def _end_validation(self, node, token, tested):
        self.counts["validations"] += 1
        record = ValidationRecord(token=token, time=self.clock.now)
        for slot, faults in tested:
            is_bad = slot.card.symptom or slot.card.truth in (Truth.HIDDEN, Truth.SILENT)
            (record.failed_gpus if is_bad else record.passed_gpus).append(slot.address)
            result = StageResult.FAILED if is_bad else StageResult.PASSED
            ids = tuple(fault.id for fault in faults)
            card = slot.card.uuid if is_bad else None
            record.gpus.append(GpuValidation(slot.address, result, "tested", faults=ids, card=card))
        node.running.remove(token)
        annotations = {VALIDATION_ANNOTATION: to_annotation(record)}
        self.api.patch("nodes", node.name, {"metadata": {"annotations": annotations}})

    def _job_changed(self, job, deleted):
        if not deleted and "status" not in job:
            pod = job["spec"]["template"]["spec"]
            node, name = self.nodes[pod["nodeName"]], job["metadata"]["name"]
            node.running.add(name)
            self.clock.after(_JOB_SECONDS, self._run_job, node, name, pod["containers"][0])

    def _run_job(self, node, name, container):
        arguments = [*container.get("command", ()), *container.get("args", ())]
        outcome = "Complete"
        if f"--boot-id={node.boot_id}" in arguments and node.is_up:
            self.counts["reboots"] += 1
            self.oracle.rebooting(node)
            node.is_up = False
            self._report_node(node)
            self.clock.after(_BOOT_SECONDS, self.power_cycle, node)
        for slot in (slot for slot in node.slots if slot.address in arguments):
            self.counts["resets"] += 1
            self.oracle.resetting(slot)
            if slot.card.is_lost:
                outcome = "Failed"
            else:
                self._repair(slot.card, by_reboot=False)
        node.running.remove(name)
        self.delay_agent(node, _CHECK_SECONDS)
        self.api.patch("jobs", name, {"status": {"conditions": [{"type": outcome, "status": "True"}]}})
        self.on_unwatched_change()
