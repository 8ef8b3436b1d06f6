"""Timestamps are read in every form that the API server accepts."""

import pytest

from gpuyard.api.timestamps import parse_timestamp, timestamp


@pytest.mark.parametrize(
    "text", ["2026-01-01T00:00:00Z", "2026-01-01t00:00:00z", "2026-01-01T01:00:00.000000+01:00"]
)
def test_each_form_of_a_timestamp_is_the_same_moment(text):
    assert parse_timestamp(text) == 1767225600
    assert timestamp(parse_timestamp(text)) == "2026-01-01T00:00:00Z"


def test_an_absent_timestamp_is_earlier_than_any_other():
    assert parse_timestamp(None) == 0
