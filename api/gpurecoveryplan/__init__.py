"""The GPURecoveryPlan resource, which resets faulty GPUs once somebody approves."""
