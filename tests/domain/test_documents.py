import pytest

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.documents import load_yaml


@pytest.mark.parametrize("text", ["a: 1\nb: 2\na: 3", "x:\n- b: 2\n  'b': 3\n", "x:\n  {a: 1,\n   a: 1}"])
def test_a_key_that_is_given_twice_is_refused_by_name_and_line(text):
    with pytest.raises(GpuyardError, match=r"the file has the key '[ab]' twice, at line 3"):
        load_yaml(text, "the file")


def test_a_merged_key_may_be_overridden():
    assert load_yaml("a: &a {x: 1, y: 1}\nb: {<<: *a, x: 2}\n---\n", "")["b"] == {"x": 2, "y": 1}
