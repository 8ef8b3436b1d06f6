"""What the reconciler stores, and that a new controller goes on from there."""

import asyncio
from types import SimpleNamespace

from gpuyard.api.gpuremediation.names import RESUME_ANNOTATION
from gpuyard.controller.gpuhealthrecord.reconciler import GpuHealthRecordReconciler
from gpuyard.controller.gpuremediation.reconciler import GpuRemediationReconciler
from gpuyard.kube import kinds
from tests.controller.gpuremediation.fleet import Fleet
from tests.controller.maintenance.fake_cluster import FakeContext, FakeStore, sample


class Cluster:
    def __init__(self, *failing):
        fleet = Fleet()
        for index in failing:
            fleet.cards[index].fail()
        self.context = FakeContext(health={"remediation": {"mode": "auto"}})
        self.context.gpus = [card.view() for card in fleet.cards]
        self.context.instances[GpuHealthRecordReconciler] = SimpleNamespace(
            records=FakeStore(list), is_blamed_on_workload=lambda _: False
        )
        self.api = self.context.api
        self.api.add(kinds.CLUSTER_POLICY, sample("clusterpolicies"))
        for node in fleet.nodes:
            self.context.add_node(node)

    def run(self, work=GpuRemediationReconciler.reconcile):
        """Do the work in a new reconciler, and return that."""

        async def run():
            reconciler = GpuRemediationReconciler(self.context)
            await work(reconciler)
            return reconciler

        return asyncio.run(run())

    def counts(self):
        return len(self.api.of_kind(kinds.GPU_REMEDIATION)), len(self.api.of_kind(kinds.GPU_CORDON))


def test_a_steady_state_writes_nothing():
    cluster = Cluster(0)
    cluster.run()
    writes = len(cluster.api.created), len(cluster.api.patched)
    cluster.run()
    assert (cluster.counts(), (len(cluster.api.created), len(cluster.api.patched))) == ((1, 1), writes)


def test_the_circuit_breaker_outlasts_its_controller_and_the_faults_until_it_is_resumed():
    cluster = Cluster(0, 2)
    cluster.run()
    assert [reason for reason, _ in cluster.context.warnings] == ["GPURemediationHalted"]
    del cluster.context.gpus[2:]
    reconciler = cluster.run()
    assert (reconciler.conditions()["RemediationReady"].reason, cluster.counts()) == (
        "CircuitBreakerOpen",
        (0, 0),
    )
    samples = {sample.name: sample.value for family in reconciler.metrics() for sample in family.samples}
    assert samples["gpuyard_controller_remediation_circuit_breaker_open"] == 1

    cluster.api.of_kind(kinds.CLUSTER_POLICY)[0]["metadata"]["annotations"][RESUME_ANNOTATION] = "true"
    assert (cluster.run().conditions()["RemediationReady"].status, cluster.counts()) == ("True", (1, 1))
    assert RESUME_ANNOTATION not in cluster.api.of_kind(kinds.CLUSTER_POLICY)[0]["metadata"]["annotations"]


def test_the_teardown_deletes_our_holds_and_no_other_cordon():
    cluster = Cluster(0)
    cluster.api.add(kinds.GPU_CORDON, sample("gpucordons"))
    cluster.run()
    assert cluster.counts() == (1, 2)
    cluster.run(lambda reconciler: reconciler.tear_down(None))
    assert [item["metadata"]["name"] for item in cluster.api.of_kind(kinds.GPU_CORDON)] == ["it"]
    assert cluster.counts() == (0, 1)


def test_a_remediation_of_a_later_release_keeps_its_hold():
    cluster = Cluster(0)
    cluster.run()
    cluster.api.of_kind(kinds.GPU_REMEDIATION)[0]["status"]["step"] = "PowerCycle"
    assert (cluster.run().conditions()["RemediationReady"].reason, cluster.counts()) == ("Invalid", (1, 1))
