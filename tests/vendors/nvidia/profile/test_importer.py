"""The GPU Operator's settings become gpuyard's, and each one that does not is listed."""

import copy
import json
import re
from itertools import islice
from pathlib import Path

import pytest
import yaml

from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpudriver.crd import DriverSpec
from gpuyard.api.modes import Mode
from gpuyard.domain.driver_upgrade import DriverNode, DriverPool, plan_nodes
from gpuyard.vendors.importing.document import Document
from gpuyard.vendors.importing.fields import set_field
from gpuyard.vendors.importing.result import convert
from gpuyard.vendors.maintenance_lookup import driver_provider
from tests.fuzzing import damaged_documents
from tests.support.operator_settings import BUSY_VALUES, MIG_CONFIG, config_map, nvidia_object, time_slicing

PAGE = Path(__file__).parents[4] / "docs/tasks/migrate-from-the-vendors-stacks.md"
NO_NFD = {"nfd": {"enabled": False}}
DEPLOY = "nvidia.com/gpu.deploy.driver"


def imported(*bodies, **more):
    return convert([Document(f"file-{number}.yaml", body) for number, body in enumerate(bodies)], **more)


def omitted(result):
    return {omission.path for omission in result.omissions}


def drivers(result):
    return {driver["metadata"]["name"]: driver["spec"] for driver in result.resources}


def at(tree, path):
    for key in path.split("."):
        tree = tree.get(key, {})
    return tree


def policy(spec, **more):
    return nvidia_object("ClusterPolicy", "cluster-policy", {"dcgm": {"enabled": False}} | spec, **more)


def variable(name, value):
    return [{"name": name, "value": value}]


TOLERATIONS = [{"key": "team", "operator": "Exists"}]
PROXY = variable("NO_PROXY", ".svc")
# Each row has the operator's setting, a value for it, our field, and the value that this must get.
EQUIVALENTS = [
    ("mig.strategy", "mixed", "nvidia.migStrategy", "mixed"),
    ("migManager.config.name", "mine", "nvidia.migConfigMap", "mine"),
    ("devicePlugin.config.name", "mine", "nvidia.devicePluginConfigMap", "mine"),
    ("devicePlugin.config.default", "t4", "nvidia.defaultDevicePluginConfig", "t4"),
    ("devicePlugin.env", variable("DP_DISABLE_HEALTHCHECKS", 94), "health.xids", {"application": [94]}),
    ("devicePlugin.env", variable("DP_ENABLE_HEALTHCHECKS", "13, 31"), "health.xids", {"hardware": [13, 31]}),
    ("dcgmExporter.enabled", False, "metrics.dcgmNames", False),
    ("dcgmExporter.serviceMonitor.enabled", True, "prometheusIntegration", True),
    ("dcgmExporter.serviceMonitor.interval", "1m", "prometheus.interval", "1m"),
    ("dcgmExporter.serviceMonitor.additionalLabels", {"a.b/c": 1}, "prometheus.labels", {"a.b/c": "1"}),
    ("daemonsets.tolerations", TOLERATIONS, "tolerations", TOLERATIONS),
    (
        "operator.runtimeClass",
        "gpu",
        "runtime.runtimeClasses",
        ["nvidia", "nvidia-cdi", "nvidia-legacy", "gpu"],
    ),
    ("draDriver.featureGates", {"MPSSupport": True}, "nvidia.allowMPS", True),
    ("draDriver.featureGates", {"DynamicMIG": True}, "nvidia.migOnDemand", True),
    ("draDriver.featureGates", {"PassthroughSupport": True}, "dra.manageBinding", True),
    ("driver.repository", "mirror.example/nv", "repository", "mirror.example/nv"),
    ("driver.image", "signed", "image", "signed"),
    ("driver.version", 580, "version", "580"),
    ("driver.usePrecompiled", "true", "usePrecompiled", True),
    ("driver.kernelModuleType", "proprietary", "kernelModuleType", "proprietary"),
    ("driver.useOpenKernelModules", True, "kernelModuleType", "open"),
    ("driver.kernelModuleConfig", {"name": "mine"}, "kernelModuleConfig", {"name": "mine"}),
    ("driver.repoConfig", {"configMapName": "mine"}, "repoConfig", {"name": "mine"}),
    ("driver.certConfig", {"name": "mine"}, "certConfig", {"name": "mine"}),
    ("driver.rdma", {"enabled": True, "useHostMofed": True}, "rdma", {"enabled": True, "useHostMofed": True}),
    ("driver.env", PROXY, "env", PROXY),
    ("driver.imagePullSecrets", ["one", {"name": "two"}], "imagePullSecrets", ["one", "two"]),
    (
        "driver.upgradePolicy",
        {"autoUpgrade": False, "maxParallelUpgrades": 0, "gpuPodDeletion": {"deleteEmptyDir": True}},
        "upgradePolicy",
        {"maxParallelUpgrades": 0, "podDeletion": {"deleteEmptyDir": True}},
    ),
    ("hostPaths.kubeletRootDir", "/k0s/kubelet/", "agent.kubeletRoot", "/k0s/kubelet"),
    ("hostPaths.driverInstallDir", "/opt/nvidia", "agent.driverRoot", "/opt/nvidia"),
    ("daemonsets.priorityClassName", "high", "agent.priorityClassName", "high"),
    ("operator.nodeSelector", {"infra": ""}, "controller.nodeSelector", {"infra": ""}),
    ("operator.tolerations", TOLERATIONS, "controller.tolerations", TOLERATIONS),
    ("operator.imagePullSecrets", ["one"], "imagePullSecrets", [{"name": "one"}]),
    ("platform.openshift", True, "openshift.enabled", True),
]


@pytest.mark.parametrize(("setting", "value", "field", "expected"), EQUIVALENTS)
def test_a_setting_reaches_its_equivalent(setting, value, field, expected):
    values = {"devicePlugin": {"config": {"name": "any"}}, "driver": {"enabled": "InstallDir" not in setting}}
    set_field(values, setting, value)
    result = imported(values | NO_NFD)
    tree = drivers(result)["default"] if setting.startswith("driver.") else result.spec | result.chart_values
    assert (at(tree, field), omitted(result)) == (expected, set())


def test_the_operators_service_monitor_offers_no_resource_that_gives_a_pod_every_gpu():
    spec = imported({"dcgmExporter": {"serviceMonitor": {"enabled": True}}}).spec
    assert spec["prometheusIntegration"]
    assert "resourceMonitoring" not in spec


def test_the_task_page_has_each_equivalent_in_one_row():
    rows = [re.findall("`(.+?)`", line) for line in PAGE.read_text().splitlines() if line.startswith("| `")]

    def is_named(path, names):
        """A row writes `a.b`, `.c` for `a.b` and `a.c`."""
        return path in names or (
            "." + path.rpartition(".")[2] in names and path.startswith(names[0].rpartition(".")[0])
        )

    absent = [
        setting
        for setting, _, field, _ in EQUIVALENTS
        if not any(is_named(setting, row) and field in row for row in rows)
    ]
    assert absent == []


@pytest.mark.parametrize(
    ("values", "paths"),
    [
        ({"gds": {"enabled": True, "version": "2"}}, {"gds.enabled"}),
        ({"gds": {"enabled": False, "version": "2"}, "vgpuManager": {"enabled": True}}, set()),
        (
            {"sandboxWorkloads": {"enabled": True}, "vgpuManager": {"enabled": True}},
            {"sandboxWorkloads.enabled", "vgpuManager.enabled"},
        ),
        ({"toolkit": {"env": variable("CONTAINERD_SOCKET", "/k3s")}}, {"toolkit.env[CONTAINERD_SOCKET]"}),
        ({"toolkit": {"enabled": False, "env": variable("CONTAINERD_SOCKET", "/k3s")}}, set()),
        ({"toolkit": {"installDir": "/usr/local/nvidia"}, "validator": None, "cdi": {}}, set()),
        ({"driver": {"licensingConfig": {"secretName": "nls"}}}, {"driver.licensingConfig.secretName"}),
        ({"driver": {"new": {"mode": False}}, "other": 0}, {"driver.new.mode", "other"}),
        ({"driver": {"kernelModuleType": "odd"}}, {"driver.kernelModuleType"}),
        (
            {"dcgmExporter": {"serviceMonitor": {"interval": "1m30s"}}},
            {"dcgmExporter.serviceMonitor.interval"},
        ),
        ({"daemonsets": {"tolerations": [{"effect": "NoSchedule"}]}}, {"daemonsets.tolerations"}),
        ({"migManager": {"config": {"default": "all-1g.5gb"}}}, {"migManager.config.default"}),
    ],
)
def test_exactly_the_settings_in_use_without_an_equivalent_are_listed(values, paths):
    assert omitted(imported(values | NO_NFD)) == paths


def test_an_unknown_key_is_listed_wherever_it_is():
    def mappings(tree, path):
        yield path, tree
        for key, inner in tree.items():
            if isinstance(inner, dict) and key not in ("data", "nodeSelector", "additionalLabels"):
                yield from mappings(inner, f"{path}{key}.")

    values = copy.deepcopy(BUSY_VALUES)
    added = {f"{path}novel": tree.setdefault("novel", "x") for path, tree in list(mappings(values, ""))}
    assert omitted(imported(values)) == {*added, "nfd.enabled"}


def test_later_values_win_and_null_removes_a_section():
    first = {"mig": {"strategy": "mixed"}, "driver": {"version": "1", "rdma": {"enabled": True}}}
    result = imported(first, {"driver": {"version": "2", "rdma": None}})
    driver = drivers(result)["default"]
    assert (result.spec["nvidia"]["migStrategy"], driver["version"], "rdma" in driver) == (
        "mixed",
        "2",
        False,
    )


def test_a_cluster_policy_wins_over_values_and_the_loser_is_listed():
    result = imported(policy({"mig": {"strategy": "mixed"}}), {"mig": {"strategy": "none"}} | NO_NFD)
    assert (result.spec["nvidia"]["migStrategy"], omitted(result)) == ("mixed", {"mig.strategy"})


def test_a_cluster_policy_does_not_get_the_charts_defaults():
    result = imported(policy({"driver": {"version": "1"}}))
    assert result.spec == {"nvidia": {"migStrategy": "none"}}
    assert "upgradePolicy" not in drivers(result)["default"]


def release(kind, spec):
    return {"apiVersion": "example.io/v1", "kind": kind, "metadata": {"name": "gpus"}, "spec": spec}


MIXED = {"mig": {"strategy": "mixed"}}
PARAMETERS = {"parameters": variable("mig.strategy", "mixed")}


@pytest.mark.parametrize(
    "body",
    [
        {"gpu-operator": MIXED},
        release("HelmRelease", {"chart": {"spec": {"chart": "gpu-operator"}}, "values": MIXED}),
        release("HelmChart", {"chart": "gpu-operator", "valuesContent": yaml.dump(MIXED)}),
        release("Application", {"source": {"chart": "gpu-operator", "helm": {"valuesObject": MIXED}}}),
        release("Application", {"sources": [{"ref": "x"}, {"chart": "gpu-operator", "helm": PARAMETERS}]}),
    ],
)
def test_values_are_found_inside_what_installs_the_chart(body):
    assert imported(body).spec["nvidia"]["migStrategy"] == "mixed"


def test_a_gpu_cluster_is_dra_and_has_no_driver_of_its_own():
    result = imported(nvidia_object("GPUCluster", "gpus", {"draDriver": {}}))
    assert (result.modes, result.resources) == ({"nvidia": Mode.DRA}, [])
    assert omitted(result) == {"draDriver.computeDomains.enabled"}


class TestDrivers:
    def pool_of(self, result, labels):
        """Run the controller's planner on pools that were all created in the same second."""
        pools = [
            DriverPool(name, "now", DriverSpec.model_validate(spec)) for name, spec in drivers(result).items()
        ]
        node = DriverNode("node", labels, {}, [], True, "ubuntu 24.04", "6.8", None)
        plan = plan_nodes(driver_provider(), [node], pools).get("node")
        return plan and plan.pool.spec.version

    def test_no_node_is_taken_while_the_operator_has_its_driver(self):
        result = imported({"driver": {"version": "570"}})
        found = [self.pool_of(result, labels) for labels in ({}, {DEPLOY: "true"}, {DEPLOY: "gpuyard"})]
        assert found == [None, None, "570"]

    def test_the_default_pool_gets_only_the_nodes_that_no_other_selects(self):
        values = {"driver": {"version": "570", "nvidiaDriverCRD": {"enabled": True}}}
        gold = nvidia_object("NVIDIADriver", "gold.v2", {"version": "580", "nodeSelector": {"gold": ""}})
        result = imported(values, gold)
        found = [self.pool_of(result, {DEPLOY: "gpuyard"} | labels) for labels in ({"gold": ""}, {})]
        assert found == ["580", "570"]
        assert all(re.fullmatch("[a-z0-9-]{1,32}", name) for name in drivers(result))

    def test_a_host_driver_gets_none(self):
        assert imported({"driver": {"enabled": False, "version": "570"}}).resources == []

    def test_a_vgpu_driver_gets_none(self):
        result = imported(
            nvidia_object("NVIDIADriver", "grid", {"driverType": "vgpu", "version": "570-grid"})
        )
        assert (result.resources, omitted(result)) == ([], {"spec.driverType"})

    def test_a_pool_that_the_running_operator_ignores_gets_none(self):
        running = policy({"driver": {"version": "570"}}, status={"state": "ready"})
        result = imported(running, nvidia_object("NVIDIADriver", "stray", {"version": "580"}))
        assert ([spec["version"] for spec in drivers(result).values()], omitted(result)) == (
            ["570"],
            {"spec"},
        )

    def test_a_whole_image_reference_is_split(self):
        driver = drivers(imported(policy({"driver": {"image": "mirror:5000/nv/driver:550.90.07-rhcos4.16"}})))
        image = [driver["default"][key] for key in ("repository", "image", "version")]
        assert image == ["mirror:5000/nv", "driver", "550.90.07"]

    def test_a_missing_version_comes_from_the_nodes(self):
        result = imported(policy({}), node_labels=[{"nvidia.com/cuda.driver-version.full": "550.90.07"}, {}])
        assert drivers(result)["default"]["version"] == "550.90.07"


class TestConfigMaps:
    NAMED = policy({"devicePlugin": {"config": {"name": "sharing"}}})

    def test_a_named_one_is_copied_and_gets_no_default_that_it_lacked(self):
        result = imported(self.NAMED, config_map("sharing", {"t4": time_slicing(4)}))
        assert result.config_maps == {"sharing": {"data": {"t4": time_slicing(4)}}}
        assert "defaultDevicePluginConfig" not in result.spec["nvidia"]

    def test_a_missing_one_stays_named(self):
        result = imported(self.NAMED)
        assert (result.spec["nvidia"]["devicePluginConfigMap"], [*result.missing_config_maps]) == (
            "sharing",
            ["sharing"],
        )

    def test_one_among_the_charts_extra_objects_is_found(self):
        extra = {"extraObjects": [config_map("sharing", {"t4": time_slicing(4)})]}
        result = imported(self.NAMED["spec"] | extra | NO_NFD)
        assert ([*result.config_maps], result.missing_config_maps, omitted(result)) == (
            ["sharing"],
            {},
            set(),
        )

    def test_bare_files_become_the_configs_of_all_nodes(self):
        result = imported(yaml.safe_load(time_slicing(10)), yaml.safe_load(MIG_CONFIG))
        nvidia = result.spec["nvidia"]
        sharing = result.config_maps[nvidia["devicePluginConfigMap"]]["data"][
            nvidia["defaultDevicePluginConfig"]
        ]
        layouts = result.config_maps[nvidia["migConfigMap"]]["data"]["config.yaml"]
        assert [*map(yaml.safe_load, (sharing, layouts))] == [
            *map(yaml.safe_load, (time_slicing(10), MIG_CONFIG))
        ]

    def test_a_strategy_that_the_operator_overrides_is_left_out(self):
        text = time_slicing(4) + "flags: {migStrategy: none}\n"
        result = imported(policy(self.NAMED["spec"] | MIXED), config_map("sharing", {"any": text}))
        assert yaml.safe_load(result.config_maps["sharing"]["data"]["any"]) == yaml.safe_load(time_slicing(4))
        assert omitted(result) == {"data.any[flags.migStrategy]"}

    def test_mps_and_a_malformed_config_are_listed(self):
        data = {"mps": time_slicing(4).replace("timeSlicing", "mps"), "bad": time_slicing(0)}
        assert omitted(imported(config_map("sharing", data))) == {"data.mps[sharing.mps]", "data.bad"}

    def test_only_the_metrics_that_the_agent_lacks_are_listed(self):
        rows = "DCGM_FI_DEV_GPU_TEMP, gauge, a\n# DCGM_FI_DEV_OFF, gauge, b\nDCGM_FI_DEV_NOVEL, gauge, c\n"
        result = imported(config_map("metrics", {"dcgm-metrics.csv": rows}))
        assert omitted(result) == {"data.dcgm-metrics.csv[DCGM_FI_DEV_NOVEL]"}


def test_damaged_settings_are_converted_or_refused():
    outcomes = set()
    for values in islice(damaged_documents(BUSY_VALUES), 0, None, 7):
        if not isinstance(values, dict):
            continue  # The command refuses such a document when it reads the file.
        try:
            json.dumps(imported(values).objects(Mode.DP, "default", "gpuyard"))
            outcomes.add("converted")
        except GpuyardError:
            outcomes.add("refused")
    assert outcomes == {"converted", "refused"}
