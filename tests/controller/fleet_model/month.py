"""A seeded month of failures, bad programs, technicians and controller kills, and the loop that runs it."""

import random
from collections import Counter
from typing import NamedTuple

from gpuyard.api.gpuremediation.names import RESUME_ANNOTATION, State
from gpuyard.controller.cache.policy import FINALIZER
from tests.controller.fleet_model import agent
from tests.controller.fleet_model.api import ControllerKilled
from tests.controller.fleet_model.clock import DAY, HOUR, MINUTE, START, TICK
from tests.controller.fleet_model.controller import Controller, ViewMemo
from tests.controller.fleet_model.fleet import GPUS_A_NODE, Fleet
from tests.controller.fleet_model.hardware import (
    DOUBLE_BIT_ERROR,
    LOST,
    REMAP_FAILURE,
    Trouble,
    Truth,
    Workload,
)

MAX_UNAVAILABLE = 5

# These are the counts of Llama 3's unplanned stops in 54 days on 16,384 GPUs that have a hardware cause.
LLAMA_3 = {
    "GPU": 148,
    "HBM": 72,
    "switch or cable": 35,
    "SRAM": 19,
    "GSP": 17,
    "NIC": 7,
    "silent": 6,
    "thermal": 6,
}
_FAILURES_A_GPU_DAY = sum(LLAMA_3.values()) / 54 / 16_384
# Llama 3's paper gives neither the Xids nor the cures, so these are ours.
_XIDS = {"GPU": (LOST, LOST, 62, 109, 140), "HBM": (DOUBLE_BIT_ERROR, 95), "SRAM": (95,), "GSP": (119, 120)}
_TRUTHS = {Truth.RESET: 45, Truth.REBOOT: 25, Truth.NEVER: 12, Truth.HIDDEN: 8, Truth.RECURRING: 10}
_APPLICATION_XIDS = (13, 31, 43, 45, 94)
_CONTEXT_SWITCH_TIMEOUT = 109
_BURST_SHARE = 0.12
_CHANCE_OF_KILL = 0.005
"""The chance that the controller dies just before a write, and again just after it."""
# Recurring faults from the month's last days need this long to be found out.
_RUN_OUT_DAYS = 20


class Settings(NamedTuple):
    seed: int
    nodes: int = 500
    days: int = 30
    failing_as_gpus: int = 8000
    """The fleet has as many failures as this many of Llama 3's GPUs would have."""


class Month:
    def __init__(self, clock, settings):
        self.fleet = Fleet(clock, settings.nodes, MAX_UNAVAILABLE)
        self.counts = self.fleet.counts
        self.causes = Counter()
        self._clock = clock
        self._settings = settings
        self._rng = random.Random(settings.seed)
        # The controller's luck is apart, so that a change of its writes does not change the month's causes.
        self._luck = random.Random(f"controller {settings.seed}")
        self._untouched = self._rng.sample(list(self.fleet.cards.values()), len(self.fleet.cards))
        self._memo = ViewMemo()
        self._controller = None
        spec = {
            "resourceRegistration": "dra",
            "health": {"remediation": {"mode": "auto", "allowReboot": True}},
            "disruption": {"maxUnavailable": MAX_UNAVAILABLE},
        }
        metadata = {"name": "default", "finalizers": [FINALIZER]}
        self.fleet.api.put("clusterpolicies", {"metadata": metadata, "spec": spec})
        self.fleet.api.watchers["gpuremediations"].append(self._read_remediation)
        self._place_workloads()
        self._plan()

    async def run(self):
        clock, fleet = self._clock, self.fleet
        end = START + (self._settings.days + _RUN_OUT_DAYS) * DAY
        clock.after(TICK, self._start_controller)
        while clock.now < end:
            clock.run_due_events()
            fleet.run_agents()
            if self._controller:
                try:
                    await self._controller.step(self._luck)
                except ControllerKilled:
                    self._kill_controller()
            fleet.oracle.after_step()
            self.counts["steps"] += 1
            due = min(clock.next_event, self._controller.due if self._controller else end, end)
            clock.now = clock.now + TICK if fleet.has_agent_work else max(due, clock.now + TICK)
        fleet.oracle.at_end(fleet.cards.values())

    def _start_controller(self):
        self._controller = Controller(self.fleet, self._memo, lambda: self._luck.random() < _CHANCE_OF_KILL)
        self.fleet.on_unwatched_change = self._controller.maintenance.trigger

    def _kill_controller(self):
        if self._controller:
            self.counts["kills"] += 1
            self._controller.stop_watching()
            self._controller = None
            self._clock.after(self._luck.uniform(15, 90), self._start_controller)

    # The plan

    def _place_workloads(self):
        """Four in five nodes are busy, with jobs of 1 to 64 nodes."""
        nodes = list(self.fleet.nodes.values())
        busy = nodes[: len(nodes) * 4 // 5]
        while busy:
            size = min(self._rng.choice((1, 2, 4, 8, 16, 64)), len(busy))
            workload = Workload(f"job-{len(busy)}", size * GPUS_A_NODE)
            for node in (busy.pop() for _ in range(size)):
                for slot in node.slots:
                    slot.workload = workload

    def _plan(self):
        rng, settings = self._rng, self._settings

        def some_time(action, *arguments):
            self._clock.after(rng.uniform(HOUR, settings.days * DAY), action, *arguments)

        failures = _FAILURES_A_GPU_DAY * settings.failing_as_gpus * settings.days
        for cause, stops in LLAMA_3.items():
            for _ in range(round(failures * stops / sum(LLAMA_3.values()))):
                self.causes[cause] += 1
                some_time(self._fail, self._untouched.pop(), cause, random.Random(rng.random()))
        busy = [slot for slot in self.fleet.slots.values() if slot.workload]
        for slot in rng.sample(busy, len(busy) // 50):
            some_time(self._raise_application_xids, slot, rng.choice(_APPLICATION_XIDS))
        for name in ("buggy-1", "buggy-2"):
            some_time(self._crash, self._reserve_for_bad_program(name), 4)
        nodes = {card.slot.node: card for card in self._untouched}
        some_time(self._burst, rng.sample(list(nodes.values()), round(settings.nodes * _BURST_SHARE)))
        for _ in range(settings.days // 3):
            some_time(self._kill_controller)

    def _reserve_for_bad_program(self, name):
        by_node = {card.slot.node: card for card in self._untouched[-20:]}
        cards = list(by_node.values())[:4]
        workload = Workload(name, len(cards))
        for card in cards:
            self._untouched.remove(card)
            card.slot.workload = workload
        return [card.slot for card in cards]

    # What goes wrong

    def _fail(self, card, cause, rng):
        slot = card.slot
        if not slot.node.is_up:
            self._clock.after(10 * MINUTE, self._fail, card, cause, rng)
        elif cause in ("switch or cable", "NIC"):
            self._set_network_fault(slot, True)
            self._clock.after(rng.uniform(HOUR, 8 * HOUR), self._set_network_fault, slot, False)
        elif cause == "silent":
            card.trouble = Trouble(Truth.SILENT)
            self._clock.after(rng.uniform(HOUR, DAY), self._run_smoke_test, card)
        elif cause == "thermal":
            self._begin(card, Trouble(Truth.COOLING))
            self._clock.after(rng.uniform(HOUR, DAY), self.fleet.cure, card)
        else:
            self._begin(card, _trouble(cause, rng))
            self.counts[f"cards: {card.truth.name.lower()}"] += 1
            if rng.random() < 0.1:  # A technician who is at hand tries the card in another node.
                self._clock.after(2 * MINUTE, self._move, card)

    def _begin(self, card, trouble):
        card.trouble = trouble
        self.fleet.show_symptom(card)

    def _set_network_fault(self, slot, is_faulty):
        slot.has_network_fault = is_faulty
        self.fleet.wake_agent(slot.node)

    def _raise_application_xids(self, slot, xid):
        for _ in range(10):
            self.counts["application Xids"] += 1
            agent.receive_xid(slot, xid, self._clock.now)
        self.fleet.wake_agent(slot.node)

    def _crash(self, slots, runs_left):
        """A program hangs each of its GPUs, so that they need a reset, and is then started again on them."""
        if not all(slot.pod and slot.is_offered and slot.node.is_up for slot in slots):
            self._clock.after(HOUR, self._crash, slots, runs_left)
            return
        for slot in (slot for slot in slots if not slot.card.trouble):
            self.counts["hardware Xids of programs"] += 1
            self._begin(slot.card, Trouble(Truth.RESET, _CONTEXT_SWITCH_TIMEOUT))
        if runs_left > 1:
            self._clock.after(4 * HOUR, self._crash, slots, runs_left - 1)

    def _burst(self, cards):
        """One cause, such as a bad push of firmware settings, hangs a GPU on many nodes at once."""
        for card in cards:
            if card.slot.node.is_up and not card.trouble:
                self.counts["cards in the burst"] += 1
                self._begin(card, Trouble(Truth.RESET, 119))
        self._clock.after(3 * MINUTE, setattr, self.fleet.oracle, "nothing_may_start", True)
        self._clock.after(2 * HOUR, self._resume)

    def _resume(self):
        self.fleet.oracle.nothing_may_start = False
        annotations = {RESUME_ANNOTATION: "true"}
        self.fleet.api.patch("clusterpolicies", "default", {"metadata": {"annotations": annotations}})

    # The technicians

    def _read_remediation(self, body, deleted):
        status = body.get("status", {})
        if deleted or status.get("state") != State.MARKED:
            return
        card = self.fleet.cards[status["gpu"]["uuid"]]
        if not card.is_marked:
            self.fleet.oracle.marked(card)
            card.is_marked = True
            self.counts["marked"] += 1
            self._clock.after(self._rng.uniform(DAY, 2 * DAY), self._replace, card)
            if self._rng.random() < 0.25:  # The card is taken for a spare.
                self._clock.after(6 * HOUR, self._move, card)

    def _run_smoke_test(self, card):
        """A job's owner has noticed wrong results, and an engineer tests the GPU."""
        if self.fleet.validate_on_request(card.slot):
            self.counts["smoke tests"] += 1
        else:
            self._clock.after(HOUR, self._run_smoke_test, card)

    def _move(self, card):
        other = self._untouched[0]
        if not card.slot:
            return
        if not (_is_idle(card.slot.node) and _is_idle(other.slot.node)):
            self._clock.after(MINUTE, self._move, card)
            return
        self._untouched.append(self._untouched.pop(0))
        self.counts["moves"] += 1
        self._insert({card.slot: other, other.slot: card})

    def _replace(self, card):
        slot = card.slot
        if not _is_idle(slot.node):
            self._clock.after(HOUR, self._replace, card)
            return
        card.slot = None
        self._insert({slot: self.fleet.new_card()})

    def _insert(self, cards_by_slot):
        for slot, card in cards_by_slot.items():
            slot.card, card.slot = card, slot
        for node in dict.fromkeys(slot.node for slot in cards_by_slot):
            self.fleet.power_cycle(node)


def _is_idle(node):
    return node.is_up and not node.running


def _trouble(cause, rng):
    [truth] = rng.choices(list(_TRUTHS), list(_TRUTHS.values()))
    xid = rng.choice(_XIDS[cause])
    if xid == LOST and truth is Truth.RESET:
        truth = Truth.REBOOT
    if cause == "HBM" and truth is Truth.NEVER and rng.random() < 0.5:
        xid = REMAP_FAILURE
    # Some faults are back within the day that escalation looks at, and some only the card's record catches.
    return Trouble(truth, xid, period=rng.choice((HOUR, 10 * HOUR, 30 * HOUR, 3 * DAY)))
