"""Carries out GPURecoveryPlans: lists the GPUs that need a reset, and resets those that are approved."""
