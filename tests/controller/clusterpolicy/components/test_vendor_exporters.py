"""What is asked for of the vendors' exporters, whose real images are never run here."""

import json

import pytest

from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.clusterpolicy.components import agent, vendor_exporters
from gpuyard.controller.clusterpolicy.references import Referenced
from gpuyard.controller.workloads.scheduling import is_schedulable_on
from tests.controller.clusterpolicy.builders import snapshot, spec
from tests.support.policies import node_affinity

OTLP = {
    "grpc": {
        "endpoint": "https://gateway:4317/$(HOME)",
        "headers": [{"name": "authorization", "valueFrom": {"name": "token", "key": "value"}}],
        "tls": {
            "ca": {"name": "ca", "key": "pem"},
            "clientCertSecret": {"name": "client"},
            "serverName": "a.b",
        },
    }
}


def xpu(image="xpumd:v2.2.0", **fields):
    return spec(resourceMonitoring=True, xpu={"image": image} | fields.pop("xpu", {}), **fields)


def made(policy, **fields):
    objects = vendor_exporters.plan(snapshot(policy, **fields)).objects
    return {
        item["metadata"]["name"] if item["kind"] == "DaemonSet" else item["kind"]: item for item in objects
    }


def pod(objects, mode="dra"):
    return objects[f"gpuyard-xpu-manager-{mode}"]["spec"]["template"]


@pytest.mark.parametrize(
    ("image", "receiver"), [("xpumd:v2.0.1", "intelxpu"), ("host:2/xpumd:v2.2.0", "intel_xpu")]
)
def test_xpu_managers_configuration_follows_the_policy(image, receiver):
    policy = xpu(image, health={"coreTemperatureThreshold": 88, "checkIntervalSeconds": 1}, otlp=OTLP)
    config = json.loads(made(policy)["ConfigMap"]["data"]["config.yaml"])
    assert config["receivers"] == {receiver: {"collection_interval": "2s", "sampling_interval": "1s"}}
    ((core, memory),) = (processor["rules"] for processor in config["processors"].values())
    assert [rule["states"][1]["conditions"] for rule in (core, memory)] == [[{"value": 88}], [{"value": 100}]]
    assert config["exporters"]["otlp_grpc"] == {
        "endpoint": "https://gateway:4317/$$(HOME)",
        "headers": {"authorization": "${env:OTLP_HEADER_0}"},
        "tls": {
            "ca_file": "/etc/otlp/ca/ca.crt",
            "cert_file": "/etc/otlp/client/tls.crt",
            "key_file": "/etc/otlp/client/tls.key",
            "server_name_override": "a.b",
        },
    }


def test_a_rotated_otlp_secret_rolls_xpu_managers_pods():
    policy = xpu(otlp=OTLP)
    objects = made(policy)
    rotated = made(policy, references={("secret", "token"): Referenced("2", {"value": ""})})
    assert pod(rotated)["metadata"] != pod(objects)["metadata"]


def test_a_dollar_sign_in_the_otlp_endpoint_is_escaped_for_the_agent_too():
    (ours,) = agent.plan(snapshot(xpu(otlp=OTLP))).objects[-1]["spec"]["template"]["spec"]["containers"]
    assert "--otlp-endpoint=https://gateway:4317/$$(HOME)" in ours["args"]


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (None, "there is no ConfigMap mine"),
        ({}, "has no config.yaml"),
        ({"config.yaml": "a: 1\nb: [secret"}, "is not valid YAML at line 2"),
        ({"config.yaml": 'a: "C:\\Ufeedface"'}, "is not valid YAML"),
        ({"config.yaml": "[" * 5000}, "nests more than 32"),
        ({"config.yaml": "x" * 300_000}, "is longer than"),
    ],
)
def test_a_bad_override_changes_no_exporter_that_is_running(data, complaint):
    references = {("configMap", "mine"): None if data is None else Referenced("1", data)}
    policy = xpu(xpu={"configMapOverride": "mine"}, dcgmExporter={"image": "dcgm"})
    plan = vendor_exporters.plan(snapshot(policy, references=references))
    assert complaint in plan.condition.message
    assert "secret" not in plan.condition.message
    assert plan.kept_prefixes == ["gpuyard-xpu-manager"]
    assert len(plan.objects) == 2


def test_each_node_with_an_agent_gets_the_pod_of_its_mode_if_it_has_such_a_gpu():
    def node(**labels):
        known = {"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64", "gpuyard.dev/intel.count": "1"}
        known |= {"pool": "gpu", "zone": "a"} | labels
        return NodeView("n", {key: value for key, value in known.items() if value}, True, 1, 1, {})

    pool, zone = ({"key": key, "operator": "Exists"} for key in ("pool", "zone"))
    policy = xpu(
        dra={"affinity": node_affinity(pool)},
        xpu={"affinity": node_affinity(zone), "monitoringResource": "xe_monitoring"},
    )
    objects = made(policy, nodes={"n": node(**{"gpuyard.dev/mode": "dp"})})
    assert (
        pod(objects, "dp")["spec"]["containers"][0]["resources"]["limits"]["gpu.intel.com/xe_monitoring"]
        == "1"
    )

    def modes(**labels):
        return [
            mode for mode in ("dra", "dp") if is_schedulable_on(pod(objects, mode)["spec"], node(**labels))
        ]

    assert [modes(**{"gpuyard.dev/mode": mode}) for mode in (None, "dp", "none")] == [["dra"], ["dp"], []]
    assert modes(pool=None) == modes(zone=None) == modes(**{"gpuyard.dev/intel.count": None}) == []


def test_selinux_keeps_neither_exporter_from_the_hosts_files():
    objects = made(xpu(dcgmExporter={"image": "dcgm"}))
    for name in ("xpu-manager", "dcgm-exporter"):
        container = objects[f"gpuyard-{name}-dra"]["spec"]["template"]["spec"]["containers"][0]
        assert container["securityContext"]["seLinuxOptions"] == {"type": "spc_t"}


def test_no_exporter_runs_without_an_image():
    assert made(spec(resourceMonitoring=True)) == {}


def test_no_exporter_runs_without_resource_monitoring():
    assert made(spec(xpu={"image": "xpumd"})) == {}
