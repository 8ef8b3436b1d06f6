"""What Kueue's queues are given, under DeviceTaintRules and for each release of Kueue."""

import asyncio
import json
from collections import Counter
from contextlib import aclosing
from decimal import Decimal

import pytest
import yaml

from e2e.sandbox.names import INTEL, NVIDIA, NVIDIA_GPU
from e2e.sandbox.programs import PROJECT
from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.cli.kubectl.commands.doctor import kueue as doctor
from gpuyard.controller.cache import managed_kinds
from gpuyard.controller.cache.views import NodeView, SliceView
from gpuyard.controller.clusterpolicy.components import kueue_queues
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.config import Installation
from gpuyard.controller.devices.device_classes import CLASSES_ATTRIBUTE, AttributeMatch, DeviceClass
from gpuyard.controller.devices.gpuclass_resolution import ResolvedGpuClass
from gpuyard.controller.kueue.config import KueueConfig
from gpuyard.domain.attributes import encode
from gpuyard.kube import taint_rules
from gpuyard.kube.client import Client
from gpuyard.kube.credentials import ClientConfig
from gpuyard.kube.quantities import parse_amount
from gpuyard.kube.taint_rules import TaintRule, TaintRuleListing
from tests.support.http_servers import Responder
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
def test_two_teams_get_half_of_four_gpus_and_twenty_shares_under_the_names_kueue_charges(
    config, options, each
):
    assert quotas(config, plugin_gpus=20, teams=2, **options) == each


def test_classes_that_overlap_under_two_names_are_reported_with_the_mappings_that_we_ship():
    planned = plan(A_NAME_EACH, (NVIDIA, WHOLE))
    assert (planned.condition.reason, advised(planned)) == ("ClassesOverlap", shipped())
    assert plan(shipped(), (NVIDIA, WHOLE)).condition.reason == "Applied"


def test_each_vendor_may_have_a_quota_of_its_own_in_place_of_the_neutral_class():
    planned = plan({NVIDIA: "green", INTEL: "blue"}, (NVIDIA, WHOLE), (INTEL, WHOLE[:2]))
    assert (by_queue(planned), planned.condition.reason) == ([{"blue": 2, "green": 4}], "Applied")


def test_an_integrated_gpu_entitles_nobody_to_a_discrete_one():
    integrated = INTEL, [device("igpu", integrated=True)]
    assert by_queue(plan(shipped(), (NVIDIA, WHOLE), integrated)) == [{GPUS: 4}]
    assert by_queue(plan(shipped(), integrated)) == [{GPUS: 1}]


def test_a_card_that_can_be_had_whole_or_in_parts_counts_once_even_across_slices():
    parts = [device(f"small-{n}", "partition", "mig", {"engines": 1}) for n in range(2)]
    whole = [device("whole", counters={"engines": 2}), device("large-0", "partition", "mig", {"engines": 2})]
    slices = (NVIDIA, whole), (NVIDIA, parts)
    apart = plan({**shipped().quota_names, MIG: "parts"}, *slices)
    assert (by_queue(apart), apart.condition.reason) == ([{GPUS: 1, "parts": 0}], "ClassesOverlap")
    together = plan(advised(apart), *slices)
    assert (by_queue(together), together.condition.reason) == ([{GPUS: 1}], "Applied")


def test_partitions_of_a_layout_are_advised_a_name_of_their_own():
    devices = [*WHOLE, *(device(f"small-{n}", "partition", "mig") for n in range(7))]
    assert quotas(advised(plan(shipped(), (NVIDIA, devices))), devices) == {GPUS: 4, f"dra.{MIG}": 7}


@pytest.mark.parametrize(("count", "reason"), [(5, "Applied"), (6, "Applied"), (16, "TooManyClasses")])
def test_gpu_classes_add_no_quota_and_the_advice_is_one_that_kueue_starts_with(count, reason):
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
    assert (len(sizes) <= 16, max(sizes.values()) <= 8) == (True, True)
    planned = plan(config, slices, gpu_classes=pools)
    assert (sum(by_queue(planned)[0].values()), planned.condition.reason) == (4 + count, reason)


def test_remainders_go_round_and_no_queue_is_without_cpu_or_memory():
    each = by_queue(plan(shipped(), (NVIDIA, WHOLE), plugin_gpus=5, extended=False, teams=3, cpu=1))
    assert [quota[GPUS] + quota[NVIDIA_GPU] for quota in each] == [3, 3, 3]
    assert (sum(quota["cpu"] for quota in each), min(quota["cpu"] for quota in each)) == (2, Decimal("0.666"))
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


@pytest.mark.parametrize("allowed", [True, False])
@pytest.mark.parametrize("served", ["v1", "v1beta2", "v1alpha3", None])
def test_rules_are_read_in_the_version_that_the_server_has(served, allowed):
    """As the real server does, this one refuses a caller before it looks whether it has the kind."""
    effects = {"keeps-off": "NoExecute", "informs": "None"}
    items = [{"metadata": {"name": n}, "spec": {"taint": TAINT | {"effect": e}}} for n, e in effects.items()]

    def answer(method, path, *_):
        version, _, resource = path.removeprefix("/apis/resource.k8s.io/").partition("/")
        if resource and not allowed:
            return 403, {}, b""
        if version != served:
            return (200, {}, b'{"resources": []}') if (version, resource) == ("v1", "") else (404, {}, b"")
        body = {"metadata": {}, "items": items} if resource else {"resources": [{"name": "devicetaintrules"}]}
        return 200, {}, json.dumps(body).encode()

    async def load():
        return ClientConfig(host=f"http://127.0.0.1:{server.server_port}")

    async def read():
        async with aclosing(await Client.from_loader(load, 30)) as client:
            return await taint_rules.list_taint_rules(client)

    with Responder(answer) as server:
        listing = asyncio.run(read())
    assert (listing.kind and listing.kind.version, listing.forbidden) == (
        served,
        bool(served) and not allowed,
    )
    assert [rule.name for rule in listing.rules] == (["keeps-off"] if served and allowed else [])


@pytest.mark.parametrize(
    ("tag", "gate", "uncovered", "fails"),
    [
        ("v0.18.3", None, [NVIDIA_GPU], True),
        ("v0.18.3", None, [], False),
        ("v0.18.3", "true", [NVIDIA_GPU], False),
        ("v0.19.2", None, [NVIDIA_GPU], False),
        ("v0.19.2", "false", [NVIDIA_GPU], True),
        ("latest", None, [NVIDIA_GPU], False),
    ],
)
def test_doctor_fails_a_kueue_that_would_never_admit_an_extended_resource(tag, gate, uncovered, fails):
    text = f"featureGates:\n  KueueDRAIntegrationExtendedResource: {gate}" if gate else ""
    stored = {"metadata": {"name": "config", "namespace": "kueue"}, "data": {"file": text}}
    spec = {"volumes": [{"configMap": {"name": "config"}}], "containers": [{"image": f"kueue:{tag}"}]}
    pod = {"spec": spec, "status": {"containerStatuses": [{"state": {"running": {"startedAt": "2026"}}}]}}
    findings = list(doctor.check_running_kueue([pod], stored, uncovered))
    assert [NVIDIA_GPU in finding.message for finding in findings] == ([True] if fails else [])
