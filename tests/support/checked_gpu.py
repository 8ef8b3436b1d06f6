"""Runs the periodic checks on one GPU, and keeps their findings and baselines as the agent does."""

import json

from gpuyard.domain.gpu import Gpu
from gpuyard.domain.pci import PciDevice
from gpuyard.domain.telemetry import Sample
from gpuyard.kubeletplugin.health.checks.hardware import HardwareChecks

ADDRESS = "0000:18:00.0"


class CheckedGpu:
    def __init__(self, gpu=None):
        self.gpu = gpu or Gpu("nvidia", PciDevice(ADDRESS, 0x10DE))
        self.checks = HardwareChecks()
        self.time = 6000.0
        self.baselines = {}
        self.findings = {}
        self.verdicts = {}
        self.sample = None

    def apply(self, sample):
        """Return the kinds that the GPU then has. The sample is given twice, which must change nothing."""
        self.sample = sample
        self.verdicts, baselines = self.checks.evaluate(self.gpu, sample, self.baselines)
        self.baselines = json.loads(json.dumps(baselines))
        self.findings = {kind: found for kind, found in {**self.findings, **self.verdicts}.items() if found}
        again, baselines = self.checks.evaluate(self.gpu, sample, self.baselines)
        assert {kind: found for kind, found in {**self.findings, **again}.items() if found} == self.findings
        assert baselines is self.baselines
        return set(self.findings)

    def check(self, after=5, *, pcie=None, rdma=None, **values):
        """`pcie` and `rdma` are functions that make a reading for a time."""
        self.time += after
        return self.apply(Sample(self.time, values, {}, pcie and pcie(self.time), rdma and rdma(self.time)))

    def clear(self, kind):
        del self.findings[kind]
        self.baselines = self.checks.accept(self.gpu.address, [kind], self.sample, self.baselines)

    def restart_agent(self):
        self.checks = HardwareChecks()
