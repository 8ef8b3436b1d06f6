"""The history says which workloads had a GPU when it failed."""

from contextlib import closing

import pytest

from gpuyard.inventory.history import tables
from gpuyard.inventory.history.database import Database, upsert
from gpuyard.inventory.history.fault_workloads import application_errors, workloads_at

HEARD = 2000
ENTRIES = [
    ("hold", "n", 100, 990, {"slot": "a", "pod": "team/old-0", "workload": "Job/old"}),
    ("hold", "n", 1000, None, {"slot": "a", "pod": "team/train-0", "workload": "Job/train"}),
    ("hold", "m", 1000, None, {"slot": "a", "pod": "team/train-1", "workload": "Job/train"}),
    ("hold", "m", 1000, None, {"slot": "b", "pod": "other/train-0", "workload": "Job/train"}),
    ("hold", "n", 100, 990, {"slot": "b", "pod": "team/bare"}),
    (
        "fault",
        "n",
        500,
        500,
        {"slot": "a", "fault": "ApplicationXid", "xid": 13, "count": 1, "pod": "team/old-0"},
    ),
    *(
        (
            "fault",
            "n",
            at,
            at,
            {"slot": "a", "fault": "ApplicationXid", "xid": 31, "count": 2, "pod": "team/train-0"},
        )
        for at in (1100, 1200)
    ),
    ("fault", "n", 1300, 1400, {"slot": "a", "fault": "Xid", "xid": 119}),
]


@pytest.fixture
def database(tmp_path):
    rows = [
        {"id": str(number), "cluster": "id", "node": node, "kind": kind, "started": started, "ended": ended}
        | {"slot": data["slot"], "pod": data.get("pod"), "data": data}
        for number, (kind, node, started, ended, data) in enumerate(ENTRIES)
    ]
    source = {"cluster": "id", "node": "n", "journal": "", "cursor": 1, "heard": HEARD}
    with closing(Database(tmp_path)) as database:
        with database.transaction() as db:
            upsert(db, tables.spans, ("id",), rows)
            upsert(db, tables.sources, ("cluster", "node"), [source])
        yield database


def test_the_workload_that_had_the_gpu_comes_with_its_size(database):
    assert workloads_at(database, "id", "n", "a", 1005) == [("team/train-0", "Job/train", 2)]


def test_a_pod_that_has_just_ended_counts_if_no_other_has_the_gpu(database):
    assert workloads_at(database, "id", "n", "b", 1005) == [("team/bare", None, 1)]
    assert workloads_at(database, "id", "n", "b", 1100) == []


def test_there_is_no_answer_until_the_journal_is_read_that_far(database):
    assert workloads_at(database, "id", "n", "a", HEARD + 1) is None
    assert workloads_at(database, "id", "m", "a", 1005) is None


def test_only_the_periods_application_errors_are_counted_by_workload(database):
    error = {"node": "n", "slot": "a", "fault": "ApplicationXid", "xid": 31, "count": 4}
    assert application_errors(database, "id", 600, HEARD) == {
        "errors": [error | {"namespace": "team", "workload": "Job/train"}],
        "truncated": False,
    }
