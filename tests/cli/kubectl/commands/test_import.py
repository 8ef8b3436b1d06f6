"""`kubectl gpu import` with files, which needs no cluster, and its choice of the mode."""

import base64
import csv
import json

import pytest
import yaml
from typer.testing import CliRunner

from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import Mode
from gpuyard.cli.kubectl.commands.import_.mode import Usage, choose_mode
from gpuyard.cli.kubectl.main import build_app
from tests.support.operator_settings import BUSY_VALUES, config_map, nvidia_object, real_settings_files

SECRET = "hunter2xyz"
VALUES = yaml.safe_dump(BUSY_VALUES)


def run(*arguments, given=None):
    flags = ["-f", "-"] if given is not None else []
    arguments = ["import", *flags, *arguments, "--kubeconfig=/nonexistent"]
    return CliRunner().invoke(build_app(["import"]), arguments, input=given, catch_exceptions=False)


def objects(result):
    assert result.exit_code == 0, result.output
    return {f"{item['kind']}/{item['metadata']['name']}": item for item in yaml.safe_load_all(result.stdout)}


def test_the_resources_go_to_standard_output_and_the_rest_to_standard_error():
    result = run("-n", "gpus", given=VALUES)
    printed = objects(result)
    assert [*printed] == [
        "ConfigMap/layouts",
        "ConfigMap/sharing",
        "ClusterPolicy/default",
        "GPUDriver/default",
    ]
    assert printed["ConfigMap/sharing"]["metadata"]["namespace"] == "gpus"
    assert printed["ClusterPolicy/default"]["spec"]["resourceRegistration"] == "dp"
    for line in ("The mode is dp, because", "  agent.kubeletRoot: ", "Secret mirror into the namespace gpus"):
        assert line in result.stderr


@pytest.mark.parametrize(
    "given",
    [
        "USER-SUPPLIED VALUES:\n" + VALUES,
        ("COMPUTED VALUES:\n" + VALUES).replace("\n", "\r\n").encode("utf-16"),
        VALUES.encode("utf-8-sig"),
        json.dumps(BUSY_VALUES, indent="\t", sort_keys=True),
        f"---\n{VALUES}---\n",
        "mig: {strategy: none}\n" + VALUES,
    ],
    ids=["helm", "powershell", "bom", "json", "separators", "a-key-twice"],
)
def test_a_file_reads_the_same_however_it_was_saved(given):
    assert run(given=given).stdout == run(given=VALUES).stdout


def test_a_release_with_no_values_has_the_charts_defaults():
    assert [*objects(run(given="USER-SUPPLIED VALUES:\nnull\n"))] == [
        "ClusterPolicy/default",
        "GPUDriver/default",
    ]


def test_json_is_a_list_and_csv_has_the_omissions():
    assert json.loads(run("-ojson", given=VALUES).stdout)["items"] == [*objects(run(given=VALUES)).values()]
    rows = csv.DictReader(run("-ocsv", given=VALUES).stdout.splitlines())
    assert [row["setting"] for row in rows] == ["nfd.enabled"]


def test_the_mode_can_be_given():
    result = run("--mode=dra", "--values", given=VALUES)
    assert yaml.safe_load(result.stdout)["policy"]["spec"]["resourceRegistration"] == "dra"
    assert "gpuyard.dev/mode=dp" in result.stderr


@pytest.mark.parametrize("flag", ["--values", "-oyaml", "-ojson", "-ocsv"])
def test_no_secret_and_no_terminal_escape_is_printed(flag):
    url = f"https://reader:{SECRET}@mirror.example"
    variables = [{"name": "HTTP_PROXY", "value": url}, {"name": "PLAIN", "value": SECRET}, f"A={SECRET}"]
    spec = {
        "driver": {
            "env": variables,
            "repoConfig": {"configMapName": "repos"},
            "certConfig": {"name": "certs"},
        },
        "toolkit": {"env": variables, "args": [f"--token={SECRET}"], "repository": url},
        "new\x1b[31m": SECRET,
        url: True,
    }
    encoded = base64.b64encode(f"password={SECRET}".encode("utf-16")).decode()
    items = [
        nvidia_object("ClusterPolicy", "policy", spec),
        nvidia_object("NVIDIADriver", "pool", {"repository": url, "nodeSelector": {"a": "b"}}),
        config_map("repos", {"mirror.repo": f"baseurl={url}"}),
        config_map("certs", {}) | {"binaryData": {"file": encoded}},
        config_map("licence", {}) | {"kind": "Secret", "stringData": {"token": SECRET}},
    ]
    result = run(flag, given=json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
    assert result.exit_code == 0
    assert [text for text in (SECRET, encoded, "\x1b") if text in result.output] == []
    for name in (
        "env[HTTP_PROXY]",
        "driver.env[PLAIN]",
        "ConfigMap repos",
        "ConfigMap certs",
        "Secret/licence",
    ):
        assert name in result.stderr


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("", "has no YAML or JSON document"),
        (SECRET, "not a mapping"),
        (f"driver:\n  token: '{SECRET}\n", "is not valid YAML at line"),
        (f"replicas: {SECRET}", "finds none of the settings"),
        ("gfd: {enabled: true}\nmigStrategy: mixed", "finds none of the settings"),
        (f"driver: {{enabled: {SECRET}}}", "driver.enabled must be true or false"),
        ("mig: {strategy: both}", "mig.strategy must be none, single or mixed"),
        ("sharing: {timeSlicing: {resources: []}}", "resources must be a list"),
        ("a-gpu-operator: {x: 1}\nb-gpu-operator: {x: 1}", "give only those of the one in use"),
        ("driver:\n" + "".join(f"  key{n}: 1\n" for n in range(5001)), "more than 5,000 settings"),
        ("[" * 100, "nests more than 32 deep"),
        ("#" * (4 * 1024 * 1024 + 1), "larger than 4 MiB"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_input_is_refused_with_its_cause(given, message):
    with pytest.raises(GpuyardError, match=f"standard input.*{message}|{message}.*standard input") as raised:
        run(given=given)
    assert SECRET not in str(raised.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(GpuyardError, match=r"cannot read .*absent\.yaml: No such file"):
        run("-f", str(tmp_path / "absent.yaml"))


def test_the_operators_own_files_list_only_what_is_on_and_lacking():
    listed = {
        path.name: [row["setting"] for row in csv.DictReader(run("-ocsv", f"-f{path}").stdout.splitlines())]
        for path in real_settings_files()
    }
    assert listed["values.yaml"] == ["nfd.enabled"]
    assert listed["v1_clusterpolicy.yaml"] == ["spec.dcgm.enabled", "spec.operator.use_ocp_driver_toolkit"]
    assert listed["plugin-config.yaml"] == listed["nvidia_v1alpha1_nvidiadriver.yaml"] == []


@pytest.mark.parametrize(
    ("settings", "usage", "mode"),
    [
        ({}, None, Mode.DP),
        ({"nvidia": Mode.DRA}, None, Mode.DRA),
        ({"nvidia": Mode.DRA}, Usage(), Mode.DRA),
        ({"nvidia": Mode.DP, "intel": Mode.DRA}, None, Mode.DP),
        ({"nvidia": Mode.DRA}, Usage(resource_pods=1, plugin_nodes=1), Mode.DP),
        ({}, Usage(plugin_nodes=1, has_slices=True), Mode.DP),
        ({"nvidia": Mode.DP}, Usage(claims=1, has_slices=True), Mode.DRA),
        ({}, Usage(has_slices=True), Mode.DRA),
        ({}, Usage(resource_pods=1, claims=1, plugin_nodes=1), Mode.DP),
        ({}, Usage(resource_pods=1, claims=1, dra_serves_resources=True), Mode.DRA),
    ],
)
def test_the_workloads_choose_the_mode_and_otherwise_the_settings(settings, usage, mode):
    assert choose_mode(settings, usage)[0] is mode
