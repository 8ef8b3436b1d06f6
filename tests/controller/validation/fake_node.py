"""A node with three GPUs, whose validation pods a test ends in place of the kubelet."""

import asyncio
import json
import time

from gpuyard.api.maintenance import MAINTENANCE_ANNOTATION, VALIDATE_ANNOTATION
from gpuyard.api.timestamps import timestamp
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.controller.maintenance.validation_run import last_validation
from gpuyard.controller.validation import reconciler
from gpuyard.controller.validation.runner import ValidationRunner
from gpuyard.controller.validation.subject import SUBJECT_ANNOTATION
from gpuyard.domain.validation_request import request_value
from gpuyard.kube import kinds
from tests.controller.maintenance.fake_cluster import NAMESPACE, FakeApi, FakeContext
from tests.samples import SAMPLES

A, B, C = SLOTS = [f"0000:{bus}:00.0" for bus in ("18", "19", "3b")]
FOLLOWED = {"id": "f1", "kind": "XidError", "action": "Validate", "origin": "other/0000:18:00.0"}
BURN = {"name": "burn", "image": "registry.test/burn:1"}


class Api(FakeApi):
    async def create(self, path, body, *, dry_run=False):
        created = await super().create(path, body)
        created["metadata"]["creationTimestamp"] = timestamp()
        return created

    async def get_text(self, path, _):
        assert "/log?container=stage-" in path
        return "warming up\n\x1b[32m412 TFLOPS\n"


def ended(code=0, message=""):
    times = {"startedAt": timestamp(), "finishedAt": timestamp()}
    return {"terminated": {"exitCode": code, "message": message, **times}}


def running(seconds):
    return {"running": {"startedAt": timestamp(time.time() - seconds)}}


def report(failing=None):
    """Return the state of a built-in container in which the stage `failing` has failed."""
    stages = [
        {
            "vendor": "nvidia",
            "name": name,
            "result": "failed" if name == failing else "passed",
            "message": "m",
        }
        for name in ("injection", "cuda", "peer-to-peer", "rdma")
    ]
    return ended(int(bool(failing)), json.dumps(stages))


class FakeNode:
    def __init__(self, mode="dra", api=None, **validation):
        self.context = FakeContext(api or Api(), resourceRegistration=mode, validation=validation)
        self.api = self.context.api
        self.context.add_node()["metadata"]["annotations"] = {}
        self.context.gpus += [None] * len(SLOTS)
        for slot in SLOTS:
            self.set_gpu(slot)
        self.runner = ValidationRunner(self.context)

    def set_gpu(self, slot, *, faults=(), uuid=None, partition=None, **conditions):
        """Each of `conditions` is a condition's status, or its status and its reason."""
        body = json.loads((SAMPLES / "resources/physicalgpus.json").read_text())
        body["metadata"] |= {"name": slot, "generation": 1, "annotations": {"gpuyard.dev/node": "node"}}
        status = body["status"]
        status["pciInfo"]["address"] = slot
        status["nodeInfo"]["gpuCount"] = len(SLOTS)
        status["currentState"]["gpuUUID"] = uuid or slot
        status["currentState"]["partition"] = partition or {}
        status["faults"] = list(faults)
        if faults:
            conditions.setdefault("HardwareHealthy", "False")
        for condition in status["conditions"]:
            condition["status"], _, reason = conditions.get(condition["type"], condition["status"]).partition(
                " "
            )
            condition["reason"] = reason or condition["reason"]
        self.context.gpus[SLOTS.index(slot)] = PhysicalGpuView.from_object(body)

    def request(self, *slots):
        self._annotate(VALIDATE_ANNOTATION, request_value("id", slots))

    def enter_validating(self, heals):
        current = {"owner": "o", "revision": "1", "vendor": "nvidia", "step": "Validating"}
        current |= {"started": 1, "since": 2, "expected": SLOTS, "heals": heals}
        self._annotate(MAINTENANCE_ANNOTATION, json.dumps({"current": current}))

    def due_runs(self):
        snapshot = FleetSnapshot.from_cache(self.context)
        return reconciler._runs_for_maintenance(snapshot) + reconciler._runs_that_are_due(snapshot)

    def advance(self):
        """Advance the one run that is due, and return its record if it has ended."""

        async def step():
            pods = await self.runner.pods.by_name()
            if await self.runner.advance(FleetSnapshot.from_cache(self.context), run, pods):
                await self.runner.prune()
                return last_validation(NodeView.from_object(self.context.node()))
            return None

        (run,) = self.due_runs()
        return asyncio.run(step())

    @property
    def pods(self):
        """The validation pods, by the slots that they test."""
        return {
            tuple(gpu["address"] for gpu in json.loads(subject)["gpus"]): pod
            for pod in self.api.of_kind(kinds.POD)
            if (subject := pod["metadata"]["annotations"][SUBJECT_ANNOTATION])
        }

    def claim(self, *slots):
        name = self.pods[slots]["metadata"]["name"]
        return self.api.objects[kinds.RESOURCE_CLAIM.path(NAMESPACE, name)]

    def set_states(self, slots, *states):
        """Give the containers of the pod for `slots` these states, in the order in which they run."""
        pod = self.pods[tuple(slots)]
        names = [container["name"] for container in pod["spec"]["initContainers"] + pod["spec"]["containers"]]
        statuses = [{"name": name, "state": state} for name, state in zip(names, states, strict=False)]
        pod["status"] = {"containerStatuses": statuses}

    def _annotate(self, key, value):
        self.context.node()["metadata"]["annotations"][key] = value
