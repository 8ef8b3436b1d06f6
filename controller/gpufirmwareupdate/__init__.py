"""Carries out GPUFirmwareUpdates."""
