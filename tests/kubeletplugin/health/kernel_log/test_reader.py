"""The reader follows a device, a pipe or a file in short turns, and survives what the kernel does to it."""

import asyncio
import errno
import os
from pathlib import Path

import pytest

from gpuyard.kubeletplugin.health.kernel_log import reader
from gpuyard.kubeletplugin.health.kernel_log.reader import KmsgReader
from tests.kubeletplugin.health.test_monitor import on_a_loop
from tests.support.kernel_log import kmsg
from tests.support.waiting import until


class Follower:
    def __init__(self, path):
        self.turns = []
        self.ended = False
        self.reader = KmsgReader(path, self.turns.append, lambda: setattr(self, "ended", True))

    @property
    def records(self):
        return [record for turn in self.turns for record in turn]

    async def caught_up(self):
        await until(lambda: not self.reader.is_behind)
        return self


@on_a_loop
async def test_the_real_kernels_log_is_read_to_its_end():
    try:
        follower = Follower(Path("/dev/kmsg"))
    except OSError as error:
        pytest.skip(f"this machine's /dev/kmsg cannot be read: {error.strerror}")
    await follower.caught_up()
    follower.reader.close()
    sequences = [record.sequence for record in follower.records]
    assert sequences
    assert sequences == sorted(set(sequences))
    assert not follower.ended


@on_a_loop
async def test_a_log_that_is_no_regular_file_wakes_the_reader_itself(tmp_path):
    os.mkfifo(tmp_path / "kmsg")
    writer = os.open(tmp_path / "kmsg", os.O_RDWR)
    follower = await Follower(tmp_path / "kmsg").caught_up()
    os.write(writer, kmsg("first").encode())
    await until(lambda: follower.records)
    follower.reader.close()
    os.close(writer)
    assert follower.records[0].text == "first"


@on_a_loop
async def test_a_record_that_is_written_in_parts_is_read_whole(tmp_path):
    path = tmp_path / "kmsg"
    path.write_text("x" * 100_000 + "\n" + kmsg("whole")[:-4])
    follower = await Follower(path).caught_up()
    with path.open("a") as file:
        file.write("ole\n")
    await until(lambda: follower.records)
    follower.reader.close()
    assert [record.text for record in follower.records] == ["whole"]


@on_a_loop
async def test_a_backlog_is_read_in_short_turns_between_which_others_run(tmp_path):
    (tmp_path / "kmsg").write_text("".join(kmsg("x" * 60, n) for n in range(10_000)))
    follower = Follower(tmp_path / "kmsg")
    our_turns = 0
    while follower.reader.is_behind:
        our_turns += 1
        await asyncio.sleep(0)
    follower.reader.close()
    assert [record.sequence for record in follower.records] == list(range(10_000))
    assert max(map(len, follower.turns)) <= 2 * reader.LINES_PER_TURN
    assert our_turns >= len(follower.turns)


@on_a_loop
async def test_overwritten_records_are_passed_over_and_any_other_error_ends_the_reading(
    tmp_path, monkeypatch, caplog
):
    os.mkfifo(tmp_path / "kmsg")
    answers = [errno.EPIPE, kmsg("a", 50), errno.EPIPE, kmsg("b", 90), errno.EAGAIN, errno.EIO]

    def read(*_):
        answer = answers.pop(0)
        if isinstance(answer, int):
            raise OSError(answer, os.strerror(answer))
        return answer.encode()

    monkeypatch.setattr(reader.os, "read", read)
    follower = Follower(tmp_path / "kmsg")
    await until(lambda: follower.ended)
    assert [record.text for record in follower.records] == ["a", "b"]
    assert follower.reader.error.errno == errno.EIO
    assert caplog.text.count("overwrote") == 1
