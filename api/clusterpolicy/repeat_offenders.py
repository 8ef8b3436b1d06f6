"""A ClusterPolicy's `health.repeatOffenders` section."""

from pydantic import Field

from gpuyard.api.fields import Model


class RepeatOffenders(Model):
    enabled: bool = True
    """Keep a card that fails again and again out of service, until a person clears it. If this is off,
    incidents are still recorded, and a fault still follows its card.
    """
    same_error_incidents: int = Field(3, ge=2, le=16)
    """A card is a repeat offender once it has had this many incidents with the same error within
    `sameErrorDays`.
    """
    same_error_days: int = Field(3, ge=1, le=90)
    """The number of days within which `sameErrorIncidents` make a card a repeat offender."""
    any_error_incidents: int = Field(5, ge=2, le=16)
    """A card is a repeat offender once it has had this many incidents of any kind within `anyErrorDays`."""
    any_error_days: int = Field(30, ge=1, le=90)
    """The number of days within which `anyErrorIncidents` make a card a repeat offender."""
    workload_cards: int = Field(3, ge=2, le=1000)
    """A workload is blamed, in place of the cards, once it has had the same error on this many cards within
    a day. They must also be at least 1% of the workload's GPUs.
    """
