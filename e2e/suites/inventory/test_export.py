"""From a card in a node to every sink at once, with everything in between failing."""

import csv
import signal

import pytest

from e2e.sandbox.cluster_env import serials
from e2e.sandbox.controller_env import policy
from e2e.sandbox.kubeapi import POLICIES, Refused
from e2e.sandbox.waiting import until, until_equal
from gpuyard.kubeletplugin.journal.store import FILE_NAME

MOVED = "SELECT gpu FROM serials GROUP BY gpu HAVING count(DISTINCT {}) > 1"
PER_DAY = "SELECT sum(n) >= 1 FROM (SELECT count(DISTINCT gpu) n FROM serials GROUP BY DATE(read_time)) days"


def swap(rig, serial):
    """Returns once the agent's journal has the new card."""
    with rig.host.change() as machine:
        machine.cards[0].nvml |= {"serial": serial, "uuid": f"GPU-{serial}"}
    journal = rig.state_dir / FILE_NAME
    until("the journal to have it", lambda: f'["", "{serial}"]'.encode() in journal.read_bytes())


def metric(site, line):
    found = [text for text in site.controller.get("/metrics").text.splitlines() if text.startswith(line)]
    return sum(float(text.split()[-1]) for text in found)


def test_nothing_is_lost_or_doubled_while_each_sink_stops_and_the_controller_is_killed(
    site, postgres, s3, receiver
):
    def ask(statement):
        return postgres.query(postgres.database, statement)

    database = site.secret("db", host="127.0.0.1", username="admin", password=postgres.PASSWORD + "\n")
    keys = site.secret("s3", AWS_ACCESS_KEY_ID=s3.ADMIN[0], AWS_SECRET_ACCESS_KEY=s3.ADMIN[1])
    token = site.secret("http", token="hunter2") | {"key": "token"}
    table = {"port": postgres.port, "database": postgres.database, "table": "serials", "sslMode": "disable"}
    sections = {
        "http": {"endpoint": receiver.url, "token": token},
        "postgres": {"credentials": database, "autoMigrate": True, **table},
        "s3": {"bucket": s3.bucket, "endpoint": s3.endpoint, "credentials": keys},
    }
    exporters = [{"name": kind, "type": kind, kind: section} for kind, section in sections.items()]
    site.open(exporters=[*exporters, {"name": "log", "type": "stdout"}])
    site.wait_for("ExportReady", "Delivering")
    rig = site.node("l4", "aws:///us-east-1a/i-0abc")
    rig.start()
    sent = serials(rig)
    sinks = {
        "http": lambda: list(
            {post.headers["Idempotency-Key"]: post.records[0]["gpu"] for post in receiver.posts}.values()
        ),
        "postgres": lambda: [gpu for (gpu,) in ask("SELECT gpu FROM serials ORDER BY id")],
        "s3": lambda: [next(csv.reader([body]))[5] for body in s3.objects(s3.bucket).values()],
        "log": lambda: list(dict.fromkeys(record["gpu"] for record in site.exported())),
    }

    def wait_for_all(but=None):
        for name in sinks.keys() - {but}:
            until(f"{name} to have {sent}", lambda: sinks[name]() == sent)  # noqa: B023

    def change():
        sent.append(f"{len(sent):013}")
        swap(rig, sent[-1])

    wait_for_all()
    for name, server in (("http", receiver), ("postgres", postgres), ("s3", s3)):
        change()
        server.stop()
        change()
        wait_for_all(but=name)
        assert site.wait_for("ExportReady", "Backlog", f"{name}: ")["status"] == "False"
        until("the metric", lambda: metric(site, f'gpuyard_export_backlog_records{{exporter="{name}"}}'))  # noqa: B023
        change()
        site.controller.process.stop(signal.SIGKILL)
        change()
        change()
        site.launch()
        server.start()
        wait_for_all()
    site.wait_for("ExportReady", "Delivering")
    until("no backlog", lambda: not metric(site, "gpuyard_export_backlog_records"))
    until("the count", lambda: metric(site, f'gpuid_export_success_total{{node="{rig.node.name}"') >= 8)
    assert receiver.posts[-1].headers["Authorization"] == "Bearer hunter2"
    said = site.everything_said()
    assert not [secret for secret in ("hunter2", postgres.PASSWORD, *s3.ADMIN) if secret in said]

    site.change(inventory={"clusterName": "west"})
    other = site.node("l4", "gce://project/zone/vm-1")
    other.start()
    swap(other, sent[0])
    until("the card's new home", lambda: ask(MOVED.format("machine")) == [(sent[0],)])
    assert (ask(MOVED.format("cluster")), ask(PER_DAY)) == ([(sent[0],)], [(True,)])


def test_a_hanging_sink_delays_no_other_and_a_full_backlog_says_what_it_dropped(site, receiver):
    rig = site.node("l4")
    rig.start()
    site.open()
    site.history(gpu=serials(rig)[0])
    http = {
        "name": "hook",
        "type": "http",
        "http": {"endpoint": receiver.url, "token": {"name": "late", "key": "token"}},
    }
    site.change(inventory={"maxBacklog": 2, "exporters": [http, {"name": "log", "type": "stdout"}]})
    site.wait_for("ExportReady", "Backlog", "there is no Secret gpuyard/late; records waiting: 1")
    for serial in "abc":
        swap(rig, serial)
        until("the other exporter", lambda: site.exported()[-1:] and site.exported()[-1]["gpu"] == serial)  # noqa: B023
    site.wait_for("ExportReady", "BacklogFull", "records waiting: 2, dropped: 2")
    until_equal(lambda: metric(site, 'gpuyard_export_dropped_records_total{exporter="hook"}'), 2)

    site.secret("late", token="first")
    until("what was left", lambda: [record["gpu"] for record in receiver.records()] == ["b", "c"])
    receiver.answering.clear()
    site.secret("late", token="second")
    for serial in "de":
        swap(rig, serial)
    until("the other exporter", lambda: site.exported()[-1]["gpu"] == "e")
    receiver.answering.set()
    until("the rest", lambda: len(receiver.posts) == 4)
    assert receiver.posts[-1].headers["Authorization"] == "Bearer second"


def test_two_replicas_share_a_history_in_postgres_and_status_follows_the_store(site, postgres):
    flags = f"--history-database={postgres.url(postgres.database)}", "--lease-duration=9"
    rig = site.node("l4")
    rig.start()
    leader = site.start(*flags)
    site.create(nodeSelector={"no": "node"})
    assert site.wait_for("HistoryReady", "Recording", "PostgreSQL")["status"] == "True"
    assert site.conditions()["HistoryPersistent"]["status"] == "True"
    site.start(*flags)
    site.history(gpu=(first := serials(rig)[0]))

    leader.process.stop(signal.SIGKILL)
    postgres.stop()
    swap(rig, "second")
    site.wait_for("HistoryReady", "StoreUnavailable")
    assert site.conditions()["Ready"]["status"] == "True"
    postgres.start()
    site.wait_for("HistoryReady", "Recording")
    entries = site.history(lambda found: len(found) == 2, gpu=first)
    assert (entries[1]["kind"], entries[1]["serial"]) == ("replacement", "second")
    assert postgres.PASSWORD not in site.everything_said()


@pytest.mark.parametrize(
    ("exporter", "complaint"),
    [
        ({"type": "http"}, "goes with the type http"),
        ({"type": "stdout", "s3": {"bucket": "b"}}, "goes with the type s3"),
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
