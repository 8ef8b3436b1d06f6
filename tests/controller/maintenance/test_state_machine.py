"""The maintenance engine against a model of the API server, with kills and errors at every call."""

import asyncio
import json
import random
from collections import Counter
from contextlib import suppress
from functools import partial

import pytest

from gpuyard.api.errors import GpuyardError
from gpuyard.api.maintenance import MAINTENANCE_ANNOTATION, MaintenanceStep
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.disruption.budget import DisruptionBudget
from gpuyard.controller.maintenance.rollout import (
    EMPTY_STATE,
    DrainOptions,
    MaintenanceFailed,
    MaintenancePostponed,
    NodeTask,
    Rollout,
    RolloutStrategy,
)
from gpuyard.controller.maintenance.state_machine import MaintenanceStateMachine
from gpuyard.kube.errors import ApiError

NODES = "/api/v1/nodes/"
THEIRS = {"key": "theirs", "effect": "NoSchedule"}
MANNERS = {
    "driver/a": RolloutStrategy(canaries=2, max_parallel=3, keeps_failed=True, action_timeout=20),
    "firmware/b": RolloutStrategy(canaries=1, taint="flashing", gpu_drain=DrainOptions(30)),
    "recovery/c": RolloutStrategy(gpu_drain=DrainOptions(5), node_drain=DrainOptions(5)),
}


class Killed(Exception):
    """Nothing that the process does from here on has any effect."""


def merged(old, change):
    if not isinstance(change, dict):
        return change
    new = (old or {}) | {key: merged((old or {}).get(key), value) for key, value in change.items()}
    return {key: value for key, value in new.items() if value is not None}


class World:
    """The API server, the nodes' side of each step, and the controller's process."""

    def __init__(self, seed, nodes, limit, mishaps=0.0):
        self.chance, self.limit, self.mishaps = random.Random(seed), limit, mishaps
        self.names = [f"node-{number:03}" for number in range(nodes)]
        self.by_hand = set(self.chance.sample(self.names, nodes // 10))
        ready = {"conditions": [{"type": "Ready", "status": "True"}]}
        self.objects = {
            NODES + name: {
                "metadata": {"name": name, "resourceVersion": "0"},
                "spec": {"unschedulable": True, "taints": [THEIRS]} if name in self.by_hand else {},
                "status": ready,
            }
            for name in self.names
        }
        self.watched = {name: NodeView.from_object(self.objects[NODES + name]) for name in self.names}
        self.now, self.dead, self.hit, self.doing, self.acted = 0.0, False, Counter(), None, set()
        self.obstacle = lambda *_: None
        self.blockers = {}
        self.restart()

    def restart(self):
        self.dead = False
        self.engine = MaintenanceStateMachine(
            self, DisruptionBudget(self, "gpuyard"), self, lambda *_: None, self.clock
        )

    def clock(self):
        self.now += 0.001
        return self.now

    async def turn(self, manners, revision="1"):
        self.now += 1
        for name in self.names:  # A watch lags.
            if self.chance.random() < 0.5:
                self.watched[name] = NodeView.from_object(self.objects[NODES + name])
        try:
            with suppress(GpuyardError):
                await self.engine.refresh(self.watched)
                rollouts = list(map(partial(self.rollout, revision), manners.items()))
                return await self.engine.advance(rollouts, self.watched, self.limit)
        except Killed:
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
            self.restart()

    def rollout(self, revision, work):
        owner, manner = work
        left = (n for n in self.names if not self.engine.states.get(n, EMPTY_STATE).outcome(owner, revision))
        return Rollout(
            owner, revision, "nvidia", manner, dict.fromkeys(left, NodeTask(["slot"])), None, self.names
        )

    def record(self, name):
        return json.loads(
            self.objects[NODES + name]["metadata"].get("annotations", {}).get(MAINTENANCE_ANNOTATION, "{}")
        )

    def active(self):
        return {name: own["current"] for name in self.names if "current" in (own := self.record(name))}

    def assert_nothing_is_left(self):
        for name in self.names:
            body = self.objects[NODES + name]
            assert body["spec"] == (
                {"unschedulable": True, "taints": [THEIRS]} if name in self.by_hand else {}
            )
            assert not body["metadata"].get("labels")
        assert not self.engine._budget.disrupted

    # The API server

    async def mishap(self):
        await asyncio.sleep(0)
        if not self.dead and (draw := self.chance.random()) < self.mishaps:
            self.dead = draw < self.mishaps / 3
            self.hit[self.doing, self.dead] += 1
            if not self.dead:
                raise ApiError(503, "overloaded")
        if self.dead:
            raise Killed

    async def find(self, path):
        await self.mishap()
        return self.objects.get(path)

    async def patch(self, path, change):
        return await self.replace(path, merged(self.objects[path], change))

    async def create(self, path, body):
        return await self.replace(f"{path}/{body['metadata']['name']}", body)

    async def replace(self, path, body):
        await self.mishap()
        version = self.objects.get(path, {"metadata": {}})["metadata"].get("resourceVersion")
        if body["metadata"].get("resourceVersion") != version:
            raise ApiError(409, "it has changed")
        self.objects[path] = stored = merged(
            body, {"metadata": {"resourceVersion": f"{int(version or 0) + 1}"}}
        )
        notes = (self.objects[NODES + name]["metadata"].get("annotations", {}) for name in self.names)
        assert sum('"current"' in own.get(MAINTENANCE_ANNOTATION, "") for own in notes) <= self.limit
        await self.mishap()  # It was stored, and the answer is lost.
        return stored

    # The steps

    async def work(self, node, current, rollout):
        self.doing = current.step
        await self.mishap()
        assert self.objects[NODES + node]["spec"].get("unschedulable", False) is rollout.strategy.cordons
        if node in self.blockers:
            raise MaintenancePostponed
        if current.step is MaintenanceStep.ACTING:
            self.acted.add((node, current.owner))
        return self.obstacle(node, current)

    async def blocker(self, node, rollout):
        return self.blockers.get(node)

    async def unfinished(self, node):
        return None

    def sound(self, node, vendor):
        return ["slot"]

    def is_proven(self, node, vendor):
        return True


def run(world, manners, turns=1, revision="1"):
    async def all_of_them():
        return [await world.turn(manners, revision) for _ in range(turns)][-1]

    return asyncio.run(all_of_them())


@pytest.mark.parametrize("seed", [1, 2])
def test_kills_and_errors_never_exceed_the_budget_or_leave_a_mark(seed):
    world = World(seed, 100, limit=6, mishaps=0.02)

    def obstacle(_, current):
        if (draw := world.chance.random()) < 0.01:
            raise MaintenanceFailed("it broke")
        slow = current.owner == "recovery/c" and current.step is MaintenanceStep.EVICTING
        return "not yet" if draw < (0.9 if slow else 0.1) else None

    world.obstacle = obstacle
    run(world, MANNERS, 30, revision="abandoned")
    for _ in range(100):
        run(world, MANNERS, 20)
        if all(len(world.record(name).get("done", ())) == 3 for name in world.names) and not world.active():
            break
    world.mishaps = 0
    run(world, MANNERS, 2)
    outcomes = [(n, owner, own) for n in world.names for owner, own in world.record(n)["done"].items()]
    assert [own["revision"] for *_, own in outcomes] == ["1"] * 300
    assert {(name, owner) for name, owner, own in outcomes if "failure" not in own} <= world.acted
    assert set(world.hit) >= {(step, killed) for step in MaintenanceStep for killed in (True, False)}
    world.assert_nothing_is_left()


@pytest.mark.parametrize("step", [own for own in MaintenanceStep if own is not MaintenanceStep.DRAINING])
def test_work_that_is_called_off_gives_its_nodes_back_from_any_step(step):
    world = World(0, 20, limit=20)
    world.obstacle = lambda _, current: "stuck" if current.step is step else None
    run(world, {"firmware/b": RolloutStrategy(taint="flashing")})
    assert [own["step"] for own in world.active().values()] == [step] * 20
    world.restart()
    run(world, {})
    world.assert_nothing_is_left()


def test_a_failed_canary_stops_the_rest_until_the_spec_changes():
    world, manners = World(0, 10, limit=5), {"driver/a": MANNERS["driver/a"]}
    world.obstacle = lambda _, now: (
        "it crashes" if (now.revision, now.step) == ("1", MaintenanceStep.ACTING) else None
    )
    assert set(run(world, manners).values()) == {"the canaries come first: node-000, node-001"}
    assert set(run(world, manners, 25).values()) == {"the canary node-000 has failed"}
    assert [own["blocker"] for own in world.active().values()] == ["after 20 s of Acting: it crashes"] * 2
    assert run(world, manners, 3, revision="2") == {}
    world.assert_nothing_is_left()


def test_a_blocked_node_takes_no_place_and_gives_back_one_that_it_had():
    world, manners = World(0, 3, limit=1), {"firmware/b": RolloutStrategy()}
    world.obstacle = lambda name, _: "its pods are ending" if name == "node-000" else None
    run(world, manners)
    assert list(world.active()) == ["node-000"]
    world.blockers = {"node-000": "default/notebook"}
    blocked = {("firmware/b", "node-000"): "default/notebook"}
    assert run(world, manners, 6) == world.engine.blocked == blocked
    assert {name for name, _ in world.acted} == {"node-001", "node-002"}
    world.assert_nothing_is_left()


def test_work_of_one_step_leaves_its_node_schedulable_and_stops_at_a_node_that_is_kept():
    world = World(0, 3, limit=2)
    world.obstacle = lambda *_: "it hangs"
    manner = RolloutStrategy(
        steps=[MaintenanceStep.ACTING],
        cordons=False,
        action_timeout=2,
        keeps_failed=True,
        stops_at_failure=True,
    )
    run(world, {"a": manner}, 4)
    world.limit = 3
    assert run(world, {"a": manner}) == {("a", "node-002"): "node-000 has failed"}
    assert not world.objects[f"{NODES}node-000"]["metadata"]["labels"]
    world.obstacle = lambda _, current: (
        None if current.step is MaintenanceStep.ACTING else "it is not its step"
    )
    assert run(world, {"a": manner}, 3) == {}
    world.assert_nothing_is_left()


def test_a_record_from_a_later_release_is_left_alone_and_named():
    world = World(0, 1, limit=1)
    world.objects[f"{NODES}node-000"]["metadata"]["annotations"] = {MAINTENANCE_ANNOTATION: '{"version": 2}'}
    (why,) = run(world, {"a": RolloutStrategy()}, 8).values()
    assert ("not a record of version 1" in why, world.record("node-000")) == (True, {"version": 2})
