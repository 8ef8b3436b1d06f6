"""What the API server says of a policy when it is applied. No controller runs."""

import pytest
import yaml

from e2e.sandbox.kubeapi import POLICIES
from e2e.sandbox.manifests import policy
from e2e.sandbox.programs import PROJECT
from e2e.sandbox.waiting import until
from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.controller.clusterpolicy.ignored_fields import ignored_fields
from tests.support.policies import INTEL_POLICY_SPEC, queues

SECRET = {"name": "otlp", "key": "token"}


def otlp(transport="http", endpoint="https://gateway:4318", headers=(), **fields):
    headers = [{"name": name, "valueFrom": SECRET} for name in headers]
    return {"xpu": {"otlp": {transport: {"endpoint": endpoint, "headers": headers, **fields}}}}


def module(regexp="^6", image="registry.example/xe:1", **fields):
    return {"kernelModule": {"kernelMappings": [{"regexp": regexp, "containerImage": image}], **fields}}


@pytest.fixture(scope="module")
def apply(cluster):
    def send(spec, name="trial"):
        query = {"dryRun": "All", "fieldValidation": "Strict"}
        return cluster.api.send("POST", POLICIES, policy(name, **spec), query, allow=422)

    until("the warnings", lambda: "warning" in send(otlp(tls={"insecureSkipVerify": True})).headers)
    until("the limits", lambda: send(module(version="1"), "a" * 40).is_error)
    return send


REFUSED = [
    ("resourceRegistration", {"resourceRegistration": "both"}),
    ("resourceRegistration", {"resourceRegistration": None}),
    ("vendors[0]", {"vendors": ["amd"]}),
    ("vendors", {"vendors": []}),
    ("logLevel", {"logLevel": 5}),
    ("dp.denyIDs", {"dp": {"allowIDs": ["0x56c0"], "denyIDs": ["0x56c1"]}}),
    ("nvidia.denyIDs", {"nvidia": {"allowIDs": ["0x2330"], "denyIDs": ["0x27b8"]}}),
    ("dp.allowIDs[0]", {"dp": {"allowIDs": ["0x56C0"]}}),
    ("nvidia.denyIDs[1]", {"nvidia": {"denyIDs": ["0x2330", "2330"]}}),
    ("dp.byPathMode", {"dp": {"byPathMode": "some"}}),
    ("dp.plugin", {"dp": {"plugin": "Not An Image"}}),
    ("dp.levelzero", {"dp": {"levelzero": "a//b"}}),
    ("dra.image", {"dra": {"image": "registry.example/UPPER:1"}}),
    ("xpu.image", {"xpu": {"image": "xpumd@sha256:short"}}),
    ("xpu.logLevel", {"xpu": {"logLevel": 4}}),
    ("xpu.configMapOverride", {"xpu": {"configMapOverride": "Under_Score"}}),
    ("health.coreTemperatureThreshold", {"health": {"coreTemperatureThreshold": 131}}),
    ("health.checkIntervalSeconds", {"health": {"checkIntervalSeconds": 0}}),
    ("pullSecret.name", {"pullSecret": {"name": "-secret"}}),
    ("nodeSelector", {"nodeSelector": {"two words": "x"}}),
    ("nodeSelector.zone", {"nodeSelector": {"zone": "two words"}}),
    ("tolerations[0].operator", {"tolerations": [{"effect": "NoSchedule"}]}),
    ("tolerations[0].tolerationSeconds", {"tolerations": [{"key": "a", "tolerationSeconds": 1}]}),
    ("prometheus.interval", {"prometheus": {"interval": "1.5m"}}),
    ("kueue.equalResources[0].name", queues(Team=[])),
    ("kueue.equalResources[0].localQueues[0].name", queues(a=["default/Q"])),
    ("kueue.equalResources[0].localQueues[0].namespace", queues(a=["two.parts/q"])),
    ("kueue.equalResources[1]", {"kueue": {"equalResources": [{"name": "a", "localQueues": []}] * 2}}),
    ("kueue.equalResources[0].localQueues[1]", queues(a=["default/q", "default/q"])),
    ("kueue.equalResources", queues(a=["default/q"], b=["default/q"])),
    ("xpu.otlp", {"xpu": {"otlp": {}}}),
    ("xpu.otlp", {"xpu": {"otlp": dict.fromkeys(("http", "grpc"), {"endpoint": "https://a"})}}),  # noqa: RUF024
    *(
        ("xpu.otlp.http.endpoint", otlp(endpoint=url))
        for url in ("gateway:4318", "ftp://a", "https://", "https://a b")
    ),
    ("xpu.otlp.http.headers[0].name", otlp(headers=[""])),
    ("xpu.otlp.http.headers[0].name", otlp(headers=["two words"])),
    ("xpu.otlp.http.headers", otlp(headers=["X-Key", "x-key"])),
    ("xpu.otlp.http.headers", otlp(headers=[f"h{n}" for n in range(17)])),
    ("xpu.otlp.http.tls", otlp(endpoint="http://gateway", tls={})),
    ("xpu.otlp.http.tls.insecureSkipVerify", otlp(tls={"ca": SECRET, "insecureSkipVerify": True})),
    ("xpu.otlp.http.tls.ca.key", otlp(tls={"ca": {"name": "ca", "key": "a/b"}})),
    ("xpu.otlp.http.tls.clientCertSecret.name", otlp(tls={"clientCertSecret": {"name": "A"}})),
    ("otlp.grpc.tls.insecureSkipVerify", otlp("grpc", tls={"insecureSkipVerify": True})["xpu"]),
    ("otlp.http.endpoint", otlp(endpoint="https://gateway:99999")["xpu"]),
    ("otlp", otlp() | otlp()["xpu"]),
    ("health.xids.ignored", {"health": {"xids": {"ignored": [79], "hardware": [13, 79]}}}),
    *(("disruption.maxUnavailable", {"disruption": {"maxUnavailable": most}}) for most in (-1, "101%", "5")),
    ("xpu.otlp.http.tls.serverName", otlp(tls={"serverName": "a_b"})),
    *(("xpu.otlp.grpc.headers", otlp("grpc", headers=[name])) for name in ("a!b", "GRPC-x", "key-bin")),
    ("kernelModule.kernelMappings", {"kernelModule": {"kernelMappings": []}}),
    ("kernelModule.kernelMappings[0]", module(image="")),
    ("kernelModule.kernelMappings[0].regexp", module(regexp="(?<=6)")),
    ("kernelModule.kernelMappings[0].containerImage", module(image="registry.example:5000/xe")),
    *(("kernelModule.modulesLoadingOrder", module(modulesLoadingOrder=o)) for o in (["xe"], ["mei", "xe"])),
    ("kernelModule.modulesLoadingOrder[1]", module(modulesLoadingOrder=["xe", "xe"])),
]


@pytest.mark.parametrize(("field", "spec"), REFUSED, ids=[field for field, _ in REFUSED])
def test_a_bad_field_is_refused_by_name(apply, field, spec):
    assert f"spec.{field}" in [cause.get("field") for cause in apply(spec).json()["details"]["causes"]]


@pytest.mark.parametrize(
    "spec",
    [
        INTEL_POLICY_SPEC,
        {"dp": {"allowIDs": [], "denyIDs": ["0x4626"], "plugin": "", "levelzero": "old:1"}},
        {"dra": {"image": f"[::1]:5000/a/b__c@sha256:{'0' * 64}"}},
        queues(a=["one/q", "two/q"], b=["one/r"]),
        queues(**{f"c{a}": [f"n{a}/q{b}" for b in range(16)] for a in range(32)}),
        otlp(headers=["Authorization", "key-bin"], tls={"ca": SECRET, "serverName": "a.example"}),
        otlp("grpc", "HTTP://[::1]:4317/a@b"),
        module(
            image="r.example/xe:${KERNEL_FULL_VERSION}-$MOD_NAME",
            modulesLoadingOrder=["xe", "mei"],
            version="1",
        ),
    ],
)
def test_a_good_policy_is_stored_without_a_warning_as_the_controller_reads_it(apply, spec):
    answer = apply(spec)
    assert answer.status_code == 201, answer.text
    assert answer.headers.get("warning") is None, answer.text
    stored = answer.json()["spec"]
    assert PolicySpec.model_validate(stored).stored() == stored


@pytest.mark.parametrize(
    ("field", "spec"),
    [
        ("dp.levelzero", {"resourceRegistration": "dp", "dp": {"levelzero": "old:1"}}),
        ("xpu.otlp.http.headers", otlp(endpoint="http://gateway", headers=["Authorization"])),
        ("otlp.http.tls.insecureSkipVerify", otlp(tls={"insecureSkipVerify": True})["xpu"]),
        ("xpu.otlp.grpc.headers", otlp("grpc", headers=["User-Agent"])),
    ],
)
def test_a_doubtful_field_is_accepted_with_one_warning_that_names_it(apply, field, spec):
    answer = apply(spec)
    (warning,) = answer.headers.get_list("warning")
    assert answer.status_code == 201
    assert f"spec.{field} " in warning


@pytest.mark.parametrize("path", sorted(PROJECT.glob("examples/policies/*")), ids=lambda path: path.stem)
def test_every_field_of_an_example_has_an_effect(apply, path):
    stored = apply(yaml.safe_load(path.read_text())["spec"]).json()["spec"]
    assert ignored_fields(PolicySpec.model_validate(stored), [stored["resourceRegistration"]]) == {}


def test_problems_are_reported_together_without_echoing_a_password(apply):
    answer = apply(
        otlp(endpoint="https://me:hunter2@gateway") | {"dp": {"allowIDs": ["x"], "denyIDs": ["0x0000"]}}
    )
    fields = {cause["field"] for cause in answer.json()["details"]["causes"]}
    assert fields == {"spec.xpu.otlp.http.endpoint", "spec.dp.allowIDs[0]", "spec.dp.denyIDs"}
    assert "hunter2" not in answer.text


def test_a_versioned_module_needs_a_name_that_fits_its_label(apply):
    assert apply(module(version="1"), "a" * 27).is_success
    assert "spec.kernelModule.version" in apply(module(version="1"), "a" * 28).json()["message"]


def test_the_other_resources_examples_are_accepted(cluster):
    folders = [f"--filename={PROJECT}/examples/{name}" for name in ("forms", "maintenance")]
    said = cluster.kubectl("apply", "--dry-run=server", *folders)
    assert all(
        kind in said for kind in ("gpudriver", "gpufirmwareupdate", "gpurecoveryplan", "resourceclaim")
    )
