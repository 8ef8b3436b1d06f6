/* A libnvidia-ml that answers from files, so that its state outlives any process.
 *
 * The files are .simulator/nvml/system and .simulator/nvml/<PCI address>, in the nearest folder above
 * the library that has them. Each line is key=value, and every call reads them anew. A key that is
 * absent means "not supported", and a key with a function's name is the code that it must return, or "hang".
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <time.h>
#include <unistd.h>

enum {
    SUCCESS = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6,
    INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9, TIMEOUT = 10, GPU_IS_LOST = 15, VERSION_MISMATCH = 25,
};
enum { MAX_CARDS = 128, XID_EVENT = 0x8, LINK_TO_GPU = 0, LINK_TO_SWITCH = 2, POLL_MICROSECONDS = 20000 };
enum { LINK_COUNT = 91, SIGNED_LONG_LONG = 4 };

typedef struct Card { char address[24]; struct Card *parent; unsigned gi, ci; } Card;
typedef struct { char text[16384]; } Answers;
typedef struct { char legacy_id[16]; unsigned domain, bus, device, ids, subsystem; char id[32]; } PciInfo;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } MemoryV2;
typedef struct { unsigned version; char guid[16], chassis_serial[16], position[5]; } PlatformInfo;
typedef struct { unsigned char cluster[16]; unsigned status, clique; unsigned char state; } FabricInfo;
typedef struct { unsigned version; FabricInfo info; unsigned health; } FabricInfoV2;
typedef struct { unsigned counts[10]; unsigned long long mib; } ProfileInfo;
typedef struct { unsigned id, scope; long long time, latency; unsigned type, code; long long value; } FieldValue;
typedef struct { Card *card; unsigned long long type, data; unsigned gpu_instance, compute_instance; } Event;
typedef struct { int watched[MAX_CARDS], next_xid[MAX_CARDS]; } EventSet;

static char folder[PATH_MAX];
static Card cards[MAX_CARDS]; /* Listed once, at init, as the real library does. */
static unsigned card_count, sessions;

#define TRY(call) do { int code_ = (call); if (code_) return code_; } while (0)
#define ASK(card) Answers answers; TRY(ask(card, __func__, &answers))

#define SETTINGS "sys/kernel/simulated"

static int append(const char *place, const char *name, Answers *answers) {
    char path[PATH_MAX + 64];
    snprintf(path, sizeof path, "%s/%s/%s", folder, place, name);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return 0;
    size_t used = strlen(answers->text);
    ssize_t size = read(file, answers->text + used, sizeof answers->text - 1 - used);
    close(file);
    answers->text[used + (size > 0 ? size : 0)] = 0;
    return 1;
}

/* The first line with a key counts, so what the calls have changed comes first: see mig.c. */
static int load(const char *name, Answers *answers) {
    char changed[40];
    snprintf(changed, sizeof changed, "%s.mig", name);
    answers->text[0] = 0;
    append(SETTINGS, changed, answers);
    return append(".simulator/nvml", name, answers);
}

static const char *find(const Answers *answers, const char *key) {
    char line[128];
    int length = snprintf(line, sizeof line, "\n%s=", key);
    const char *found = strstr(answers->text, line);
    return found ? found + length : NULL;
}

static const char *find_nth(const Answers *answers, const char *key, unsigned position) {
    char name[64];
    snprintf(name, sizeof name, "%s.%u", key, position);
    return find(answers, name);
}

/* Not strtoull: new glibc headers bind that to a symbol which older images lack. */
static unsigned long long digits(const char *text, unsigned base, unsigned most) {
    static const char all[] = "0123456789abcdef";
    unsigned long long value = 0;
    for (const char *digit; text && most-- && *text && (digit = memchr(all, *text | 0x20, base)); text++)
        value = value * base + (unsigned)(digit - all);
    return value;
}

static int number(const Answers *answers, const char *key, unsigned *out) {
    const char *value = find(answers, key);
    if (!value) return NOT_SUPPORTED;
    *out = (unsigned)digits(value, 10, 10);
    return SUCCESS;
}

static int wide(const char *value, unsigned long long *out) {
    return value ? (*out = digits(value, 10, 19), SUCCESS) : NOT_SUPPORTED;
}

static int string(const Answers *answers, const char *key, char *out, unsigned size) {
    const char *value = find(answers, key);
    if (!value) return NOT_SUPPORTED;
    size_t length = strcspn(value, "\n");
    if (length >= size) return INSUFFICIENT_SIZE;
    memcpy(out, value, length);
    out[length] = 0;
    return SUCCESS;
}

/* Leaves the file SETTINGS/<function>.hung, by which a test knows that the call has begun. */
static void note_hang(const char *function) {
    char path[PATH_MAX + 128];
    snprintf(path, sizeof path, "%s/" SETTINGS "/%s.hung", folder, function);
    int file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0644);
    if (file >= 0) close(file);
}

/* Every call passes through here, so this is where a GPU hangs or is lost. No card means the system. */
static int ask(const Card *card, const char *function, Answers *answers) {
    if (!sessions) return UNINITIALIZED;
    for (;; note_hang(function), usleep(POLL_MICROSECONDS)) {
        if (!load(card ? card->address : "system", answers)) return card ? GPU_IS_LOST : DRIVER_NOT_LOADED;
        const char *answer = find(answers, function);
        if (!find(answers, "hang") && !(answer && !strncmp(answer, "hang", 4))) break;
    }
    unsigned milliseconds;
    if (!number(answers, "milliseconds_a_call", &milliseconds)) usleep(milliseconds * 1000);
    return find(answers, "lost") ? GPU_IS_LOST : (int)digits(find(answers, function), 10, 3);
}

static void fill_pci(const char *address, unsigned ids, PciInfo *info) {
    const char *bus = strchr(address, ':') + 1;
    *info = (PciInfo){.domain = digits(address, 16, 8), .bus = digits(bus, 16, 2), .device = digits(bus + 3, 16, 2)};
    info->ids = ids;
    snprintf(info->id, sizeof info->id, "%08X:%02X:%02X.%c", info->domain, info->bus, info->device, bus[6]);
    snprintf(info->legacy_id, sizeof info->legacy_id, "%s", info->id + 4);
}

/* The library and the system */

static int find_folder(void) {
    Dl_info self;
    Answers answers;
    if (!dladdr((void *)find_folder, &self) || !realpath(self.dli_fname, folder)) return DRIVER_NOT_LOADED;
    for (char *slash; (slash = strrchr(folder, '/'));) {
        *slash = 0;
        if (load("system", &answers)) return SUCCESS;
    }
    return DRIVER_NOT_LOADED;
}

int nvmlInitWithFlags(unsigned flags) {
    (void)flags;
    if (sessions) return sessions++, SUCCESS;
    TRY(find_folder());
    Answers answers;
    char list[MAX_CARDS * sizeof(Card)] = "", *rest = list;
    sessions = 1;
    int code = ask(NULL, __func__, &answers);
    if (code) return sessions = 0, code;
    char path[PATH_MAX + 64]; /* Until the process ends, this keeps the module from being unloaded. */
    snprintf(path, sizeof path, "%s/.simulator/nvml", folder);
    flock(open(path, O_RDONLY | O_CLOEXEC), LOCK_SH);
    string(&answers, "cards", list, sizeof list);
    card_count = 0;
    for (char *address; card_count < MAX_CARDS && (address = strtok_r(rest, " ", &rest));)
        snprintf(cards[card_count++].address, sizeof cards->address, "%s", address);
    return SUCCESS;
}

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { return sessions ? (sessions--, SUCCESS) : UNINITIALIZED; }

const char *nvmlErrorString(int code) {
    switch (code) {
    case SUCCESS: return "Success";
    case NOT_SUPPORTED: return "Not Supported";
    case 19: return "In use by another client";
    case 23: return "Insufficient Resources";
    case GPU_IS_LOST: return "GPU is lost";
    default: return "Unknown Error";
    }
}

#define SYSTEM_NUMBER(function, key) int function(unsigned *out) { ASK(NULL); return number(&answers, key, out); }
SYSTEM_NUMBER(nvmlSystemGetCudaDriverVersion, "cuda_version")
SYSTEM_NUMBER(nvmlSystemGetCudaDriverVersion_v2, "cuda_version")

int nvmlSystemGetDriverVersion(char *out, unsigned size) {
    ASK(NULL);
    return string(&answers, "driver_version", out, size);
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    ASK(NULL);
    *count = card_count;
    return SUCCESS;
}

/* Cards */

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

int nvmlDeviceGetMemoryInfo(Card *card, Memory *memory) {
    ASK(card);
    TRY(wide(find(&answers, "memory"), &memory->total));
    memory->used = digits(find(&answers, "memory_used"), 10, 19) + digits(find(&answers, "memory_reserved"), 10, 19);
    memory->free = memory->total - memory->used;
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(Card *card, MemoryV2 *memory) {
    ASK(card);
    if (memory->version != 0x02000028) return VERSION_MISMATCH;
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

/* Sensors. Where a call takes a number, such as which clock, the key ends in it. */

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
    return wide(find_nth(&answers, "violation", policy), &times[1]);
}

/* NVLink: "switch_links" links go to a switch, and link N beyond those to the GPU at "peer.N". */

static int fabric(const Answers *answers, FabricInfo *info) {
    const char *cluster = find(answers, "cluster_uuid");
    *info = (FabricInfo){
        .state = digits(find(answers, "fabric_state"), 10, 1),
        .status = digits(find(answers, "fabric_status"), 10, 3),
        .clique = digits(find(answers, "clique_id"), 10, 10),
    };
    for (int byte = 0; cluster && byte < 16; byte++) info->cluster[byte] = digits(cluster + 2 * byte, 16, 2);
    return find(answers, "fabric_state") ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetGpuFabricInfo(Card *card, FabricInfo *info) {
    ASK(card);
    return fabric(&answers, info);
}

int nvmlDeviceGetGpuFabricInfoV(Card *card, FabricInfoV2 *info) {
    ASK(card);
    return info->version == 0x02000024 ? fabric(&answers, &info->info) : VERSION_MISMATCH;
}

static int far_end(const Answers *answers, unsigned link, unsigned *type) {
    if (link < digits(find(answers, "switch_links"), 10, 2)) return *type = LINK_TO_SWITCH, SUCCESS;
    return find_nth(answers, "peer", link) ? (*type = LINK_TO_GPU, SUCCESS) : NOT_SUPPORTED;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(Card *card, unsigned link, unsigned *type) {
    ASK(card);
    return far_end(&answers, link, type);
}

int nvmlDeviceGetNvLinkState(Card *card, unsigned link, unsigned *active) {
    ASK(card);
    TRY(far_end(&answers, link, active));
    *active = !find(&answers, "links_down");
    return SUCCESS;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(Card *card, unsigned link, PciInfo *info) {
    unsigned type;
    ASK(card);
    TRY(far_end(&answers, link, &type));
    fill_pci(type == LINK_TO_SWITCH ? "0000:00:03.0" : find_nth(&answers, "peer", link), 0, info);
    return SUCCESS;
}

/* Events: "xid.N" is a card's Nth Xid, and a set gets those that come after it registered.
 * "xid_gi.N" and "xid_ci.N" are the IDs of the GPU instance and the compute instance that raised it. */

static pthread_mutex_t news_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t news = PTHREAD_COND_INITIALIZER;

/* A real wait sleeps in the kernel, so this one must cost no CPU either. It polls only without inotify. */
static void *follow_files(void *descriptor) {
    for (char events[4096];; pthread_mutex_unlock(&news_lock)) {
        if (read((int)(long)descriptor, events, sizeof events) < 0) usleep(POLL_MICROSECONDS);
        pthread_mutex_lock(&news_lock);
        pthread_cond_broadcast(&news);
    }
    return NULL;
}

static void start_following(void) {
    char path[PATH_MAX + 64];
    snprintf(path, sizeof path, "%s/.simulator/nvml", folder);
    int descriptor = inotify_init1(IN_CLOEXEC);
    pthread_t thread;
    if (inotify_add_watch(descriptor, path, IN_MOVED_TO) < 0) descriptor = -1;
    pthread_create(&thread, NULL, follow_files, (void *)(long)descriptor);
}

int nvmlEventSetCreate(EventSet **set) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_following);
    return (*set = calloc(1, sizeof(EventSet))), SUCCESS;
}

int nvmlEventSetFree(EventSet *set) { return free(set), SUCCESS; }

int nvmlDeviceGetSupportedEventTypes(Card *card, unsigned long long *types) {
    ASK(card);
    *types = XID_EVENT;
    return SUCCESS;
}

int nvmlDeviceRegisterEvents(Card *card, unsigned long long types, EventSet *set) {
    ASK(card);
    if (types != XID_EVENT) return NOT_SUPPORTED;
    set->watched[card - cards] = 1;
    while (find_nth(&answers, "xid", set->next_xid[card - cards])) set->next_xid[card - cards]++;
    return SUCCESS;
}

static int next_event(EventSet *set, Event *event) {
    for (unsigned index = 0; index < card_count; index++) {
        Answers answers;
        if (!set->watched[index] || !load(cards[index].address, &answers)) continue;
        const char *xid = find_nth(&answers, "xid", set->next_xid[index]);
        if (!xid) continue;
        const char *gi = find_nth(&answers, "xid_gi", set->next_xid[index]);
        const char *ci = find_nth(&answers, "xid_ci", set->next_xid[index]++);
        *event = (Event){&cards[index], XID_EVENT, digits(xid, 10, 3),
                         gi ? digits(gi, 10, 2) : UINT_MAX, ci ? digits(ci, 10, 2) : UINT_MAX};
        return SUCCESS;
    }
    return TIMEOUT;
}

int nvmlEventSetWait_v2(EventSet *set, Event *event, unsigned milliseconds) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    long long nanoseconds = until.tv_nsec + milliseconds * 1000000LL;
    until = (struct timespec){until.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
    pthread_mutex_lock(&news_lock);
    int code;
    while ((code = next_event(set, event)) && !pthread_cond_timedwait(&news, &news_lock, &until)) {}
    pthread_mutex_unlock(&news_lock);
    return code;
}

#include "mig.c"
