"""Fails when a field is added to a custom resource's spec, and no test names it."""

import re
from pathlib import Path

import pytest

from gpuyard.api.crds import definitions
from gpuyard.api.schema import field_paths

PROJECT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def words_in_tests():
    files = [*PROJECT.glob("tests/**/*.py"), *PROJECT.glob("e2e/suites/**/*.py")]
    return {word for path in files for word in re.findall(r"\w+", path.read_text())}


@pytest.mark.parametrize("name", definitions())
def test_every_field_of_the_spec_is_named_in_a_test(name, words_in_tests):
    paths = sorted(path for path in field_paths(definitions()[name]) if path.startswith("spec."))
    assert [path for path in paths if path.rpartition(".")[2] not in words_in_tests] == []
