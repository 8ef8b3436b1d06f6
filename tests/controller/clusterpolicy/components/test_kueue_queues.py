"""What Kueue's queues are given, under DeviceTaintRules and for each release of Kueue."""

from collections import Counter
from decimal import Decimal

import pytest
import yaml

from e2e.sandbox.names import INTEL, NVIDIA, NVIDIA_GPU
from e2e.sandbox.programs import PROJECT
from gpuyard.allocator.device_classes import CLASSES_ATTRIBUTE, AttributeMatch, DeviceClass
from gpuyard.allocator.kueue.config import KueueConfig
from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.controller.cache import managed_kinds
from gpuyard.controller.cache.views import NodeView, SliceView
from gpuyard.controller.clusterpolicy.components import kueue_queues
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.config import Installation
from gpuyard.controller.devices.gpuclass_resolution import ResolvedGpuClass
from gpuyard.domain.attributes import encode
from gpuyard.kube.quantities import parse_amount
from gpuyard.kube.taint_rules import TaintRule, TaintRuleListing
from tests.support.policies import queues

MIG = "mig.nvidia.com"
TAINT = {"key": "repair", "effect": "NoSchedule"}
GPUS, NEUTRAL = "gpuyard.dev/gpu", "gpu.gpuyard.dev"
A_NAME_EACH = {name: f"dra.{name}" for name in (NVIDIA, INTEL, NEUTRAL)}


def device(name, kind="gpu", driver_type=None, counters=None, **attributes):
    """A device as the agent publishes it. `attributes` are in gpuyard's domain."""
    attributes = {
        f"gpuyard.dev/{key}": value for key, value in ({"type": kind, "shared": False} | attributes).items()
    }
    attributes |= {"type": driver_type or kind} | ({"profile": name.split("-")[0]} if driver_type else {})
    found = {"name": name, "attributes": encode(attributes)}
    used = {key: {"value": str(value)} for key, value in (counters or {}).items()}
    return found | ({"consumesCounters": [{"counterSet": "card", "counters": used}]} if used else {})


WHOLE = [device(f"gpu-{number}") for number in range(4)]


def plan(config, *slices, plugin_gpus=0, rules=(), extended=True, teams=1, mode="dra", cpu=0, **fields):
    """Each of `slices` is a driver and its devices."""
    specs = [{"driver": d, "nodeName": "dra", "pool": {"name": "dra"}, "devices": ds} for d, ds in slices]
    allocatable = {"dra": {}, "dp": {NVIDIA_GPU: plugin_gpus} if plugin_gpus else {}}
    size = Decimal(cpu)
    snapshot = Snapshot(
        PolicySpec.model_validate(
            {"resourceRegistration": mode} | queues(**{f"q{n}": [] for n in range(teams)})
        ),
        Installation("gpuyard", "image"),
        dict.fromkeys(managed_kinds.MANAGED_KINDS, ()),
        nodes={name: NodeView(name, {}, True, size, size, gpus) for name, gpus in allocatable.items()},
        slices=[SliceView.from_object({"metadata": {}, "spec": spec}) for spec in specs],
        taint_rules=TaintRuleListing(rules=rules),
        kueue_config=KueueConfig(config) if isinstance(config, dict) else config,
        extended_resources=extended,
        **fields,
    )
    return kueue_queues.plan(snapshot)


def by_queue(planned):
    groups = [item["spec"]["resourceGroups"][0] for item in planned.objects if item["kind"] == "ClusterQueue"]
    return [
        {r["name"]: parse_amount(r["nominalQuota"]) for r in g["flavors"][0]["resources"]} for g in groups
    ]


def quotas(config, devices=WHOLE, **options):
    """Those of the first queue."""
    return by_queue(plan(config, *([(NVIDIA, devices)] if devices else []), **options))[0]


def read(text, **labels):
    return KueueConfig.of({"metadata": {"labels": labels}, "data": {"controller_manager_config.yaml": text}})


def advised(planned):
    return read(planned.condition.message.partition("restart it:\n")[2])


def shipped(more="", **labels):
    values = yaml.safe_load((PROJECT / "charts/peers/kueue.yaml").read_text())
    return read(values["managerConfig"]["controllerManagerConfigYaml"] + more, **labels)


@pytest.mark.parametrize(
    ("config", "options", "each"),
    [
        (shipped(), {}, {GPUS: 12}),
        (None, {}, {GPUS: 12}),
        (shipped(), {"extended": False}, {GPUS: 2, NVIDIA_GPU: 10}),
        (shipped(), {"foreign_classes": {NVIDIA: None}}, {GPUS: 2, NVIDIA_GPU: 10}),
        (shipped(), {"mode": "dp", "devices": []}, {NVIDIA_GPU: 10}),
        (shipped(**{"app.kubernetes.io/version": "v0.18.3"}), {}, {GPUS: 2, NVIDIA_GPU: 10}),
        (
            shipped("\nfeatureGates: {KueueDRAIntegrationExtendedResource: false}"),
            {},
            {GPUS: 2, NVIDIA_GPU: 10},
        ),
        (A_NAME_EACH, {}, {f"dra.{NVIDIA}": 12, f"dra.{NEUTRAL}": 0}),
        ({NVIDIA: NVIDIA_GPU}, {}, {NVIDIA_GPU: 12}),
        ({}, {}, {NVIDIA_GPU: 12}),
    ],
)
def test_two_teams_each_get_half_of_the_gpus_under_the_names_kueue_charges(config, options, each):
    assert quotas(config, plugin_gpus=20, teams=2, **options) == each


def test_classes_that_overlap_under_two_names_are_reported_with_the_mappings_that_we_ship():
    planned = plan(A_NAME_EACH, (NVIDIA, WHOLE))
    assert planned.condition.reason == "ClassesOverlap"
    assert advised(planned) == shipped()
    assert plan(shipped(), (NVIDIA, WHOLE)).condition.reason == "Applied"


def test_each_vendor_may_have_a_quota_of_its_own_in_place_of_the_neutral_class():
    planned = plan({NVIDIA: "green", INTEL: "blue"}, (NVIDIA, WHOLE), (INTEL, WHOLE[:2]))
    assert by_queue(planned) == [{"blue": 2, "green": 4}]
    assert planned.condition.reason == "Applied"


def test_an_integrated_gpu_entitles_nobody_to_a_discrete_one():
    integrated = INTEL, [device("igpu", integrated=True)]
    assert by_queue(plan(shipped(), (NVIDIA, WHOLE), integrated)) == [{GPUS: 4}]
    assert by_queue(plan(shipped(), integrated)) == [{GPUS: 1}]


def test_a_card_that_can_be_had_whole_or_in_parts_counts_once_even_across_slices():
    parts = [device(f"small-{n}", "partition", "mig", {"engines": 1}) for n in range(2)]
    whole = [device("whole", counters={"engines": 2}), device("large-0", "partition", "mig", {"engines": 2})]
    slices = (NVIDIA, whole), (NVIDIA, parts)
    apart = plan({**shipped().quota_names, MIG: "parts"}, *slices)
    assert by_queue(apart) == [{GPUS: 1, "parts": 0}]
    assert apart.condition.reason == "ClassesOverlap"
    together = plan(advised(apart), *slices)
    assert by_queue(together) == [{GPUS: 1}]
    assert together.condition.reason == "Applied"


def test_partitions_of_a_layout_are_advised_a_name_of_their_own():
    devices = [*WHOLE, *(device(f"small-{n}", "partition", "mig") for n in range(7))]
    assert quotas(advised(plan(shipped(), (NVIDIA, devices))), devices) == {GPUS: 4, f"dra.{MIG}": 7}


@pytest.mark.parametrize(("count", "reason"), [(5, "Applied"), (6, "Applied"), (16, "TooManyClasses")])
def test_the_advice_for_gpu_classes_is_within_kueues_limits_with_each_gpu_counted_once(count, reason):
    names = [f"class{number}" for number in range(count)]
    pools = [
        ResolvedGpuClass(
            None,
            1,
            [DeviceClass(f"{name}.class.gpuyard.dev", None, [AttributeMatch(CLASSES_ATTRIBUTE, [name])])],
        )
        for name in names
    ]
    slices = NVIDIA, [*WHOLE, *(device(name, classes=name) for name in names)]
    config = advised(plan(shipped(), slices, gpu_classes=pools))
    sizes = Counter(config.quota_names.values())
    assert len(sizes) <= 16
    assert max(sizes.values()) <= 8
    planned = plan(config, slices, gpu_classes=pools)
    assert sum(by_queue(planned)[0].values()) == 4 + count
    assert planned.condition.reason == reason


def three_teams():
    return by_queue(plan(shipped(), (NVIDIA, WHOLE), plugin_gpus=5, extended=False, teams=3, cpu=1))


def test_remainders_go_round_the_queues():
    assert [quota[GPUS] + quota[NVIDIA_GPU] for quota in three_teams()] == [3, 3, 3]


def test_no_queue_is_without_cpu_or_memory():
    each = three_teams()
    assert sum(quota["cpu"] for quota in each) == 2
    assert min(quota["cpu"] for quota in each) == Decimal("0.666")
    assert min(quota["memory"] for quota in each) > 0


def test_a_rule_takes_its_devices_out_of_the_quotas():
    rules = [TaintRule("one", TAINT, device="gpu-0"), TaintRule("other", TAINT, pool="elsewhere")]
    assert quotas({NVIDIA: "gpus"}, rules=rules) == {"gpus": 3}


@pytest.mark.parametrize(("tainted", "left"), [("large", 2), ("small-0", 1)])
def test_a_rule_on_one_partition_leaves_the_others_their_share_of_the_card(tainted, left):
    def partition(name, engines, slices):
        counters = {"engines": {"value": engines}} | {f"slice-{n}": {"value": "1"} for n in slices}
        attributes = {"type": {"string": "mig"}, "profile": {"string": name.partition("-")[0]}}
        consumed = [{"counterSet": "card", "counters": counters}]
        return {"name": name, "attributes": attributes, "consumesCounters": consumed}

    forms = [partition("large", "2", "01"), partition("small-0", "1", "0"), partition("small-1", "1", "1")]
    assert quotas({MIG: "parts"}, forms, rules=[TaintRule("rule", TAINT, device=tainted)]) == {"parts": left}
