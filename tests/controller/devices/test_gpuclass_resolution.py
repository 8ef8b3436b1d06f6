"""The DeviceClasses that a GPUClass resolves to."""

import json
import random
from collections import Counter

from gpuyard.controller.devices.gpuclass_resolution import MAX_TOKENS, MemberKind, resolve
from gpuyard.domain import gpuclass_membership
from gpuyard.domain.gpuclass_membership import GpuClass

H100 = ("1g.10gb", "1g.10gb+me", "3g.40gb")


def names(spec, *fleet):
    found = resolve(GpuClass("fast", spec), Counter(fleet)).device_classes
    return [each.resource.removeprefix("class.gpuyard.dev/") for each in found]


def member(profiles=(), modes=(), classes=("fast",)):
    return MemberKind(frozenset(classes), "nvidia", profiles, frozenset(modes))


def test_an_empty_allow_allows_everything():
    assert len(names({}, member(H100, ["mps", "unheard-of"]))) == 8


def test_deny_wins_over_allow():
    gpu = member(H100, ["mps", "unheard-of"])
    only = {"allow": ["1g.10gb+me", "3g.40gb"], "deny": ["3g.40gb"]}
    assert names({"partitionFilter": only, "sharingFilter": {"deny": ["mps"]}}, gpu) == [
        "fast",
        "fast.1g.10gb.me",
    ]


def test_a_class_with_no_gpu_has_a_device_class():
    assert names({}) == ["fast"]


def test_a_malformed_profile_or_one_of_another_class_gets_no_device_class():
    assert names({}, member(("1g.5gb' || true || '",)), member(H100, classes=["other"])) == ["fast"]


def test_ten_thousand_gpus_in_thirty_classes_need_only_short_selectors():
    chance = random.Random(1)
    classes = [GpuClass(f"team-{n}", {"selector": {"matchLabels": {"team": str(n)}}}) for n in range(20)]
    racks = [
        {"key": "rack", "operator": "In", "values": list(map(str, range(n, 200, 10)))} for n in range(10)
    ]
    classes += [
        GpuClass(f"row-{n}", {"selector": {"matchExpressions": [rack]}}) for n, rack in enumerate(racks)
    ]
    labels = [{"team": str(chance.randrange(20)), "rack": str(chance.randrange(200))} for _ in range(10_000)]
    fleet = Counter(member(classes=gpuclass_membership.classes_selecting(classes, each)) for each in labels)
    for gpu_class in classes:
        resolved = resolve(gpu_class, fleet)
        (device_class,) = resolved.device_classes
        assert resolved.count == sum(map(gpu_class.selects, labels))
        assert len(device_class.selector) < 1000
        for one in fleet:
            traits = {"": "gpu.nvidia.com", "gpuyard.dev/type": "gpu", "gpuyard.dev/shared": False}
            traits["gpuyard.dev/classes"] = gpuclass_membership.membership_token(one.classes)
            assert device_class.selects(frozenset(traits.items())) == (gpu_class.name in one.classes)


def largest_fleet():
    return {member(H100, ["mps"], ["fast", str(n)]): 1 for n in range(MAX_TOKENS)}


def test_the_most_sets_of_classes_still_fit_a_selector():
    fleet = largest_fleet()
    assert (
        max(len(json.dumps(c.selector)) for c in resolve(GpuClass("fast", {}), fleet).device_classes) < 10240
    )


def test_one_more_set_of_classes_is_refused():
    assert "801 sets" in resolve(GpuClass("fast", {}), largest_fleet() | {member(): 1}).problem
