/* The calls that report load and errors. Where a call takes a number, such as a clock, the key ends in it. */

NUMBER(nvmlDeviceGetPowerUsage, "power")
NUMBER(nvmlDeviceGetPcieReplayCounter, "pcie_replays")
PAIR(nvmlDeviceGetEncoderUtilization, "encoder", "sampling_period")
PAIR(nvmlDeviceGetDecoderUtilization, "decoder", "sampling_period")

#define WIDE(function, key) \
    int function(Card *card, unsigned long long *out) { ASK(card); return wide(find(&answers, key), out); }
WIDE(nvmlDeviceGetTotalEnergyConsumption, "energy")
WIDE(nvmlDeviceGetCurrentClocksEventReasons, "clock_reasons")

#define NTH(function, key) int function(Card *card, unsigned which, unsigned *out) { \
    ASK(card); const char *text = find_nth(&answers, key, which); *out = digits(text, 10, 10); \
    return text ? SUCCESS : NOT_SUPPORTED; }
NTH(nvmlDeviceGetClockInfo, "clock")

/* The real call counts bytes for 20 ms. */
int nvmlDeviceGetPcieThroughput(Card *card, unsigned direction, unsigned *kilobytes) {
    ASK(card);
    const char *text = find_nth(&answers, "pcie", direction);
    return text ? (usleep(20000), *kilobytes = digits(text, 10, 10), SUCCESS) : NOT_SUPPORTED;
}

int nvmlDeviceGetUtilizationRates(Card *card, unsigned rates[2]) {
    ASK(card);
    if (digits(find(&answers, "mig"), 10, 1)) return NOT_SUPPORTED;
    TRY(number(&answers, "utilization", &rates[0]));
    return number(&answers, "memory_utilization", &rates[1]);
}

int nvmlDeviceGetTotalEccErrors(Card *card, unsigned uncorrected, unsigned aggregate, unsigned long long *count) {
    ASK(card);
    return wide(find_nth(&answers, uncorrected ? "ecc_uncorrected" : "ecc_corrected", aggregate), count);
}

int nvmlDeviceGetRemappedRows(Card *card, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    ASK(card);
    TRY(number(&answers, "rows_corrected", corrected));
    TRY(number(&answers, "rows_uncorrected", uncorrected));
    TRY(number(&answers, "remap_pending", pending));
    return number(&answers, "remap_failed", failed);
}

int nvmlDeviceGetViolationStatus(Card *card, unsigned policy, unsigned long long times[2]) {
    ASK(card);
    TRY(wide(find_nth(&answers, "violation", policy), &times[1]));
    return times[1] += running_time(&answers, "violation", policy), SUCCESS;
}

int nvmlDeviceGetRepairStatus(Card *card, RepairStatus *status) {
    ASK(card);
    if (status->version != 0x0100000C) return VERSION_MISMATCH;
    TRY(number(&answers, "channel_repair_pending", &status->channel_pending));
    return number(&answers, "tpc_repair_pending", &status->tpc_pending);
}

int nvmlDeviceGetSramEccErrorStatus(Card *card, SramStatus *status) {
    ASK(card);
    if (status->version != 0x01000068) return VERSION_MISMATCH;
    memset(status->counts, 0, sizeof status->counts);
    return number(&answers, "sram_threshold_exceeded", &status->threshold_exceeded);
}
