"""The type of a JSON object whose fields have no model."""

from typing import Any

Json = dict[str, Any]
