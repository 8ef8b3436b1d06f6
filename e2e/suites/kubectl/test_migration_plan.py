"""On seeded random pods, `migrate plan` is never more hopeful than the real scheduler after the move."""

import asyncio
import json
import random
from collections import Counter

from e2e.sandbox.kubeapi import pods
from e2e.sandbox.names import NVIDIA_GPU, SLOTS
from e2e.sandbox.waiting import until
from e2e.suites.kubectl.pods import is_held, submit, wait_placed
from gpuyard.api.modes import Mode
from gpuyard.cli.kubectl.commands.migrate.offer import read_offer
from gpuyard.cli.kubectl.commands.migrate.plan import predicted_offers
from gpuyard.cli.kubectl.commands.migrate.selection import select_nodes
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.simulator.partitions import write_mig

PODS = 80
CONFIG = "nvidia.com/device-plugin.config"
SLICED = "version: v1\nsharing: {timeSlicing: {resources: [{name: nvidia.com/gpu, replicas: 16}]}}"
SMALL_PROFILE_ID = 19
# The GPUs, what NVIDIA's plugin offers and what its feature discovery says. One config was never imported.
NODES = {
    "mig": ("h100", 7, {"product": "NVIDIA-H100-80GB-HBM3-MIG-1g.10gb", "count": "7", "replicas": "1"}),
    "sliced": ("l4:2", 32, {"product": "NVIDIA-L4-SHARED", "count": "2", "replicas": "16"}),
    "forgotten": ("a100", 4, {"product": "NVIDIA-A100-SXM4-40GB-SHARED", "count": "1", "replicas": "4"}),
}
VALUES = {
    **{f"nvidia.com/gpu.{key}": [node[2][key] for node in NODES.values()] for key in NODES["mig"][2]},
    "nvidia.com/gfd.timestamp": ["1"],
    "pool": list(NODES),
}


def a_requirement(chance):
    key = chance.choice(list(VALUES))
    value = chance.choice(VALUES[key])
    operators = ["In", "In", "NotIn", "Exists", "DoesNotExist", *(["Gt", "Lt"] * value.isdigit())]
    operator = chance.choice(operators)
    return {"key": key, "operator": operator, "values": [] if "Exist" in operator else [value]}


def a_pod(chance):
    fields = {"limits": {NVIDIA_GPU: chance.choice((1, 1, 1, 2))} if chance.random() < 0.3 else {}}
    if chance.random() < 0.6:
        fields["nodeSelector"] = {"pool": chance.choice(["sliced", *NODES])}
    if chance.random() < 0.8:
        fields["tolerations"] = [{"key": "partitioned", "operator": "Exists"}]
    terms = [{"matchExpressions": [a_requirement(chance)]} for _ in range(chance.choice((1, 1, 2)))]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    return fields | {"affinity": {"nodeAffinity": required}}


def offer_gpus(env, node, count):
    resources = {NVIDIA_GPU: count and str(count)}
    env.api.patch(f"{node.path}/status", {"status": {"capacity": resources, "allocatable": resources}})


def observe_cluster(env, configs):
    (configs / "sliced").write_text(SLICED)
    env.add_object("/api/v1/namespaces/gpuyard/configmaps", "configs", data={"sliced": SLICED})
    env.controller.change_policy(nvidia={"migStrategy": "single", "devicePluginConfigMap": "configs"})
    nodes = {}
    for pool, (gpus, count, discovered) in NODES.items():
        flags = "--mode=none", "--mig-strategy=single", f"--device-plugin-configs={configs}"
        node = nodes[pool] = env.add_schedulable_node(gpus, *flags)
        labels = {f"nvidia.com/gpu.{key}": value for key, value in discovered.items()}
        labels |= {"nvidia.com/gfd.timestamp": "1", "pool": pool, "gpuyard.dev/mode": "none"}
        node.set_labels(
            labels | ({"nvidia.com/mig.config": "all-1g.10gb"} if pool == "mig" else {CONFIG: pool})
        )
        offer_gpus(env, node, count)
    mig = nodes["mig"]
    write_mig(mig.host.root, SLOTS[0], [(SMALL_PROFILE_ID, start, [1]) for start in range(7)])
    env.api.patch(mig.path, {"spec": {"taints": [{"key": "partitioned", "effect": "NoSchedule"}]}})
    for node in nodes.values():
        node.wait_for_phases(*["Ready"] * len(node.host.machine.cards))
    until("the instances", lambda: "MIG-" in json.dumps(mig.physical_gpus()))
    return list(nodes.values())


def ask(env, question):
    async def run():
        async with Session(str(env.cluster.kubeconfig), None, 60) as session:
            client = await session.client()
            return await question(client, await select_nodes(client, [], None))

    return asyncio.run(run())


async def predicted(client, selection):
    return await predicted_offers(client, selection, dict.fromkeys(selection.nodes, Mode.DRA))


async def offered(client, selection):
    return {name: await read_offer(client, node) for name, node in selection.nodes.items()}


def test_the_scheduler_places_every_pod_that_the_plan_passed(env, tmp_path):
    nodes = observe_cluster(env, tmp_path)
    chance = random.Random(0)
    for number in range(PODS):
        submit(env, f"pod-{number}", schedulingGates=[{"name": "test"}], **a_pod(chance))
    plan = json.loads(env.kubectl_gpu("migrate", "plan", "--to=dra", "-ojson", code=3).stdout)
    assert plan["unknown"] == []
    verdicts = {}
    for entry in plan["manifests"]:
        name = entry["manifest"].removeprefix("Pod/")
        if verdicts.get(name, "runs") == "runs":
            verdicts[name] = entry["verdict"]
    promised = ask(env, predicted)

    for node in nodes:  # This is what the vendor's plugin and Node Feature Discovery leave behind.
        offer_gpus(env, node, None)
        node.set_labels({key: None for key in VALUES if key != "pool"} | {"gpuyard.dev/mode": "dra"})
    until("the nodes to offer what was predicted", lambda: ask(env, offered) == promised)
    assert sorted(offer.resources[NVIDIA_GPU] for offer in promised.values()) == [1, 7, 32]

    for name in verdicts:
        env.api.patch(f"{pods('default')}/{name}", {"spec": {"schedulingGates": None}})
    for name, verdict in verdicts.items():
        if verdict == "runs":
            wait_placed(env, name)
        elif verdict == "breaks":
            assert is_held(env, name), name
    counts = Counter(verdicts.values())
    with_gpus = [entry for entry in plan["manifests"] if entry["needs"] == NVIDIA_GPU]
    passed_with_gpus = [
        entry for entry in with_gpus if verdicts[entry["manifest"].removeprefix("Pod/")] == "runs"
    ]
    assert min(counts["runs"], counts["breaks"], len(passed_with_gpus)) >= 5, counts
