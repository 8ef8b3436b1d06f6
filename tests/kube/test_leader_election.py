"""When a lease counts as expired. The cluster suites fail over between real controllers."""

import asyncio
import copy

from gpuyard.kube.leader_election import LeaderElector, LeaseTiming

LONG_AGO = "2001-01-01T00:00:00.000000Z"


class OneLease:
    """A client whose every read takes a second of the event loop's time."""

    def __init__(self, spec, renewals):
        self.lease = {"metadata": {}, "spec": spec}
        self.reads = 0
        self._renewals = renewals

    async def get_or_none(self, path):
        self.reads += 1
        if self.reads <= self._renewals:
            self.lease["spec"]["renewTime"] = f"2001-01-01T00:00:{self.reads:02}.000000Z"
        return copy.deepcopy(self.lease)

    async def replace(self, path, body):
        self.lease = body


def acquire(spec, renewals=0):
    """Return the client as it is when the candidate starts to lead."""
    client = OneLease(spec, renewals)

    async def work():
        raise asyncio.CancelledError

    async def run():
        asyncio.get_running_loop().time = lambda: client.reads
        elector = LeaderElector(client, "default", "lease", "me", LeaseTiming(3, 2, 0))
        task = asyncio.create_task(elector.lead_once(work))
        while not elector.is_leader:  # noqa: ASYNC110 - the elector has no event to wait for.
            await asyncio.sleep(0)
        task.cancel()

    asyncio.run(run())
    return client


def test_a_released_lease_is_taken_at_once():
    assert acquire({"leaseDurationSeconds": 10, "renewTime": LONG_AGO}).reads == 1


def test_a_lease_expires_after_its_holders_duration_whatever_its_clock_says():
    assert acquire({"holderIdentity": "other", "leaseDurationSeconds": 10, "renewTime": LONG_AGO}).reads == 11


def test_each_renewal_restarts_the_wait():
    assert acquire({"holderIdentity": "other", "leaseDurationSeconds": 10}, renewals=5).reads == 15


def test_a_takeover_is_counted():
    spec = acquire({"holderIdentity": "other", "leaseDurationSeconds": 1, "leaseTransitions": 4}).lease[
        "spec"
    ]
    assert spec["holderIdentity"] == "me"
    assert spec["leaseTransitions"] == 5
