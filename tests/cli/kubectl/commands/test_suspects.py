"""`kubectl gpu suspects` ranks cards, and tells a bad card from a bad program."""

import asyncio

from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpuhealthrecord.status import Card, HealthRecord, Incident, Location
from gpuyard.cli.kubectl.commands.suspects import command
from gpuyard.cli.kubectl.commands.suspects.application_errors import weigh
from gpuyard.cli.kubectl.commands.suspects.ranking import Evidence, rank
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpuRow
from gpuyard.cli.kubectl.shared.render import text_lines


def error(card, workload, xid=31):
    place = {"node": "n", "slot": card, "uuid": f"GPU-{card}"}
    return place | {"fault": "ApplicationXid", "xid": xid, "namespace": "team", "workload": workload}


def row(card):
    return PhysicalGpuRow(
        card, "n", card, "nvidia", "H100", card, f"GPU-{card}", "Ready", "", "", False, False
    )


def record(card, *blames):
    incidents = [
        Incident(id=str(number), errors=["Xid 119"], start=0, node=f"n{number}", slot=card, blame=blame)
        for number, blame in enumerate(blames)
    ]
    location = Location(node="n", slot=card, since=0)
    return HealthRecord(card=Card(uuid=f"GPU-{card}", serial=card), location=location, incidents=incidents)


def test_one_error_under_unrelated_workloads_makes_the_card_a_suspect():
    weighed = weigh([error("a", f"Job/{name}") for name in "xyz"], 3)
    assert weighed == ({("gpu-a", "Xid 31"): 3}, {})


def test_a_workload_with_one_error_on_many_cards_is_no_evidence_against_them():
    weighed = weigh([error(card, "Job/x") for card in "abc"] + [error("a", "Job/y"), error("a", "Job/z")], 3)
    assert weighed == ({}, {("team", "Job/x", "Xid 31"): 3})


def test_the_runs_of_a_cron_job_are_one_workload():
    assert weigh([error("a", f"Job/nightly-2950000{run}") for run in range(3)], 3) == ({}, {})


def test_no_workload_is_blamed_for_a_memory_error_or_for_being_cleaned_up():
    assert weigh([error(card, "Job/x", xid) for card in "abc" for xid in (45, 94)], 3) == ({}, {})


def test_cards_are_ranked_with_their_reasons_and_an_excused_card_is_left_out():
    records = {
        "gpu-a": record("a", "Card", "Workload"),
        "gpu-b": record("b", "Card", "Card"),
        "gpu-c": record("c", "Workload", "Node"),
    }
    statuses = {"d": {"warnings": [{"id": "1", "kind": "PCIeReplays"}]}}
    evidence = Evidence(
        records,
        list(map(row, "acdef")),
        statuses,
        [],
        weigh([error("e", f"Job/{name}") for name in "xyz"], 3).suspect_cards,
    )
    assert [(card["serial"], card["state"], card["reasons"]) for card in rank(evidence)] == [
        ("b", "Absent", ["2 incidents in 2 nodes (Xid 119 2 times)"]),
        ("a", "Ready", ["1 incident (Xid 119)", "not counted: 1 incident blamed on a workload"]),
        ("e", "Ready", ["Xid 31 under 3 unrelated workloads"]),
        ("d", "Ready", ["warning: PCIeReplays"]),
    ]


def test_without_the_history_the_answer_says_what_it_lacks():
    class Refused:
        async def query_controller(self, *_, **__):
            raise GpuyardError("you may not read the history")

    history = asyncio.run(command._application_errors(Refused(), 0))
    workloads = [{"digest": "0a1b", "error": "Xid 119", "cards": 3}]
    lines = list(
        text_lines(command.render_suspects({"suspects": [], "workloads": workloads} | history), wide=False)
    )
    assert lines[0] == "No card is a suspect."
    assert lines[-2].split() == ["-", "(digest", "0a1b)", "Xid", "119", "3"]
    assert lines[-1].startswith("Incomplete: the errors of programs are left out")
