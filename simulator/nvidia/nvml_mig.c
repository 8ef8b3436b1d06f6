/* NVML's MIG calls. What they change is stored in a file for each GPU, SETTINGS/<PCI address>.mig:
 *
 *   mig=1, mig_pending=1           the mode
 *   gi.N=<profile ID> <start>      GPU instance N
 *   ci.M=<slices> <serial>         compute instance M % 8 of GPU instance M / 8
 *
 * Among the GPU's answers, "starts.N" has the size and then the starts of the profile with ID N,
 * "busy.N" says that a process is on the instance that starts at N, and "busy" on the whole GPU.
 * "mig_uuid.S", if it is there, is the UUID of the compute instance whose serial is S.
 * "instance.N.memory_used" and "instance.N.memory_reserved" are of the instance that starts at N.
 */

enum { INSUFFICIENT_RESOURCES = 23, IN_USE = 19, RESET_REQUIRED = 16, HOPPER = 9, MAX_GI = 15, MAX_CI = 8 };

typedef struct { unsigned start, size; } Placement;
typedef struct { Card *card; unsigned id, profile; Placement placement; } InstanceInfo;
typedef struct { unsigned engines[6], gi_slices, ci_slices; unsigned long long mib; } Attributes;

/* The handles. Each stands for a compute instance and its MIG device; the first of a GPU instance stands for
 * that too. */
static Card parts[MAX_CARDS][MAX_GI][MAX_CI];

static Card *part(Card *card, unsigned gi, unsigned ci) {
    Card *made = &parts[card - cards][gi][ci];
    /* Another thread may be using this handle, so no field may pass through a different value. */
    memcpy(made->address, card->address, sizeof made->address);
    made->parent = card, made->gi = gi, made->ci = ci;
    return made;
}

static unsigned word(const char *text, unsigned position) {
    while (text && position--) text += strcspn(text, " \n"), text = *text == ' ' ? text + 1 : NULL;
    return text ? digits(text, 10, 9) : UINT_MAX;
}

static int is_on(const Answers *answers) { return digits(find(answers, "mig"), 10, 1); }

static const char *profile(const Answers *answers, unsigned id) {
    for (unsigned index = 0; index < 18; index++)
        if (word(find_nth(answers, "profile", index), 0) == id) return find_nth(answers, "profile", index);
    return NULL;
}

static Placement placement(const Answers *answers, const char *instance) {
    return (Placement){word(instance, 1), word(find_nth(answers, "starts", word(instance, 0)), 0)};
}

static int instance_memory(const Answers *answers, const Card *device, MemoryV2 *memory) {
    char used[48], reserved[48];
    const char *instance = find_nth(answers, "gi", device->gi);
    if (!instance || !find_nth(answers, "ci", device->gi * MAX_CI + device->ci)) return INVALID_ARGUMENT;
    snprintf(used, sizeof used, "instance.%u.memory_used", word(instance, 1));
    snprintf(reserved, sizeof reserved, "instance.%u.memory_reserved", word(instance, 1));
    memory->total = (unsigned long long)word(profile(answers, word(instance, 0)), 10) << 20;
    memory->used = digits(find(answers, used), 10, 19);
    memory->reserved = digits(find(answers, reserved), 10, 19);
    memory->free = memory->total - memory->reserved - memory->used;
    return SUCCESS;
}

/* Replaces the line of `key`, or removes it if there is no value. The caller has the lock. */
static int store(const Card *card, const char *key, unsigned number, const char *value) {
    char name[40], line[64], path[PATH_MAX + 64], fresh[PATH_MAX + 70];
    Answers old = {""};
    snprintf(name, sizeof name, "%s.mig", card->address);
    append(SETTINGS, name, &old);
    int length = snprintf(line, sizeof line, number == UINT_MAX ? "%s=" : "%s.%u=", key, number);
    snprintf(path, sizeof path, "%s/" SETTINGS "/%s", folder, name);
    snprintf(fresh, sizeof fresh, "%s.new", path);
    FILE *file = fopen(fresh, "we");
    if (!file) return NO_PERMISSION;
    for (char *rest = old.text, *entry; (entry = strtok_r(rest, "\n", &rest));)
        if (strncmp(entry, line, length)) fprintf(file, "\n%s", entry);
    if (value) fprintf(file, "\n%s%s", line, value);
    fputs("\n", file), fclose(file);
    return rename(fresh, path) ? NO_PERMISSION : SUCCESS;
}

static int lock(void) {
    char path[PATH_MAX + 64];
    snprintf(path, sizeof path, "%s/" SETTINGS, folder);
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    flock(descriptor, LOCK_EX);
    return descriptor;
}

static void unlock(int *descriptor) { close(*descriptor); }

/* Locks the state for a change. ASK may hang, so it comes before the lock, and the answers are read again. */
#define CHANGE(card) ASK(card); __attribute__((cleanup(unlock))) int locked = lock(); load(card->address, &answers)

int nvmlDeviceSetMigMode(Card *card, unsigned mode, unsigned *activation) {
    CHANGE(card);
    if (!find(&answers, "mig")) return NOT_SUPPORTED;
    for (unsigned gi = 0; !mode && gi < MAX_GI; gi++)
        if (find_nth(&answers, "gi", gi)) return *activation = IN_USE;
    int at_once = digits(find(&answers, "architecture"), 10, 2) >= HOPPER;
    *activation = is_on(&answers) == (int)mode ? SUCCESS : find(&answers, "busy") ? IN_USE : at_once ? SUCCESS : RESET_REQUIRED;
    TRY(store(card, "mig_pending", UINT_MAX, mode ? "1" : "0"));
    return *activation ? SUCCESS : store(card, "mig", UINT_MAX, mode ? "1" : "0");
}

int nvmlDeviceGetGpuInstancePossiblePlacements_v2(Card *card, unsigned id, Placement *out, unsigned *count) {
    ASK(card);
    const char *starts = find_nth(&answers, "starts", id);
    if (!starts) return NOT_SUPPORTED;
    for (*count = 0; word(starts, *count + 1) != UINT_MAX; ++*count)
        if (out) out[*count] = (Placement){word(starts, *count + 1), word(starts, 0)};
    return SUCCESS;
}

int nvmlDeviceGetGpuInstances(Card *card, unsigned id, Card **out, unsigned *count) {
    ASK(card);
    if (!is_on(&answers)) return NOT_SUPPORTED;
    *count = 0;
    for (unsigned gi = 0; gi < MAX_GI; gi++)
        if (word(find_nth(&answers, "gi", gi), 0) == id) out[(*count)++] = part(card, gi, 0);
    return SUCCESS;
}

int nvmlGpuInstanceGetInfo(Card *instance, InstanceInfo *info) {
    ASK(instance);
    const char *entry = find_nth(&answers, "gi", instance->gi);
    if (!entry) return INVALID_ARGUMENT;
    *info = (InstanceInfo){instance->parent, instance->gi, word(entry, 0), placement(&answers, entry)};
    return SUCCESS;
}

int nvmlDeviceCreateGpuInstanceWithPlacement(Card *card, unsigned id, Placement *wanted, Card **out) {
    CHANGE(card);
    const char *starts = find_nth(&answers, "starts", id);
    if (!is_on(&answers) || !starts) return NOT_SUPPORTED;
    unsigned nth = 1, alike = 0, free_id = 0;
    while (word(starts, nth) != UINT_MAX && word(starts, nth) != wanted->start) nth++;
    if (word(starts, nth) != wanted->start || word(starts, 0) != wanted->size) return INVALID_ARGUMENT;
    for (unsigned gi = MAX_GI; gi--;) {
        const char *other = find_nth(&answers, "gi", gi);
        if (!other) { free_id = gi ? gi : free_id; continue; }
        Placement taken = placement(&answers, other);
        if (taken.start < wanted->start + wanted->size && wanted->start < taken.start + taken.size)
            return INSUFFICIENT_RESOURCES;
        alike += word(other, 0) == id;
    }
    if (alike >= word(profile(&answers, id), 3)) return INSUFFICIENT_RESOURCES;
    char value[32];
    snprintf(value, sizeof value, "%u %u", id, wanted->start);
    *out = part(card, free_id, 0);
    return store(card, "gi", free_id, value);
}

int nvmlGpuInstanceDestroy(Card *instance) {
    CHANGE(instance);
    if (!find_nth(&answers, "gi", instance->gi)) return INVALID_ARGUMENT;
    for (unsigned ci = 0; ci < MAX_CI; ci++)
        if (find_nth(&answers, "ci", instance->gi * MAX_CI + ci)) return IN_USE;
    return store(instance, "gi", instance->gi, NULL);
}

static const unsigned compute_slices[] = {1, 2, 3, 4, 7, 8, 6, 1};

static unsigned gi_slices(const Answers *answers, unsigned gi) {
    return word(profile(answers, word(find_nth(answers, "gi", gi), 0)), 2);
}

int nvmlGpuInstanceGetComputeInstanceProfileInfo(Card *instance, unsigned index, unsigned engines, unsigned info[9]) {
    ASK(instance);
    if (engines || index > 7 || compute_slices[index] > gi_slices(&answers, instance->gi)) return NOT_SUPPORTED;
    if (index == 7 && word(find_nth(&answers, "gi", instance->gi), 0) != 15) return NOT_SUPPORTED;
    info[0] = index, info[1] = compute_slices[index], info[3] = index == 7 ? 26 : 16 * info[1];
    return SUCCESS;
}

int nvmlGpuInstanceCreateComputeInstance(Card *instance, unsigned id, Card **out) {
    CHANGE(instance);
    if (id > 7 || !find_nth(&answers, "gi", instance->gi)) return INVALID_ARGUMENT;
    unsigned used = compute_slices[id], free_id = 0;
    for (unsigned ci = MAX_CI; ci--;) {
        const char *other = find_nth(&answers, "ci", instance->gi * MAX_CI + ci);
        if (other) used += word(other, 0); else free_id = ci;
    }
    if (used > gi_slices(&answers, instance->gi)) return INSUFFICIENT_RESOURCES;
    struct timespec now;
    char value[32];
    clock_gettime(CLOCK_REALTIME, &now);
    snprintf(value, sizeof value, "%u %ld", compute_slices[id], now.tv_nsec);
    *out = part(instance->parent, instance->gi, free_id);
    return store(instance, "ci", instance->gi * MAX_CI + free_id, value);
}

int nvmlGpuInstanceGetComputeInstanceById(Card *instance, unsigned ci, Card **out) {
    ASK(instance);
    if (ci >= MAX_CI || !find_nth(&answers, "ci", instance->gi * MAX_CI + ci)) return NOT_FOUND;
    return *out = part(instance->parent, instance->gi, ci), SUCCESS;
}

int nvmlComputeInstanceDestroy(Card *instance) {
    CHANGE(instance);
    if (find_nth(&answers, "busy", word(find_nth(&answers, "gi", instance->gi), 1))) return IN_USE;
    return store(instance, "ci", instance->gi * MAX_CI + instance->ci, NULL);
}

int nvmlDeviceGetMaxMigDeviceCount(Card *card, unsigned *count) {
    ASK(card);
    return *count = find(&answers, "mig") ? 7 : 0, SUCCESS;
}

/* Fills the indexes from the last one down, so that a caller who stops at the first gap finds no device. */
int nvmlDeviceGetMigDeviceHandleByIndex(Card *card, unsigned index, Card **out) {
    ASK(card);
    unsigned left = 7;
    for (const char *line = answers.text; (line = strstr(line, "\nci.")); line++)
        if (--left == index) {
            unsigned number = digits(line + 4, 10, 3);
            return *out = part(card, number / MAX_CI, number % MAX_CI), SUCCESS;
        }
    return NOT_FOUND;
}

int nvmlDeviceGetGpuInstanceId(Card *device, unsigned *id) { return device->parent ? *id = device->gi, SUCCESS : NOT_SUPPORTED; }
int nvmlDeviceGetComputeInstanceId(Card *device, unsigned *id) { return device->parent ? *id = device->ci, SUCCESS : NOT_SUPPORTED; }

int nvmlDeviceGetAttributes_v2(Card *device, Attributes *out) {
    ASK(device);
    if (!device->parent) return NOT_SUPPORTED;
    out->gi_slices = gi_slices(&answers, device->gi);
    out->ci_slices = word(find_nth(&answers, "ci", device->gi * MAX_CI + device->ci), 0);
    return SUCCESS;
}

int nvmlDeviceGetUUID(Card *card, char *out, unsigned size) {
    ASK(card);
    TRY(string(&answers, "uuid", out, size));
    char key[32];
    snprintf(key, sizeof key, "mig_uuid.%u", word(find_nth(&answers, "ci", card->gi * MAX_CI + card->ci), 1));
    if (card->parent && find(&answers, key)) return string(&answers, key, out, size);
    if (!card->parent || strlen(out) < 40) return SUCCESS;
    memcpy(out, "MIG", 3);
    snprintf(out + 28, size - 28, "%03x%09x", card->gi * MAX_CI + card->ci,
             word(find_nth(&answers, "ci", card->gi * MAX_CI + card->ci), 1));
    return SUCCESS;
}
