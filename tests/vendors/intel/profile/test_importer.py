"""How the ClusterPolicy of Intel's operator is converted."""

import copy
import re

import pytest

from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import Mode
from gpuyard.vendors.importing.conversion import Conversion
from gpuyard.vendors.importing.document import Document
from gpuyard.vendors.importing.result import convert
from gpuyard.vendors.intel.profile.importer import IMPORTER
from tests.support.policies import INTEL_POLICY_SPEC, node_affinity, queues

MONITORED = {"resourceMonitoring": True}
KERNEL_MODULE = INTEL_POLICY_SPEC["kernelModule"]


def document(spec, kind="ClusterPolicy", name="gpu", api_version="intel.com/v1alpha1"):
    return Document(
        "a.yaml", {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec}
    )


def converted(mode="dra", *, vendors=("intel",), **spec):
    """Return the conversion, and the paths of the settings that it lists."""
    conversion = Conversion(vendors)
    given = document({"resourceRegistration": mode} | spec)
    before = copy.deepcopy(given.body)
    IMPORTER.convert([given], conversion)
    assert given.body == before, "the command may convert a document twice"
    return conversion, {omission.path.removeprefix("spec.") for omission in conversion.omissions}


def test_a_policy_with_every_field_keeps_those_that_are_in_use():
    dockerfile = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "xe"},
        "data": {"dockerfile": "FROM a"},
    }
    result = convert([document(INTEL_POLICY_SPEC), Document("b.yaml", dockerfile)])
    kept = ("resourceMonitoring", "logLevel", "nodeSelector", "tolerations", "pullSecret", "health", "xpu")
    assert result.policy_spec(result.modes["intel"]) == {name: INTEL_POLICY_SPEC[name] for name in kept} | {
        "resourceRegistration": "dra",
        "vendors": ["intel"],
        "dra": {"podHealthCheck": False, "manageBinding": True},
        "kernelModule": KERNEL_MODULE,
    }
    assert {item.path for item in result.omissions} == {
        "spec.dra.image",
        "spec.dp.denyIDs",
        "spec.dp.byPathMode",
    }
    assert result.secrets == {"mine"}
    assert result.config_maps == {"xe": {"data": {"dockerfile": "FROM a"}}}


@pytest.mark.parametrize(("taints", "listed"), [(False, {"dra.deviceTaints"}), (True, set())])
def test_device_taints_of_release_0_2_is_listed_only_if_it_is_off(taints, listed):
    conversion, omitted = converted(dra={"deviceTaints": taints}, health={})
    assert (conversion.mode, conversion.spec, omitted) == (Mode.DRA, {}, listed)
    assert any("health.evictPods" in note for note in conversion.notes) == taints


def test_device_ids_are_written_as_the_api_server_wants_them():
    conversion, _ = converted("dp", dp={"allowIDs": ["0x56C0", 0x0BD5]})
    assert conversion.spec == {"dp": {"allowIDs": ["0x56c0", "0x0bd5"]}}


def test_log_levels_are_brought_within_their_bounds():
    conversion, _ = converted(logLevel=9, xpu={"image": "xpumd:2", "logLevel": 4}, **MONITORED)
    assert (conversion.spec["logLevel"], conversion.spec["xpu"]["logLevel"]) == (4, 3)


def test_empty_fields_count_as_unset():
    conversion, omitted = converted(pullSecret={"name": ""}, nodeSelector=None, xpu={"configMapOverride": ""})
    assert (conversion.spec, omitted, conversion.secrets) == ({}, set(), set())


def test_a_label_with_an_empty_value_stays():
    assert converted(nodeSelector={"gpu": ""})[0].spec == {"nodeSelector": {"gpu": ""}}


def test_unknown_fields_are_listed_even_if_gpuyard_has_one_of_that_name():
    tolerations = [{"operator": "Exists", "colour": "red"}]
    conversion, omitted = converted(
        validation={"gate": True}, health={"evictPods": True}, tolerations=tolerations
    )
    assert conversion.spec == {"tolerations": [{"operator": "Exists"}]}
    assert omitted == {"validation", "health.evictPods", "tolerations[0].colour"}


def test_xpu_manager_is_not_deployed_where_intel_did_not_deploy_it():
    conversion, omitted = converted(xpu={"image": "xpumd:2"}, prometheusIntegration=True)
    assert (conversion.spec, omitted) == ({}, {"prometheusIntegration"})


def test_settings_that_would_reach_the_other_vendors_gpus_are_listed():
    affinity = node_affinity({"key": "pool", "operator": "Exists"})
    spec = INTEL_POLICY_SPEC | {"dra": {"affinity": affinity}, "dp": {}}
    conversion, omitted = converted(vendors=("nvidia", "intel"), **spec)
    shared = {
        "health.coreTemperatureThreshold",
        "nodeSelector",
        "tolerations",
        "dra.affinity",
        "kernelModule",
    }
    assert omitted == shared
    assert conversion.spec.keys() == {"resourceMonitoring", "logLevel", "pullSecret", "xpu"}


def test_a_local_queue_stays_with_the_first_cluster_queue_that_has_it():
    conversion, omitted = converted(**queues(a=["team/gpu"], b=["team/gpu"], c=[]))
    assert conversion.spec == queues(a=["team/gpu"], b=[], c=[])
    assert omitted == {"kueue.equalResources[1].localQueues[0]"}


def test_otlp_keeps_its_references_but_verifies_a_grpc_server():
    headers = [{"name": "authorization", "valueFrom": {"name": "gateway", "key": "token"}}]
    grpc = {"endpoint": "https://gateway.example:4317", "headers": headers}
    tls = {"clientCertSecret": {"name": "client"}}
    given = {"otlp": {"grpc": grpc | {"tls": tls | {"insecureSkipVerify": True}}}}
    conversion, omitted = converted(xpu=given, **MONITORED)
    assert conversion.spec["xpu"] == {"otlp": {"grpc": grpc | {"tls": tls}}}
    assert omitted == {"xpu.otlp.grpc.tls.insecureSkipVerify"}
    assert conversion.secrets == {"gateway", "client"}


def built_with(name, value):
    build = {"dockerfileConfigMap": {"name": "xe"}, "buildArgs": [{"name": name, "value": value}]}
    return {"kernelModule": {"kernelMappings": [{"regexp": ".*", "build": build}]}}


@pytest.mark.parametrize(
    "spec",
    [
        {"xpu": {"otlp": {"http": {"endpoint": "https://me:hunter2@gateway.example"}}}},
        {
            "xpu": {
                "otlp": {"http": {"endpoint": "https://a", "headers": [{"name": "a", "value": "hunter2"}]}}
            }
        },
        built_with("HTTPS_PROXY", "http://me:hunter2@proxy.example"),
        built_with("REPO_TOKEN", "hunter2"),
    ],
)
def test_an_inline_credential_is_listed_and_not_copied(spec):
    conversion, omitted = converted(**spec, **MONITORED)
    assert omitted & {"xpu.otlp", "kernelModule"}
    assert "hunter2" not in repr((conversion.spec, conversion.omissions, conversion.notes))


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ({"resourceRegistration": "none"}, "spec.resourceRegistration must be dp or dra"),
        ({"resourceRegistration": ["dp"]}, "spec.resourceRegistration must be a string"),
        ({"dp": "yes"}, "spec.dp must be a mapping"),
        ({"dp": {"allowIDs": "0x56c0"}}, "spec.dp.allowIDs must be a list"),
        ({"dp": {"allowIDs": ["0x56c0"], "denyIDs": ["0x4626"]}}, "has both allowIDs and denyIDs"),
        ({"enableKueue": "false"}, "spec.enableKueue must be true or false"),
        ({"logLevel": "high"}, "spec.logLevel must be a whole number"),
        ({"tolerations": [None]}, "spec.tolerations[0] must be a mapping"),
    ],
)
def test_a_malformed_policy_is_refused_with_the_path(spec, said):
    with pytest.raises(GpuyardError, match=f"ClusterPolicy/gpu in a.yaml: .*{re.escape(said)}"):
        convert([document(spec)])


def test_two_policies_that_differ_are_refused():
    with pytest.raises(GpuyardError, match="differ"):
        convert([document({"resourceRegistration": mode}, name=mode) for mode in ("dp", "dra")])


def test_intels_other_resources_are_listed():
    (omission,) = convert([document({"deviceId": "0xe20b"}, "GPURecoveryPlan")]).omissions
    assert omission.origin == "GPURecoveryPlan/gpu in a.yaml"


@pytest.mark.parametrize("api_version", ["nvidia.com/v1", "gpuyard.dev/v1alpha1"])
def test_another_projects_cluster_policy_is_not_taken_for_intels(api_version):
    assert not IMPORTER.recognizes(document({}, api_version=api_version))
