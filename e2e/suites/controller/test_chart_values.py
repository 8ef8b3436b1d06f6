"""The chart as Helm renders it. No cluster is needed, but Helm is."""

import json

import pytest
import yaml

from e2e.sandbox import chart, programs
from e2e.sandbox.daemon import GPUYARD
from e2e.suites.scenario import Scenario
from gpuyard.api.clusterpolicy.remediation import Remediation
from gpuyard.api.errors import GpuyardError
from hack import generate


@pytest.fixture(autouse=True)
def helm():
    programs.install()


def rendered(*flags):
    return {(d["kind"], d["metadata"]["name"]): d for d in yaml.safe_load_all(chart.render(*flags)) if d}


class TestChartFiles(Scenario):
    def test_the_generated_files_are_current(self):
        assert [path.name for path, text in generate.generated_files() if path.read_text() != text] == [], (
            "run `make generate`"
        )

    def test_the_chart_has_the_packages_version(self):
        described = yaml.safe_load((chart.CHART / "Chart.yaml").read_text())
        assert described["version"] == described["appVersion"] == programs.run(GPUYARD, "--version").strip()

    def test_the_chart_passes_helm_lint(self):
        assert "0 chart(s) failed" in programs.run(
            "helm", "lint", "--strict", "--kube-version=1.34.3", chart.CHART
        )


def test_the_settings_reach_the_controller_as_text(tmp_path):
    values = {
        "image": {"repository": "registry.example/gpuyard", "tag": "1"},
        "imagePullSecrets": [{"name": "a"}, {"name": "b"}],
        "agent": {
            "kubeletRoot": "/k0s",
            "driverRoot": '/a: "$(B)"',
            "resources": {"limits": {"memory": "1Gi"}},
        },
        "namespaceLabels": {"adminAccess": False},
        "openshift": {"enabled": True},
    }
    (tmp_path / "values.yaml").write_text(json.dumps(values))
    objects = rendered(f"--values={tmp_path}/values.yaml")
    pod = objects["Deployment", "gpuyard-controller"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    flags = dict(argument.partition("=")[::2] for argument in container["args"][1:])
    assert container["image"] == "registry.example/gpuyard:1"
    assert pod["imagePullSecrets"] == values["imagePullSecrets"]
    assert flags["--kubelet-root"] == "/k0s"
    assert flags["--driver-root"] == '/a: "$$(B)"'
    assert flags["--pull-secrets"] == "a,b"
    assert json.loads(flags["--agent-resources"])["limits"] == {"memory": "1Gi"}
    assert flags["--namespace-labels"] == "pod-security.kubernetes.io/enforce=privileged"
    assert container["securityContext"]["readOnlyRootFilesystem"]
    assert objects["Role", "gpuyard-agent-scc"]["rules"][0]["resourceNames"] == ["privileged"]
    assert ("Role", "gpuyard-agent-scc") not in rendered()
    assert '"--namespace-labels="' in chart.render("--namespace=default")


def test_two_replicas_get_their_database_from_a_secret_instead_of_a_volume():
    objects = rendered(
        "--set=controller.replicas=2,history.postgres.secret=db,history.persistence.enabled=true"
    )
    pod = objects["Deployment", "gpuyard-controller"]["spec"]["template"]["spec"]
    variable = {
        "name": "GPUYARD_HISTORY_DATABASE",
        "valueFrom": {"secretKeyRef": {"name": "db", "key": "uri"}},
    }
    assert variable in pod["containers"][0]["env"]
    assert "volumes" not in pod
    assert ("PersistentVolumeClaim", "gpuyard-history") not in objects


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("agent.kubeletRoot=relative", "kubeletRoot"),
        ("agent.kubletRoot=/misspelt", "kubletRoot"),
        ("agent.cdiDir=null", "cdiDir"),
        ("nfd.install=true", "--values charts/peers/nfd.yaml"),
        ("kueue.install=true", "--values charts/peers/kueue.yaml"),
        ("controller.replicas=2", "set history.postgres.secret"),
        ("driverAccess.gpuDraEnabled=true,driverAccess.nriPlugin.enabled=true", "cannot be combined"),
        ("driverAccess.runtimeClassName=nvidia", "resourceRegistration=none"),
    ],
)
def test_a_value_that_cannot_work_is_refused_with_the_reason(setting, said):
    with pytest.raises(GpuyardError) as refusal:
        rendered(f"--set={setting}")
    assert said in str(refusal.value).partition(" failed: ")[2]


def test_a_bare_off_in_the_values_reaches_the_policy_as_a_mode(tmp_path):
    (tmp_path / "values.yaml").write_text("policy: {spec: {health: {remediation: {mode: off}}}}")
    spec = rendered(f"--values={tmp_path}/values.yaml")["ClusterPolicy", "default"]["spec"]
    assert Remediation.model_validate(spec["health"]["remediation"]).mode == "off"
