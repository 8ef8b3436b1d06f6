"""The metrics, through a real Prometheus and promtool."""

import base64
import json
import math
import re

import pytest
import yaml

from e2e.sandbox import chart, programs
from e2e.sandbox.kubeapi import pods
from e2e.sandbox.manifests import SLEEP_FOREVER, mig_request, request
from e2e.sandbox.metrics import parse_samples
from e2e.sandbox.names import SLOTS
from e2e.sandbox.services import RULES, Prometheus
from e2e.sandbox.waiting import until
from e2e.suites.scenario import Scenario
from gpuyard.controller.clusterpolicy import references
from gpuyard.controller.clusterpolicy.components import monitoring
from gpuyard.simulator.partitions import write_mig
from hack.dashboards import dashboards
from tests.controller.clusterpolicy.builders import snapshot, spec


def lint(text):
    """Run promtool's linter, but for the vendors' metric names, which are not ours to choose."""
    ours = "".join(line for line in text.splitlines(True) if not re.match(r"(# \w+ )?(DCGM_|hw_)", line))
    assert programs.run("promtool", "check", "metrics", input=ours) == ""


def service_monitors_token(env):
    """Follows the agents' ServiceMonitor to its Secret, as the Prometheus Operator does."""
    found = {references.METRICS_TOKEN[:2]: references.Referenced("1", {references.METRICS_TOKEN[2]: ""})}
    plan = monitoring.plan(
        snapshot(spec(resourceMonitoring=True, prometheusIntegration=True), references=found)
    )
    monitor = next(item for item in plan.objects if item["kind"] == "ServiceMonitor")
    source = monitor["spec"]["endpoints"][0]["authorization"]["credentials"]
    path = f"/api/v1/namespaces/{monitor['metadata']['namespace']}/secrets/{source['name']}"
    return base64.b64decode(until("the token", lambda: env.api.get(path).get("data"))[source["key"]]).decode()


def ask(env, *arguments):
    return json.loads(env.controller.query_with_plugin(*arguments, "-o", "json").stdout or "{}")


def check_who_gets_names(env, agent, names):
    def scrape(account=None, *audiences):
        if not account:
            return agent.get("/metrics").text
        path = f"/api/v1/namespaces/gpuyard/serviceaccounts/{account}/token"
        token = env.api.create(path, {"spec": {"audiences": audiences}})["status"]["token"]
        return agent.get("/metrics", headers={"Authorization": f"Bearer {token}"}).text

    def named(text):
        assert parse_samples(text, "DCGM_FI_DEV_GPU_UTIL")
        found = [name for name in names if name in text]
        assert [s.value for s in parse_samples(text, "gpuyard_scrape_authorized")] == [bool(found)]
        return found

    assert named(scrape("gpuyard-metrics-reader", "gpuyard.dev/metrics")) == names
    for caller in ((), ("default",), ("gpuyard-agent",), ("gpuyard-metrics-reader", "elsewhere")):
        assert named(scrape(*caller)) == []
    lint(text := scrape())
    series = [line.rpartition(" ")[0] for line in text.splitlines() if not line.startswith("#")]
    assert len(series) == len(set(series))
    for daemon in (agent, env.controller.daemon):
        assert not re.search("default|alone|third", daemon.get("/readyz").text + daemon.get("/healthz").text)


class TestMetricsInPrometheus(Scenario):
    def value(self, expression):
        return until(expression, lambda: self.prometheus.query(expression))[0][1]

    def test_the_agents_metrics_pass_promtool(self, env, real_node):
        env.controller.start_with_policy()
        host = real_node.simulate("h100:4,b60")
        write_mig(host.root, SLOTS[3], [(9, 0, [3]), (19, 4, [1])])
        host.set_load(SLOTS[3], 70, memory_mib=100, start=0)
        host.set_load(SLOTS[3], 35, memory_mib=20, start=4)
        real_node.set_nvml(0, utilization=60, memory_used=10 * 2**30)
        real_node.set_nvml(1, utilization=25)
        real_node.start_agent()
        real_node.run_pod("first")
        for name in ("second", "third"):
            container = {"name": "main", "image": "busybox:1.37", "command": ["sh", "-c", SLEEP_FOREVER]}
            pod = {
                "containers": [container | {"resources": {"claims": [{"name": "gpu"}]}}],
                "resourceClaims": [{"name": "gpu", "resourceClaimName": "first"}],
            }
            env.api.create(pods("default"), {"metadata": {"name": name}, "spec": pod})
        real_node.run_pod("alone", request())
        real_node.run_pod("sliced", mig_request("3g.40gb"))
        real_node.host.fault(SLOTS[0], "xid=79")
        until("all five", lambda: sum("pod_uid" in s.labels for s in real_node.consumer_samples()) == 5)
        lint(text := real_node.scrape_as_prometheus())
        self.text = text

    def test_only_the_metrics_reader_gets_the_names_of_pods(self, env, real_node):
        uid = real_node.pod("alone")["metadata"]["uid"]
        check_who_gets_names(
            env, real_node.agent, ['"default"', '"first"', '"third"', '"alone"', '"sliced"', '"main"', uid]
        )

    def test_the_controllers_metrics_pass_promtool(self, env):
        lint(env.controller.daemon.get("/metrics").text)
        assert (
            "# TYPE DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION counter\nDCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{"
            in self.text
        )

    def test_a_shared_gpu_counts_once(self, env, real_node):
        daemons = {"gpuyard-agent": real_node.agent, "gpuyard-controller": env.controller.daemon}
        jobs = {job: [daemon.url().removeprefix("http://")] for job, daemon in daemons.items()}
        tokens = {"gpuyard-agent": service_monitors_token(env)}
        self.prometheus = Prometheus(env.cluster.space, jobs, tokens)
        env.callback(self.prometheus.process.stop)

        on_first = f'{{slot="{SLOTS[0]}"}}'
        assert self.value(f"sum(gpuyard_gpu_utilization_ratio{on_first})") == 0.6
        assert self.value("sum(DCGM_FI_DEV_GPU_UTIL)") == 85
        by_pod = (
            "gpuyard_gpu_holder_share_ratio * on (node, slot) group_left () gpuyard_gpu_utilization_ratio"
        )
        shares = {labels["pod"]: round(share, 6) for labels, share in self.prometheus.query(by_pod)}
        assert shares == {"first": 0.2, "second": 0.2, "third": 0.2, "alone": 0.25}

    def test_the_vendors_metric_names_are_served(self, real_node):
        ((labels, _),) = self.prometheus.query('DCGM_FI_DEV_GPU_UTIL{pod!=""}')
        assert (
            labels.items()
            >= {
                "gpu": "1",
                "UUID": real_node.host.machine.cards[1].nvml["uuid"],
                "pci_bus_id": "00000000:19:00.0",
                "device": "nvidia1",
                "Hostname": real_node.name,
                "namespace": "default",
                "pod": "alone",
                "container": "main",
                "dra_claim_name": "alone",
            }.items()
        )
        assert self.value('DCGM_FI_DEV_FB_USED{gpu="0"}') == 10240
        assert (
            self.value(
                f'hw_temperature_celsius{{statistic="max",node="{real_node.name}",hw_sensor_location="gpu"}}'
            )
            == 40
        )

    def test_a_mig_instances_load_goes_to_its_pod(self, env, real_node):
        def of_pod_in_panel(title):
            panels = dashboards()["tenant"]["panels"]
            panel = next(p for p in panels if (p["title"], p["type"]) == (title, "timeseries"))
            return self.value(
                f'({panel["targets"][0]["expr"]}) and on (pod) {{pod="sliced"}}'.replace(
                    "$namespace", "default"
                )
            )

        instance = '{gpu="3",GPU_I_ID="1",GPU_I_PROFILE="3g.40gb",pod="sliced"}'
        assert self.value(f"DCGM_FI_PROF_GR_ENGINE_ACTIVE{instance}") == 0.7
        assert self.value('DCGM_FI_PROF_GR_ENGINE_ACTIVE{pod="alone"}') == 0.25
        assert self.value('sum(DCGM_FI_DEV_FB_USED{gpu="3"})') == 120
        shown = [round(of_pod_in_panel(title), 3) for title in ("GPUs", "Utilisation", "Memory in use")]
        assert shown == [0.429, 0.7, 100 * 2**20]
        gpus = until("top", lambda: ask(env, "top", real_node.name).get("gpus"))
        assert [round(gpu["busy"], 3) for gpu in gpus if gpu["slot"] == SLOTS[3]] == [0.35]

    def test_the_daemons_report_their_own_work(self):
        assert (
            self.value('gpuyard_agent_call_duration_seconds_count{call="prepare",driver="gpu.nvidia.com"}')
            >= 2
        )
        assert self.value("gpuyard_controller_reconcile_duration_seconds_count") > 0

    def test_a_fault_fires_its_alert(self, real_node):
        assert self.value(f'ALERTS{{alertname="GPUUnhealthy",serial="{real_node.serials()[0]}"}}') == 1

    def test_an_anonymous_scrape_lacks_only_the_series_about_pods(self, real_node):
        # Without the token, a Prometheus gets every other series.
        anonymous = {
            line.partition("{")[0].partition(" ")[0]
            for line in real_node.agent.get("/metrics").text.splitlines()
        }
        scraped = {
            labels["__name__"]
            for labels, _ in self.prometheus.query('{job="gpuyard-agent",slot!="",alertname=""}')
        }
        assert scraped - anonymous == {
            "gpuyard_gpu_holder_info",
            "gpuyard_gpu_holder_share_ratio",
            "gpuyard_gpu_holder_partition_share_ratio",
        }
        assert real_node.metric_values("gpuyard_gpu_pods", vendor="nvidia") == [3, 1, 0, 1]

        self.variables = {"node": real_node.name, "serial": real_node.serials()[0], "namespace": "default"}

    def test_every_dashboard_query_has_data(self, real_node):
        config_map = yaml.safe_load(
            chart.render("--set=dashboards.enabled=true", "--show-only=templates/dashboards.yaml")
        )
        assert sorted(config_map["data"]) == ["fleet.json", "gpu.json", "node.json", "tenant.json"]
        until("two scrapes", lambda: self.prometheus.query("rate(gpuyard_gpu_energy_joules_total[1m])"))
        real_node.run_pod("later")  # For a rate of calls.
        for dashboard in map(json.loads, config_map["data"].values()):
            for variable in dashboard["templating"]["list"][1:]:
                metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
                assert self.variables[variable["name"]] in [
                    labels.get(label) for labels, _ in self.prometheus.query(metric)
                ]
            for panel in dashboard["panels"]:
                query = re.sub(
                    r"\$(\w+)", lambda name: self.variables.get(name[1], "5m"), panel["targets"][0]["expr"]
                )
                until(query, lambda q=query: any(not math.isnan(v) for _, v in self.prometheus.query(q)))

    def test_busy_hours_cover_a_mig_instance(self, env, real_node):
        def measured_rows():
            rows = ask(env, "usage", "--since=1h", "--by=pod").get("rows", ())
            return [row for row in rows if row.get("pod") == "sliced" and row["busyHours"]]

        real_node.delete_pod("sliced")
        (row,) = until("the pod's busy hours", measured_rows)
        assert row["busyHours"] / (row["hours"] - row["unmeasuredHours"]) == pytest.approx(0.7, abs=0.02)


class TestOptionalSeries(Scenario):
    def test_odd_text_in_a_label_stays_text(self, env):
        self.node = env.add_node("geforce,flex170")
        self.node.set_nvml(0, name='A "GPU" \\ {x="1"} untyped')
        self.node.start_agent("--no-vendor-metrics=intel")
        assert [s.labels["modelName"] for s in self.node.metric_samples("DCGM_FI_DEV_GPU_TEMP")] == [
            'A "GPU" \\ {x="1"} untyped'
        ]

    def test_a_vendors_metric_names_can_be_left_out(self):
        assert self.node.metric_values("hw_gpu_info") == []
        assert self.node.metric_values("gpuyard_gpu_temperature_celsius") == [35, 40]

    def test_what_a_gpu_does_not_report_has_no_series(self):
        # Neither reports these, and a simulated Intel card has no idle counter to give its load.
        assert self.node.metric_values("gpuyard_gpu_nvlink_bytes_total") == []
        assert self.node.metric_values("DCGM_FI_DEV_MEMORY_TEMP") == []
        assert [s.labels["vendor"] for s in self.node.metric_samples("gpuyard_gpu_utilization_ratio")] == [
            "nvidia"
        ]


class TestAlerts(Scenario):
    def test_each_fires_as_it_should(self):
        self.cases = programs.PROJECT / "e2e/suites/health/alerts.yaml"
        assert "SUCCESS" in programs.run("promtool", "test", "rules", self.cases)

    def test_each_has_a_test_case(self):
        self.rules = yaml.safe_load(RULES.read_text())["groups"][0]["rules"]
        assert [
            rule["alert"]
            for rule in self.rules
            if f'alertname="{rule["alert"]}"' not in self.cases.read_text()
        ] == []

    def test_each_has_a_section_in_the_runbook(self):
        for rule in self.rules:
            file, _, section = rule["annotations"]["runbook_url"].partition("#")
            assert f"\n## {section}\n" in (programs.PROJECT / file).read_text().lower()
