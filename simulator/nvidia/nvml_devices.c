/* The calls that find a GPU, and report its identity, memory, temperatures and limits. */

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card **card) {
    if (index >= card_count) return INVALID_ARGUMENT;
    ASK(&cards[index]);
    *card = &cards[index];
    return SUCCESS;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, Card **card) {
    if (!sessions) return UNINITIALIZED;
    for (unsigned index = 0; index < card_count; index++) {
        PciInfo info;
        fill_pci(cards[index].address, 0, &info);
        if (!strcasecmp(id, info.id) || !strcasecmp(id, cards[index].address))
            return nvmlDeviceGetHandleByIndex_v2(index, card);
    }
    return NOT_FOUND;
}

#define STRING(function, key) \
    int function(Card *card, char *out, unsigned size) { ASK(card); return string(&answers, key, out, size); }
STRING(nvmlDeviceGetName, "name")
STRING(nvmlDeviceGetSerial, "serial")
STRING(nvmlDeviceGetVbiosVersion, "vbios")
STRING(nvmlDeviceGetInforomImageVersion, "inforom")

int nvmlDeviceGetGspFirmwareVersion(Card *card, char *out) {
    ASK(card);
    return string(&answers, "gsp", out, 64);
}

#define NUMBER(function, key) int function(Card *card, unsigned *out) { ASK(card); return number(&answers, key, out); }
NUMBER(nvmlDeviceGetMinorNumber, "minor_number")
NUMBER(nvmlDeviceGetBrand, "brand")
NUMBER(nvmlDeviceGetArchitecture, "architecture")
NUMBER(nvmlDeviceGetVirtualizationMode, "virtualization")
NUMBER(nvmlDeviceGetPowerManagementLimit, "power_current")
NUMBER(nvmlDeviceGetEnforcedPowerLimit, "power_enforced")

#define PAIR(function, first, second) int function(Card *card, unsigned *one, unsigned *other) { \
    ASK(card); TRY(number(&answers, first, one)); return number(&answers, second, other); }
PAIR(nvmlDeviceGetCudaComputeCapability, "major", "minor")
PAIR(nvmlDeviceGetPowerManagementLimitConstraints, "power_least", "power_most")
PAIR(nvmlDeviceGetMigMode, "mig", find(&answers, "mig_pending") ? "mig_pending" : "mig")

/* "profile.N" has the structure's numbers in order, with a space between them. */
int nvmlDeviceGetGpuInstanceProfileInfo(Card *card, unsigned index, ProfileInfo *info) {
    ASK(card);
    const char *next = find_nth(&answers, "profile", index);
    if (!next) return NOT_SUPPORTED;
    for (int n = 0; n < 10; n++, next += strcspn(next, " ") + 1) info->counts[n] = digits(next, 10, 9);
    info->mib = digits(next, 10, 9);
    return SUCCESS;
}

/* "field.N" is field N. The count of links follows from "switch_links". */
int nvmlDeviceGetFieldValues(Card *card, int count, FieldValue *fields) {
    ASK(card);
    for (FieldValue *field = fields; field < fields + count; field++) {
        const char *text = field->id == LINK_COUNT ? find(&answers, "switch_links") : find_nth(&answers, "field", field->id);
        field->code = text ? SUCCESS : NOT_SUPPORTED;
        field->type = SIGNED_LONG_LONG;
        if (text) field->value = *text == '-' ? -(long long)digits(text + 1, 10, 9) : (long long)digits(text, 10, 18);
        if (text) field->value += running_time(&answers, "field", field->id);
    }
    return SUCCESS;
}

int nvmlDeviceGetIndex(Card *card, unsigned *index) {
    ASK(card);
    *index = (unsigned)(card - cards);
    return SUCCESS;
}

int nvmlDeviceGetTemperature(Card *card, unsigned sensor, unsigned *celsius) {
    ASK(card);
    return sensor ? INVALID_ARGUMENT : number(&answers, "temperature", celsius);
}

int nvmlDeviceGetTemperatureThreshold(Card *card, unsigned which, unsigned *celsius) {
    ASK(card);
    const char *text = find_nth(&answers, "temperature_threshold", which);
    return text ? (*celsius = digits(text, 10, 10), SUCCESS) : NOT_SUPPORTED;
}

/* The margin is to "tlimit", and is negative above that. */
int nvmlDeviceGetMarginTemperature(Card *card, int version_and_margin[2]) {
    unsigned limit, celsius;
    ASK(card);
    if (version_and_margin[0] != 0x01000008) return VERSION_MISMATCH;
    TRY(number(&answers, "tlimit", &limit));
    TRY(number(&answers, "temperature", &celsius));
    return version_and_margin[1] = (int)limit - (int)celsius, SUCCESS;
}

int nvmlDeviceGetAddressingMode(Card *card, unsigned version_and_mode[2]) {
    ASK(card);
    return version_and_mode[0] == 0x01000008 ? number(&answers, "addressing_mode", &version_and_mode[1]) : VERSION_MISMATCH;
}

int nvmlDeviceGetPciInfo_v3(Card *card, PciInfo *info) {
    ASK(card);
    fill_pci(card->address, (unsigned)digits(find(&answers, "pci_ids"), 10, 10), info);
    return SUCCESS;
}

static int instance_memory(const Answers *answers, const Card *device, MemoryV2 *memory);

int nvmlDeviceGetMemoryInfo(Card *card, Memory *memory) {
    ASK(card);
    if (card->parent) {
        MemoryV2 parts;
        TRY(instance_memory(&answers, card, &parts));
        return *memory = (Memory){parts.total, parts.free, parts.used + parts.reserved}, SUCCESS;
    }
    TRY(wide(find(&answers, "memory"), &memory->total));
    memory->used = digits(find(&answers, "memory_used"), 10, 19) + digits(find(&answers, "memory_reserved"), 10, 19);
    memory->free = memory->total - memory->used;
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(Card *card, MemoryV2 *memory) {
    ASK(card);
    if (memory->version != 0x02000028) return VERSION_MISMATCH;
    if (card->parent) return instance_memory(&answers, card, memory);
    TRY(wide(find(&answers, "memory"), &memory->total));
    TRY(wide(find(&answers, "memory_reserved"), &memory->reserved));
    memory->used = digits(find(&answers, "memory_used"), 10, 19);
    memory->free = memory->total - memory->reserved - memory->used;
    return SUCCESS;
}

int nvmlDeviceGetPlatformInfo(Card *card, PlatformInfo *info) {
    ASK(card);
    if (info->version != 0x0100002C && info->version != 0x0200002C) return VERSION_MISMATCH;
    return string(&answers, "chassis_serial", info->chassis_serial, sizeof info->chassis_serial);
}
