"""Exports from a node's GPU to every kind of sink, while each part in between fails in turn."""

import csv
import signal

import pytest

from e2e.sandbox.kubeapi import POLICIES, Refused
from e2e.sandbox.manifests import policy
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.scenario import Scenario
from gpuyard.kubeletplugin.journal.store import FILE_NAME

MOVED = "SELECT gpu FROM serials GROUP BY gpu HAVING count(DISTINCT {}) > 1"
PER_DAY = "SELECT sum(n) >= 1 FROM (SELECT count(DISTINCT gpu) n FROM serials GROUP BY DATE(read_time)) days"


def swap(node, serial):
    """Return once the agent's journal has the new GPU."""
    with node.host.change() as machine:
        machine.cards[0].nvml |= {"serial": serial, "uuid": f"GPU-{serial}"}
    journal = node.state_dir / FILE_NAME
    until("the journal to have it", lambda: f'["", "{serial}"]'.encode() in journal.read_bytes())


def metric(env, line):
    found = [
        text for text in env.controller.daemon.get("/metrics").text.splitlines() if text.startswith(line)
    ]
    return sum(float(text.split()[-1]) for text in found)


class TestFourSinks(Scenario):
    def ask(self, statement):
        return self.postgres.query(self.postgres.database, statement)

    def wait_for_all(self, but=None):
        for name in self.sinks.keys() - {but}:
            until(f"{name} to have {self.sent}", lambda: self.sinks[name]() == self.sent)  # noqa: B023

    def change(self):
        self.sent.append(f"{len(self.sent):013}")
        swap(self.node, self.sent[-1])

    def test_every_sink_gets_the_first_record(self, env, postgres, s3, receiver):
        self.postgres = postgres
        database = env.put_secret("db", host="127.0.0.1", username="admin", password=postgres.PASSWORD + "\n")
        keys = env.put_secret("s3", AWS_ACCESS_KEY_ID=s3.ADMIN[0], AWS_SECRET_ACCESS_KEY=s3.ADMIN[1])
        token = env.put_secret("http", token="hunter2") | {"key": "token"}
        table = {
            "port": postgres.port,
            "database": postgres.database,
            "table": "serials",
            "sslMode": "disable",
        }
        sections = {
            "http": {"endpoint": receiver.url, "token": token},
            "postgres": {"credentials": database, "autoMigrate": True, **table},
            "s3": {"bucket": s3.bucket, "endpoint": s3.endpoint, "credentials": keys},
        }
        exporters = [{"name": kind, "type": kind, kind: section} for kind, section in sections.items()]
        env.controller.start_with_policy(exporters=[*exporters, {"name": "log", "type": "stdout"}])
        env.controller.wait_for_condition("ExportReady", "Delivering")
        self.node = env.add_node("l4", "aws:///us-east-1a/i-0abc")
        self.node.start_agent()
        self.sent = self.node.serials()
        self.sinks = {
            "http": lambda: list(
                {post.headers["Idempotency-Key"]: post.records[0]["gpu"] for post in receiver.posts}.values()
            ),
            "postgres": lambda: [gpu for (gpu,) in self.ask("SELECT gpu FROM serials ORDER BY id")],
            "s3": lambda: [next(csv.reader([body]))[5] for body in s3.objects(s3.bucket).values()],
            "log": lambda: list(dict.fromkeys(record["gpu"] for record in env.controller.exported_records())),
        }

        self.wait_for_all()

    def test_nothing_is_lost_or_doubled_when_a_sink_stops_under_a_killed_controller(
        self, env, postgres, s3, receiver
    ):
        for name, server in (("http", receiver), ("postgres", postgres), ("s3", s3)):
            self.change()
            server.stop()
            self.change()
            self.wait_for_all(but=name)
            assert (
                env.controller.wait_for_condition("ExportReady", "Backlog", f"{name}: ")["status"] == "False"
            )
            until("the metric", lambda: metric(env, f'gpuyard_export_backlog_records{{exporter="{name}"}}'))  # noqa: B023
            self.change()
            env.controller.daemon.process.stop(signal.SIGKILL)
            self.change()
            self.change()
            env.controller.launch()
            server.start()
            self.wait_for_all()
        env.controller.wait_for_condition("ExportReady", "Delivering")
        until("no backlog", lambda: not metric(env, "gpuyard_export_backlog_records"))
        until("the count", lambda: metric(env, f'gpuid_export_success_total{{node="{self.node.name}"') >= 8)

    def test_the_credentials_are_sent_but_never_shown(self, env, postgres, s3, receiver):
        assert receiver.posts[-1].headers["Authorization"] == "Bearer hunter2"
        said = env.all_visible_text()
        assert not [secret for secret in ("hunter2", postgres.PASSWORD, *s3.ADMIN) if secret in said]

    def test_gpuids_queries_find_a_moved_gpu(self, env):
        env.controller.change_policy(inventory={"clusterName": "west"})
        other = env.add_node("l4", "gce://project/zone/vm-1")
        other.start_agent()
        swap(other, self.sent[0])
        until("the GPU's new node", lambda: self.ask(MOVED.format("machine")) == [(self.sent[0],)])
        assert self.ask(MOVED.format("cluster")) == [(self.sent[0],)]
        assert self.ask(PER_DAY) == [(True,)]


class TestStuckSink(Scenario):
    def test_a_missing_secret_is_reported(self, env, receiver):
        self.node = env.add_node("l4")
        self.node.start_agent()
        env.controller.start_with_policy()
        env.controller.history(gpu=self.node.serials()[0])
        http = {
            "name": "hook",
            "type": "http",
            "http": {"endpoint": receiver.url, "token": {"name": "late", "key": "token"}},
        }
        env.controller.change_policy(
            inventory={"maxBacklog": 2, "exporters": [http, {"name": "log", "type": "stdout"}]}
        )
        env.controller.wait_for_condition(
            "ExportReady", "Backlog", "there is no Secret gpuyard/late; records waiting: 1"
        )

    def test_a_full_backlog_says_what_it_dropped(self, env):
        for serial in "abc":
            swap(self.node, serial)
            until_equal(
                lambda: [record["gpu"] for record in env.controller.exported_records()[-1:]], [serial]
            )
        env.controller.wait_for_condition("ExportReady", "BacklogFull", "records waiting: 2, dropped: 2")
        until_equal(lambda: metric(env, 'gpuyard_export_dropped_records_total{exporter="hook"}'), 2)

    def test_the_rest_is_delivered_once_the_secret_exists(self, env, receiver):
        env.put_secret("late", token="first")
        until("what was left", lambda: [record["gpu"] for record in receiver.records()] == ["b", "c"])

    def test_a_hanging_sink_delays_no_other(self, env, receiver):
        receiver.answering.clear()
        env.put_secret("late", token="second")
        for serial in "de":
            swap(self.node, serial)
        until("the other exporter", lambda: env.controller.exported_records()[-1]["gpu"] == "e")
        receiver.answering.set()
        until("the rest", lambda: len(receiver.posts) == 4)
        assert receiver.posts[-1].headers["Authorization"] == "Bearer second"


class TestHistoryInPostgres(Scenario):
    def test_two_replicas_share_it(self, env, postgres):
        flags = f"--history-database={postgres.url(postgres.database)}", "--lease-duration=9"
        self.node = env.add_node("l4")
        self.node.start_agent()
        self.leader = env.controller.start(*flags)
        env.controller.create_policy(nodeSelector={"no": "node"})
        assert (
            env.controller.wait_for_condition("HistoryReady", "Recording", "PostgreSQL")["status"] == "True"
        )
        assert env.controller.conditions()["HistoryPersistent"]["status"] == "True"
        env.controller.start(*flags)
        env.controller.history(gpu=(first := self.node.serials()[0]))
        self.first = first

    def test_the_status_follows_the_store(self, env, postgres):
        self.leader.process.stop(signal.SIGKILL)
        postgres.stop()
        swap(self.node, "second")
        env.controller.wait_for_condition("HistoryReady", "StoreUnavailable")
        assert env.controller.conditions()["Ready"]["status"] == "True"
        postgres.start()
        env.controller.wait_for_condition("HistoryReady", "Recording")

    def test_nothing_is_lost_while_it_is_down(self, env):
        entries = env.controller.history(lambda found: len(found) == 2, gpu=self.first)
        assert entries[1]["kind"] == "replacement"
        assert entries[1]["serial"] == "second"

    def test_its_password_is_never_shown(self, env, postgres):
        assert postgres.PASSWORD not in env.all_visible_text()


@pytest.mark.parametrize(
    ("exporter", "complaint"),
    [
        ({"type": "http"}, "must be set if, and only if, type is http"),
        ({"type": "stdout", "s3": {"bucket": "b"}}, "must be set if, and only if, type is s3"),
        ({"type": "http", "http": {"endpoint": "ftp://host"}}, "must be an http:// or https:// URL"),
        (
            {"type": "http", "http": {"endpoint": "https://me:hunter2@host"}},
            "must not hold a user name or password",
        ),
        ({"type": "postgres", "postgres": {"database": "d"}}, "credentials: Required"),
        (
            {"type": "postgres", "postgres": {"database": "d", "credentials": {"name": "s"}, "table": "a;b"}},
            "table",
        ),
    ],
)
def test_a_bad_exporter_is_refused_by_name(cluster, exporter, complaint):
    with pytest.raises(Refused, match=complaint) as caught:
        cluster.api.create(
            POLICIES, policy(inventory={"exporters": [{"name": "x", **exporter}]}), dryRun="All"
        )
    assert "hunter2" not in str(caught.value)
