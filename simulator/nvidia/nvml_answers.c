/* Reads the files that the library answers from, and decides whether a call hangs or fails. */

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

/* The first line with a key counts, so what the calls have changed comes first: see nvml_mig.c. */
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

/* Returns how long the counter `key`.`position` has been running. "since.KEY" is the uptime in ns at its start. */
static unsigned long long running_time(const Answers *answers, const char *key, unsigned position) {
    char name[32];
    struct timespec now;
    snprintf(name, sizeof name, "since.%s", key);
    const char *since = find_nth(answers, name, position);
    if (!since || clock_gettime(CLOCK_MONOTONIC, &now)) return 0;
    unsigned long long uptime = now.tv_sec * 1000000000ULL + now.tv_nsec, began = digits(since, 10, 19);
    return uptime > began ? uptime - began : 0;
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

/* Every call passes through here, so this is where a GPU hangs or is lost. No GPU means the system. */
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
