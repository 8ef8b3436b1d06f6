"""Every fault under traffic: once each, or for SOAK_MINUTES. SOAK_SEED picks another order."""

import os
import random
import shutil
import sqlite3
import time
from contextlib import ExitStack, closing
from functools import partial

import pytest

from e2e.sandbox import product_image
from e2e.sandbox.cluster import Cluster
from e2e.sandbox.kubeapi import claims, pods
from e2e.sandbox.names import I915, NVIDIA_GPU
from e2e.sandbox.process_usage import descriptors, rss_mib
from e2e.sandbox.processes import why_no_namespaces
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.partitions.conftest import GATES
from e2e.suites.soak.faults import Plant
from e2e.suites.soak.isolation_checker import IsolationChecker
from e2e.suites.soak.traffic import CLAIMS, LIMITS, Traffic

SECONDS = float(os.environ.get("SOAK_MINUTES") or 0) * 60
SEED = int(os.environ.get("SOAK_SEED") or 0)
# MPS needs our image, which takes long to load.
KINDS = [kind for kind in (*CLAIMS, *LIMITS) if SECONDS or kind != "mps"]
MORE_MIB, MORE_DESCRIPTORS = 10, 10
LEDGER = "/api/v1/namespaces/gpuyard/configmaps/gpuyard-disruptions"


@pytest.fixture
def plant(simulate, tmp_path):
    if reason := why_no_namespaces():
        pytest.skip(reason)
    with Cluster(*(f"{gate}=true" for gate in GATES), blank=True) as cluster, cluster.space.network():
        cluster.install_accounts()
        cluster.kubectl("label", "namespace", "default", "resource.kubernetes.io/admin-access=true")
        plant = Plant(cluster, simulate, tmp_path).__enter__()
        try:
            plant.build(random.Random(SEED))
            if "mps" in KINDS:
                plant.rigs[0].node.ctr("images", "import", product_image.archive())
            yield plant
        finally:
            ExitStack.__exit__(plant, None, None, None)  # The cluster goes too, so nothing is tidied.
            for logs in cluster.folder.glob("**/logs") if SECONDS else ():
                shutil.copytree(logs, tmp_path / "logs" / logs.parent.name)


@pytest.mark.timeout(SECONDS + 900)
def test_no_gpu_is_given_twice_and_nothing_is_stuck_leaked_or_lost(plant, tmp_path):
    chance, began = random.Random(SEED), time.monotonic()
    with IsolationChecker(plant.rigs) as witness:
        with Traffic(plant.api, random.Random(SEED), KINDS) as traffic:

            def suffer(*faults):
                for fault in chance.sample(faults, len(faults)):
                    print(f"{time.strftime('%T')} {fault}", flush=True)
                    with getattr(plant, fault)():
                        traffic.pass_by(chance.randint(2, 8 if SECONDS else 3))
                    traffic.pass_by(chance.randint(1, 8 if SECONDS else 2))
                    assert [name for name, own in plant.daemons().items() if not own.running()] == []
                    assert not witness.clashes

            traffic.pass_by(4)
            suffer(*plant.KILLING)
            while time.monotonic() - began < SECONDS / 2:
                suffer(*plant.KILLING, *plant.PASSING)
            # From here on the same processes run, so their growth shows.
            suffer(*plant.PASSING * bool(SECONDS))
            before = footprints(plant)
            suffer(*plant.PASSING)
            while time.monotonic() - began < SECONDS:
                suffer(chance.choice(plant.PASSING))
        no_pod_is_stuck(plant, traffic)
    assert not witness.clashes
    nothing_is_leaked(plant)
    no_record_is_lost(plant, witness.seen, tmp_path)
    until("OTLP", lambda: plant.gateway.metric("gpuyard_gpu_healthy"))

    until_equal(
        lambda: {
            name: own
            for name, own in footprints(plant).items()
            if own[1] > before[name][1] + MORE_DESCRIPTORS
        },
        {},
    )
    after = footprints(plant)
    print(f"{traffic.steps} pods came, and {len(witness.seen)} ran. MiB and descriptors: {before} -> {after}")
    assert [name for name in after if after[name][0] > before[name][0] + MORE_MIB] == []
    daemons = [*plant._controllers, *(agent for rig in plant.rigs for agent in rig._agents)]
    assert [line for own in daemons for line in own.logs() if "traceback" in line] == []


def footprints(plant):
    return {name: (round(rss_mib(own.pid), 1), descriptors(own.pid)) for name, own in plant.daemons().items()}


def no_pod_is_stuck(plant, traffic):
    """Those that have a node run or have ended, all can be deleted, and a new one of each kind runs."""

    def waiting(*, placed_only):
        items = plant.api.get(pods("default"))["items"]
        stuck = [
            p
            for p in items
            if p["status"]["phase"] == "Pending" and (p["spec"].get("nodeName") or not placed_only)
        ]
        for name in (pod["metadata"]["name"] for pod in stuck):  # Or the kubelet would wait over a minute.
            plant.api.patch(f"{pods('default')}/{name}", {"metadata": {"labels": {"try": str(time.time())}}})
        return [pod["metadata"]["name"] for pod in stuck]

    def clear():
        plant.api.delete(pods("default"))
        until_equal(lambda: plant.names(pods("default")) + plant.names(claims("default")), [])

    until_equal(partial(waiting, placed_only=True), [])
    clear()
    plant.rigs[1].wait_for_allocatable({NVIDIA_GPU: 2, I915: 1})
    # As many at once as are sure to fit.
    needing_a_card = [
        kind
        for kind in KINDS
        if kind in ("whole", "mixed", "mig", "mig-large", "sliced", "mps", "vfio", "class")
    ]
    batches = [needing_a_card[start : start + 3] for start in range(0, len(needing_a_card), 3)]
    batches[-1] += [kind for kind in KINDS if kind not in needing_a_card]
    for batch in batches:
        names = list(map(traffic.submit, batch))
        until_equal(partial(waiting, placed_only=False), [])
        assert {plant.api.get(f"{pods('default')}/{name}")["status"]["phase"] for name in names} == {
            "Running"
        }
        clear()


def nothing_is_leaked(plant):
    def remains(rig):
        cards = rig.host.machine.cards
        return {
            "specs": [path.name for path in rig.node.cdi_dir.glob("gpuyard*claim*")],
            "holds": list(rig.held()),
            "partitions": [own for index in range(3) for own in rig.instances(index)],
            "rebound": [card.address for card in cards if "vfio" in str(card.driver)],
            "tuned": [
                card.address
                for card in cards
                if "uuid" in card.nvml
                and {rig.host.setting(card, name) for name in ("timeslice", "mode")} - {None, "0", "DEFAULT"}
            ],
            "taints": [*rig.taints(), *plant.marks(rig)[1]],
            "cordoned": [
                item["metadata"]["name"]
                for item in plant.physical(rig)
                if item["status"].get("phase") != "Ready"
            ],
        }

    for rig in plant.rigs:
        until_equal(lambda: {what: left for what, left in remains(rig).items() if left}, {})  # noqa: B023
    until_equal(lambda: [name for name in plant.names(pods("gpuyard")) if not name.startswith("anchor")], [])
    until(
        "the budget",
        lambda: not plant.api.exists(LEDGER) or "node-" not in str(plant.api.get(LEDGER)["data"]),
    )


def no_record_is_lost(plant, seen, tmp_path):
    """The store has all that the journals have. Each pod that ran is in it, or ran in a gap that it shows."""
    query = partial(plant.postgres.query, "postgres")

    def missing(rig):
        shutil.copy(rig.state_dir / "journal.db", copy := tmp_path / "journal.db")
        try:
            with closing(sqlite3.connect(copy)) as db:
                noted = set(db.execute("SELECT kind, started, ended FROM spans"))
        except sqlite3.DatabaseError as error:  # It was copied during a write.
            raise OSError(error) from None
        return noted - set(
            query(f"SELECT kind, started, ended FROM gpuyard_spans WHERE node = '{rig.node.name}'")
        )

    for rig in plant.rigs:
        until_equal(partial(missing, rig), set())
    until_equal(lambda: query("SELECT pod FROM gpuyard_spans WHERE kind = 'hold' AND ended IS NULL"), [])
    held = {pod for (pod,) in query("SELECT pod FROM gpuyard_spans WHERE kind = 'hold'")}
    gaps = query("SELECT node, started, ended FROM gpuyard_spans WHERE kind = 'gap'")
    unrecorded = {pod: own for pod, own in seen.items() if f"default/{pod}" not in held}
    assert {
        pod: (node, when)
        for pod, (node, when) in unrecorded.items()
        if not any(node == where and start - 5 <= when <= end + 5 for where, start, end in gaps)
    } == {}
    assert len(seen) - len(unrecorded) >= len(KINDS) - 2
