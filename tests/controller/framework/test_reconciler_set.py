"""How the reconcilers' conditions are merged, and how their teardown excludes their reconciles."""

import asyncio
from types import SimpleNamespace

from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.framework.reconciler import Reconciler
from gpuyard.controller.framework.reconciler_set import ReconcilerSet

GOOD = ConditionResult("True", "Good", "")
BAD = ConditionResult("False", "Bad", "")


class Recorder(Reconciler):
    def __init__(self, reconcilers, conditions=None):
        context = SimpleNamespace(client=SimpleNamespace(timeout=10), cache=None, reconcilers=reconcilers)
        super().__init__(context, "recorder")
        self.calls = []
        self.results = conditions or {}
        reconcilers.add(self)

    async def reconcile(self):
        self.calls.append("reconcile")

    def conditions(self):
        return self.results

    async def tear_down(self, spec):
        self.calls.append("tear_down")


def merged(*contributions, stored=None):
    reconcilers = ReconcilerSet()
    for conditions in contributions:
        Recorder(reconcilers, conditions)
    return reconcilers.conditions(stored or {})


def test_a_failure_outranks_another_reconcilers_success():
    assert merged({"Shared": GOOD}, {"Shared": BAD}, {"Shared": GOOD}) == {"Shared": BAD}


def test_an_unknown_result_keeps_the_stored_condition():
    assert merged({"Slow": None, "New": None}, stored={"Slow": BAD}) == {"Slow": BAD}


def test_a_condition_that_nobody_reports_is_removed():
    assert merged({}, stored={"Old": GOOD}) == {}


def test_only_a_change_of_a_condition_is_announced():
    reconcilers = ReconcilerSet()
    recorder = Recorder(reconcilers, {"Ready": GOOD})
    announced = []
    reconcilers.on_conditions_change(lambda: announced.append(recorder.results["Ready"]))
    for result in (GOOD, GOOD, BAD):
        recorder.results = {"Ready": result}
        reconcilers.check_conditions()
    assert announced == [GOOD, BAD]


def test_no_reconcile_runs_between_a_teardown_and_the_removal_of_the_finalizer():
    reconcilers = ReconcilerSet()
    recorder = Recorder(reconcilers)

    async def scenario():
        async with reconcilers.torn_down(spec=None):
            running = asyncio.create_task(recorder.run())
            await asyncio.sleep(0)  # This lets the loop start its first step.
            recorder.calls.append("finalizer removed")
        await recorder.loop.run_and_wait()
        running.cancel()

    asyncio.run(scenario())
    assert recorder.calls[:3] == ["tear_down", "finalizer removed", "reconcile"]
