"""`kubectl explain` shows one field's description at a time, so each field needs one that stands alone."""

import pytest

from gpuyard.api.crds import definitions
from gpuyard.api.schema import fields


@pytest.mark.parametrize("name", definitions())
def test_every_field_has_a_description_that_leans_on_no_other(name):
    (version,) = definitions()[name]["spec"]["versions"]
    schema = version["schema"]["openAPIV3Schema"]
    descriptions = {path: field.get("description", "") for path, field in fields(schema) if "." in path}
    assert [path for path, text in descriptions.items() if not text or text.startswith("The same")] == []
