"""Takes nodes out of service, works on them and returns them, within the disruption budget.

A source of work, such as a GPUDriver, describes what it wants as a `Rollout`. The reconciler here collects
the rollouts, and its state machine takes each node through the same steps, whatever the work is.
"""
