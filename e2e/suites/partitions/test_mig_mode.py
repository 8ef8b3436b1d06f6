"""An A100 changes its MIG mode only with a reset, which the agent does by itself once the card is idle."""

from e2e.sandbox import product_image
from e2e.sandbox.kubeapi import claims, pods
from e2e.sandbox.names import GPU, NVIDIA, SLOTS
from e2e.sandbox.node_env import request
from e2e.sandbox.waiting import until
from e2e.suites.partitions.workshop import mig, profile
from gpuyard.simulator.nvidia import persistence
from gpuyard.simulator.partitions import read_mig

CONFIG, STATE = "nvidia.com/mig.config", "nvidia.com/mig.config.state"


def modes(rig):
    return [read_mig(rig.host.root, card.address).get("mig", "0") for card in rig.host.machine.cards]


def halves(*indexes):
    return [mig(f"3g20gb-9-{place}", index) for index in indexes for place in ("0-3", "4-7")]


def running_container(rig, pod):
    (status,) = rig.pod(pod)["status"]["containerStatuses"]
    return status["containerID"], status["state"]["running"]


def test_with_the_default_policy_the_label_turns_mig_on_and_off_and_disturbs_no_tenant(site, real):
    real.node.ctr("images", "import", product_image.archive())
    with real.simulate("a100:3").change() as machine:
        persistence.start_daemon(machine)
    site.start(f"--agent-image={product_image.IMAGE}", f"--host-root={real.host.root}")
    site.create()
    site.callback(real.label, {CONFIG: None})
    try:
        last = f"device.attributes['resource.kubernetes.io'].pciBusID == '{SLOTS[2]}'"
        real.run_pod("tenant", request(NVIDIA, cel=last))
        tenant = running_container(real, "tenant")

        real.label({CONFIG: "all-3g.20gb"})
        real.wait_for_offer(halves(0, 1))
        assert (modes(real), site.labels(real)[STATE]) == (["1", "1", "0"], "pending")
        real.run_pod("small", profile("3g.20gb"))
        assert running_container(real, "tenant") == tenant

        real.delete_pod("tenant")
        site.wait_for_labels(real, **{STATE: "success"})
        real.wait_for_offer(halves(0, 1, 2))

        real.delete_pod("small")
        real.label({CONFIG: "all-disabled"})
        real.wait_for_offer(GPU[:3])
        site.wait_for_labels(real, **{STATE: "success"})
        assert modes(real) == ["0", "0", "0"]
        assert [card.open_in for card in real.host.machine.cards] == [[persistence.DAEMON]] * 3
        assert real.events("GPUMaintenanceStarted") == []
    finally:
        site.api.delete(pods("default"))
        until("the pods to go", lambda: not site.api.get(pods("default"))["items"])
        site.api.delete(claims("default"))


def test_a_reset_that_fails_says_why_holds_up_no_other_card_and_is_tried_again(site):
    site.open()
    rig = site.node("a100:3")
    rig.set_card(0, open_in=["nv-hostengine"])
    rig.set_card(1, faults=["stubborn"])
    rig.label({CONFIG: "all-3g.20gb"})
    rig.start()
    site.wait_for_labels(rig, **{STATE: "failed"})
    rig.wait_for_offer(halves(2))
    statuses = site.wait_for_phases(rig, "Reconfiguring", "Reconfiguring", "Ready")
    in_use, unchanged, _ = (
        c for status in statuses for c in status["conditions"] if c["type"] == "Configured"
    )
    assert (in_use["reason"], "In use by another client" in in_use["message"]) == ("ModeChangePending", True)
    assert (unchanged["reason"], "the mode is as it was" in unchanged["message"]) == (
        "ModeChangePending",
        True,
    )

    rig.set_card(0, open_in=[])
    rig.wait_for_offer(halves(0, 2))
    rig.host.reboot()
    site.wait_for_labels(rig, **{STATE: "success"})

    site.layout({"indexes": [0], "whole": True})
    site.wait_for_reason("Settled")
    rig.wait_for_offer([GPU[0], *halves(1, 2)])
