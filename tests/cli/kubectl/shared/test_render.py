"""How a result's table is printed."""

from gpuyard.cli.kubectl.shared.output import CommandResult, Output, Table
from gpuyard.cli.kubectl.shared.render import print_result

TABLE = Table(
    [{"inUse": 1, "uuid": "GPU-1", "node": "node-0"}],
    {"IN USE": "inUse", "UUID": "uuid", "ON": "node"},
    wide_only=("UUID",),
)


def test_a_table_leaves_out_the_wide_columns(capsys):
    print_result(CommandResult({}, [TABLE]), Output.TABLE)
    assert capsys.readouterr().out == "IN USE  ON\n1       node-0\n"


def test_csv_has_every_column_under_its_heading_in_snake_case(capsys):
    print_result(CommandResult({}, ["A summary line.", TABLE]), Output.CSV)
    assert capsys.readouterr().out == "in_use,uuid,on\n1,GPU-1,node-0\n"
