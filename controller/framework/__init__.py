"""What all reconcilers share: their base class and context, and the ways to write objects and status."""
