"""The flags of `kubectl gpu usage`, which are checked before any request is made."""

import pytest
from typer.testing import CliRunner

from gpuyard.cli.kubectl.main import build_app


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--month=2999-01"], "the period starts in the future"),
        (["--since=1d", "--until=2d"], "--until must be later than --since"),
        (["--until=2020-01-01"], "defaults to the start of this month"),
        (["--month=2020-01", "--since=1d"], "--month cannot be combined with --since"),
        (["--month=May"], "is not a month such as 2026-11"),
        (["--since=1d", "--by=colour"], "'colour' is not one of namespace,"),
    ],
)
def test_a_bad_flag_says_what_to_change(flags, message):
    result = CliRunner().invoke(build_app(["usage"]), ["usage", "--kubeconfig=/absent", *flags])
    assert result.exit_code == 2
    assert message in result.output
