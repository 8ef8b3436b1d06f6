"""On seeded random fleets and claims, `explain` and the real scheduler agree on whether a claim fits."""

import asyncio
import random
from collections import Counter
from functools import partial

import pytest

from e2e.sandbox.kubeapi import CORDONS
from e2e.sandbox.manifests import MIG, mig_request, request
from e2e.sandbox.names import INTEL, NEUTRAL, NVIDIA, SLOTS
from e2e.sandbox.waiting import until
from e2e.suites.kubectl.pods import is_held, remove, submit, wait_placed
from gpuyard.cli.kubectl.commands.explain.explainer import Explainer
from gpuyard.cli.kubectl.shared.session import Session

CLAIMS = 40
MACHINES = ("h100:2", "h100:2,l4:2", "l4:3,flex170", "h100,flex170:2", "a100:2,l4", "gb200:4")
SELECTORS = (
    None,
    None,
    "device.attributes['gpuyard.dev'].model.lowerAscii().matches('h100|l4')",
    "device.attributes['gpuyard.dev'].memoryMiB > 30000",
    "device.capacity[device.driver].memory.compareTo(quantity('20Gi')) >= 0",
    "cel.bind(standard, device.attributes['resource.kubernetes.io'], standard.numaNode == 0)",
    f"has(device.attributes['{NVIDIA}'].driverVersion) && "
    f"device.attributes['{NVIDIA}'].cudaComputeCapability.isGreaterThan(semver('8.9.0'))",
    f"device.attributes['{INTEL}'].?family.orValue('none') != 'none'",
)
ATTRIBUTES = (
    "resource.kubernetes.io/pcieRoot",
    "gpuyard.dev/model",
    "gpuyard.dev/linkGroup",
    f"{NVIDIA}/parentUUID",
)


def a_request(chance, name):
    count = chance.choice((1, 1, 1, 2, 2, 3))
    match chance.choice(("whole", "whole", "whole", "mig", "mig", "all", "either")):
        case "mig":
            return mig_request(chance.choice(("1g.10gb", "2g.20gb", "3g.40gb", "4g.40gb")), name, count=count)
        case "all":
            return request(
                chance.choice((NVIDIA, INTEL)), name, chance.choice(SELECTORS), allocationMode="All"
            )
        case "either":
            forms = [
                {"name": f"form-{n}", "deviceClassName": device_class, "count": count}
                for n, device_class in enumerate((INTEL, MIG))
            ]
            return {"name": name, "firstAvailable": forms}
    tolerations = [{"operator": "Exists"}] if chance.random() < 0.15 else []
    class_ = chance.choice((NVIDIA, NVIDIA, NEUTRAL, INTEL))
    return request(class_, name, chance.choice(SELECTORS), count=count, tolerations=tolerations)


def is_published(node):
    slots = {
        device["attributes"]["resource.kubernetes.io/pciBusID"]["string"]
        for device in node.devices().values()
    }
    return slots == {card.address for card in node.host.machine.cards}


def build(env, chance, on_demand):
    groups = (
        {"vendor": "intel", "sharing": {"memoryMiB": 4096}},
        {"deviceIDs": ["0x27b8"], "sharing": {"shares": 2}},
    )
    env.put_layout(*groups[: chance.choice((1, 2))])
    flags = ["--mig-on-demand"] if on_demand else []
    nodes = [env.add_schedulable_node(gpus, *flags) for gpus in chance.sample(MACHINES, 3)]
    env.put_resource(CORDONS, "GPUCordon", "one", {"node": nodes[0].name, "slot": SLOTS[1], "reason": "test"})
    for node in nodes:
        node.wait_for_phases(*["Ready"] * len(node.host.machine.cards))
        until("its slices", partial(is_published, node))
    until("the taint", nodes[0].device_taints)


def predict(env, pod):
    async def run():
        async with Session(str(env.cluster.kubeconfig), None, 60) as session:
            return await Explainer(await session.client()).explain_allocation(pod)

    return asyncio.run(run())


@pytest.mark.parametrize("seed", range(2))
def test_explain_agrees_with_the_scheduler(env, seed):
    """Constraints are never combined with counters, which the scheduler then leaks (kubernetes#140431)."""
    chance = random.Random(seed)
    on_demand = seed % 2 == 1
    build(env, chance, on_demand)
    running = []
    verdicts = Counter()
    for name in (f"pod-{number}" for number in range(CLAIMS)):
        requests = [a_request(chance, f"request-{n}") for n in range(chance.choice((1, 1, 2)))]
        constraint = {"matchAttribute": chance.choice(ATTRIBUTES)}
        constraints = [constraint] if chance.random() < 0.4 and not on_demand else []
        pod = submit(env, name, *requests, constraints=constraints, schedulingGates=[{"name": "test"}])
        found = predict(env, pod)
        env.api.patch(f"/api/v1/namespaces/default/pods/{name}", {"spec": {"schedulingGates": None}})
        verdicts[found.fits] += 1
        print(name, requests, constraints, found)
        if found.fits:
            wait_placed(env, name)
            running.append(name)
        else:
            assert found.fits is False
            assert is_held(env, name) is True
            remove(env, name)
        if running and chance.random() < 0.25:
            remove(env, running.pop(chance.randrange(len(running))))
    assert min(verdicts[True], verdicts[False]) >= CLAIMS // 5
