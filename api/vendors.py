"""The names of the supported GPU vendors. Adding a name here is what registers a vendor."""

from typing import Literal

Vendor = Literal["nvidia", "intel"]
"""Each name is a folder under `vendors/`, and a value of the `vendor` fields of our custom resources."""
