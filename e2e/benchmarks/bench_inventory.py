"""The part `inventory`: a hardware change, an exporter's backlog, and queries on a large history."""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

from sqlalchemy import insert

from e2e.sandbox import programs
from e2e.sandbox.agent import Agent
from e2e.sandbox.cluster import Cluster
from e2e.sandbox.controller import Controller
from e2e.sandbox.daemon import GPUYARD
from e2e.sandbox.http_receiver import HttpReceiver
from e2e.sandbox.kubeapi import POLICIES
from e2e.sandbox.processes import why_no_namespaces
from e2e.sandbox.services import Postgres, SeaweedFS
from e2e.sandbox.uevents import send_uevent
from e2e.sandbox.waiting import until
from gpuyard.api.history import FILE_NAME
from gpuyard.api.json_types import Json
from gpuyard.domain.journal import HOUR
from gpuyard.inventory.history import tables
from gpuyard.inventory.history.database import Database
from gpuyard.inventory.history.outbox import enqueue
from gpuyard.inventory.serial_records import SerialBatch
from gpuyard.simulator import models
from gpuyard.simulator.host import SimulatedHost

RECORDS = 10_000
GPUS = 2000
ROWS = 1_000_000

_POLICY = f"{POLICIES}/default"
_QUERIES = 20
_START = time.time() - 300 * 86400
_JOB_INTERVAL_SECONDS = 40_000
_MONTH = 30 * 86400


def measure(runs: int) -> Iterator[dict[str, float]]:
    """Every figure is measured with a history of a million rows in read."""
    with Cluster(blank=True) as cluster, cluster.space.network():
        cluster.install_chart("--set=controller.replicas=0")
        postgres = Postgres(cluster.space)
        s3 = SeaweedFS(cluster.space)
        receiver = HttpReceiver()
        s3.client.create_bucket(Bucket="bench")
        folder = cluster.folder / "history"
        database = Database(folder)
        uid = cluster.api.get("/api/v1/namespaces/kube-system")["metadata"]["uid"]
        _fill(database, uid)
        size = {"history_mb": (folder / FILE_NAME).stat().st_size / 1e6}
        _add_busy_hours(database, uid)
        exporters = _exporters(cluster, postgres, s3, receiver)
        cluster.api.patch(_POLICY, {"spec": {"inventory": {"exporters": exporters}}})
        controller = Controller(cluster, f"--history-dir={folder}")
        host = _start_agent(cluster)
        readers: list[Callable[[], object]] = [
            lambda: cluster.api.get("/api/v1/nodes/node-0")["metadata"].get("labels"),
            lambda: postgres.query(
                "postgres", "SELECT gpu FROM gpu WHERE node = 'node-0' ORDER BY id DESC LIMIT 8"
            ),
            lambda: s3.objects("bench"),
            receiver.records,
            controller.process.log.read_text,
        ]
        until("the first export", lambda: receiver.posts and s3.objects("bench"))
        for number in range(runs):
            figures = {} if why_no_namespaces() else {"change_ms": _change_ms(host, f"new-{number}", readers)}
            yield (
                figures
                | _query_ms(controller)
                | size
                | {"usage_ms": _usage_ms(controller)}
                | {"backlog_ms": _backlog_ms(cluster, postgres, database, uid, exporters, number)}
            )
        receiver.stop()
        database.close()


def _exporters(cluster: Cluster, postgres: Postgres, s3: SeaweedFS, receiver: HttpReceiver) -> list[Json]:
    data = {"host": "127.0.0.1", "username": "admin", "password": postgres.PASSWORD}
    data |= {"AWS_ACCESS_KEY_ID": s3.ADMIN[0], "AWS_SECRET_ACCESS_KEY": s3.ADMIN[1]}
    cluster.api.create(
        "/api/v1/namespaces/gpuyard/secrets", {"metadata": {"name": "bench"}, "stringData": data}
    )
    table = {"port": postgres.port, "database": "postgres", "sslMode": "disable", "autoMigrate": True}
    sections: dict[str, Json] = {
        "postgres": {"credentials": {"name": "bench"}, **table},
        "s3": {"credentials": {"name": "bench"}, "bucket": "bench", "endpoint": s3.endpoint},
        "http": {"endpoint": receiver.url},
    }
    return [*({"name": k, "type": k, k: v} for k, v in sections.items()), {"name": "log", "type": "stdout"}]


def _start_agent(cluster: Cluster) -> SimulatedHost:
    node = cluster.add_bare_node("node-0")
    host = SimulatedHost.create(node.folder / "host", models.machine("h100:8", "bench"))
    token = cluster.node_token(node.name)
    Agent(node, host.root, cluster.write_kubeconfig("agent", token))
    return host


def _change_ms(host: SimulatedHost, serial: str, readers: list[Callable[[], object]]) -> float:
    """Measure from the kernel's event for a new GPU until the labels and all four sinks have its serial."""
    with host.change() as machine:
        card = machine.cards[0]
        card.nvml |= {"serial": serial, "uuid": f"GPU-{serial}"}
        card.bindings += 1
    began = time.perf_counter()
    send_uevent("bind", card.address)
    for read in readers:
        until(serial, partial(_has, read, serial), longest_pause=0.05)
    return (time.perf_counter() - began) * 1e3


def _has(read: Callable[[], object], serial: str) -> bool:
    return serial in str(read())


def _backlog_ms(
    cluster: Cluster, postgres: Postgres, database: Database, uid: str, exporters: list[Json], number: int
) -> float:
    """Measure from adding an exporter that has a backlog until its table has every record."""
    name = f"backlog-{number}"
    now = time.time()
    serials = [[("", f"{node}-{gpu}") for gpu in range(8)] for node in range(RECORDS // 8)]
    with database.transaction() as db:
        enqueue(
            db,
            uid,
            name,
            [
                SerialBatch(name, f"n{n}", "na", "a/b", node_serials, now)
                for n, node_serials in enumerate(serials)
            ],
            now,
        )
    began = time.perf_counter()
    cluster.api.patch(
        _POLICY, {"spec": {"inventory": {"exporters": [*exporters, exporters[0] | {"name": name}]}}}
    )
    count = f"SELECT count(*) FROM gpu WHERE cluster = '{name}'"
    until("the rows", lambda: postgres.query("postgres", count) == [(RECORDS,)], longest_pause=0.05)
    return (time.perf_counter() - began) * 1e3


def _query_ms(controller: Controller) -> dict[str, float]:
    rng = random.Random()
    figures = {}
    for key, path, expected in (("find_ms", "/v1/find", 1), ("history_ms", "/v1/history", ROWS // GPUS)):
        times = []
        for gpu in rng.sample(range(GPUS), _QUERIES):
            answer = controller.get(path, "history", params={"gpu": _gpu_identity(gpu)["uuid"][:12]})
            times.append(answer.elapsed.total_seconds() * 1e3)
            assert len(next(iter(answer.json().values()))) == expected
        figures[key] = statistics.median(times)
    port = controller.port("history")
    began = time.perf_counter()
    programs.run(
        GPUYARD.with_name("kubectl-gpu"), "history", _gpu_identity(0)["serial"], f"--local-port={port}"
    )
    return figures | {"command_ms": (time.perf_counter() - began) * 1e3}


def _usage_ms(controller: Controller) -> float:
    query = {
        "since": _START + _JOB_INTERVAL_SECONDS * 400,
        "until": _START + _JOB_INTERVAL_SECONDS * 400 + _MONTH,
        "by": "namespace",
    }
    answer = controller.get("/v1/usage", "history", params=query, timeout=600)
    assert round(answer.json()["hours"]["fleet"]) == GPUS * _MONTH / HOUR
    assert answer.json()["rows"][0]["busyHours"]
    return answer.elapsed.total_seconds() * 1e3


def _add_busy_hours(database: Database, cluster: str) -> None:
    """Add hourly utilisation for the month that `_usage_ms` asks about, from nodes that are now gone."""
    for node in range(GPUS // 8):
        here = {"cluster": cluster, "node": f"old-{node}"}
        rows = []
        for offset in range(400 * _JOB_INTERVAL_SECONDS, 400 * _JOB_INTERVAL_SECONDS + _MONTH, HOUR):
            gpus = range(node * 8, node * 8 + 8)
            tallies = [
                (_gpu_identity(gpu)["slot"], _pod(gpu, offset // _JOB_INTERVAL_SECONDS), HOUR, HOUR / 2)
                for gpu in gpus
            ]
            times = {"started": _START + offset, "ended": _START + offset + HOUR}
            rows.append(
                here | times | {"id": f"{node}-{offset}", "kind": "busy", "data": {"tallies": tallies}}
            )
        with database.transaction() as db:
            db.execute(insert(tables.spans), rows)
            db.execute(
                insert(tables.sources), here | {"journal": "", "cursor": tables.RETIRED, "heard": time.time()}
            )


def _pod(gpu: int, job: int) -> str:
    return f"team-{gpu % 50}/job-{job}-{gpu // 8}"


def _gpu_identity(gpu: int) -> dict[str, str]:
    uuid = f"GPU-{gpu:08x}-2051-db6c-0430-ffc457bff834"
    return {
        "slot": f"0000:{gpu % 8:02x}:00.0",
        "uuid": uuid,
        "serial": f"165{gpu:010}",
        "chassis": f"18{gpu // 72:011}",
    }


def _fill(database: Database, cluster: str) -> None:
    """Give each GPU one placement and then many allocations, written in time order as in a real store."""
    rng = random.Random(0)
    for job in range(ROWS // GPUS):
        rows = []
        for gpu in range(GPUS):
            pod = {"pod": _pod(gpu, job), "podUID": rng.randbytes(18).hex()} if job else {}
            data = _gpu_identity(gpu) | pod | {"model": "NVIDIA H100 80GB HBM3"}
            started = _START + job * _JOB_INTERVAL_SECONDS
            rows.append(
                {
                    "id": rng.randbytes(16).hex(),
                    "cluster": cluster,
                    "node": f"old-{gpu // 8}",
                    "data": data,
                }
                | {
                    "kind": "hold" if job else "placement",
                    "started": started,
                    "ended": started + 30_000 if job else None,
                }
                | {key: data[key].lower() if key in data else None for key in tables.SEARCH_COLUMNS}
            )
        with database.transaction() as db:
            db.execute(insert(tables.spans), rows)
