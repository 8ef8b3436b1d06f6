/* GPM: activity counters, which a caller turns into means by comparing two samples.
 *
 *   gpm=1                   the GPU has GPM
 *   gpm.N                   metric N of the GPU. The first is "utilization" and PCIe's are "pcie.N", unless given
 *   instance.S.gpm.N        metric N of the GPU instance that starts at slice S; the default is 0
 *   gpm_resets              changing this number starts the counters again
 *
 * A value may have decimals, or be "nan". A comparison gives the values at its second sample. NVIDIA does not
 * say what it gives for samples that are too close or from before and after a reset, so here that is nonsense
 * with no error. With "count_gpm_samples" among the system's answers, SETTINGS/gpm_samples has the number in use.
 */

enum { GPM_VERSION = 1, GPM_METRICS = 62, GPM_MAX_METRICS = 333, GPM_GRAPHICS = 1, GPM_PCIE_TX = 20, GPM_PCIE_RX = 21 };
enum { GPM_REFRESH_NANOSECONDS = 100000000, GPM_SAMPLE_IN_USE = 0x47504d };

typedef struct {
    unsigned state, resets, serial;
    const Card *source;
    long long nanoseconds;
    char known[GPM_METRICS];
    double values[GPM_METRICS];
} GpmSample;
typedef struct { unsigned id, code; double value; char *short_name, *long_name, *unit; } GpmMetric;
typedef struct { unsigned version, count; GpmSample *first, *second; GpmMetric metrics[GPM_MAX_METRICS]; } GpmRequest;
typedef struct { unsigned version, is_supported; } GpmSupport;

static int count_gpm_samples(const Answers *answers, int change) {
    static int count;
    char path[PATH_MAX + 64];
    int now = __atomic_add_fetch(&count, change, __ATOMIC_SEQ_CST);
    snprintf(path, sizeof path, "%s/" SETTINGS "/gpm_samples", folder);
    FILE *file = find(answers, "count_gpm_samples") ? fopen(path, "we") : NULL;
    if (file) fprintf(file, "%d\n", now), fclose(file);
    return SUCCESS;
}

int nvmlGpmQueryDeviceSupport(Card *card, GpmSupport *support) {
    ASK(card);
    if (support->version != GPM_VERSION) return VERSION_MISMATCH;
    return support->is_supported = digits(find(&answers, "gpm"), 10, 1), SUCCESS;
}

int nvmlGpmSampleAlloc(GpmSample **out) {
    ASK(NULL);
    if (!out) return INVALID_ARGUMENT;
    if (!(*out = calloc(1, sizeof **out))) return 20;
    (*out)->state = GPM_SAMPLE_IN_USE;
    return count_gpm_samples(&answers, 1);
}

/* The memory is kept, so that a later use of the sample is refused and does not pass by chance. */
int nvmlGpmSampleFree(GpmSample *sample) {
    ASK(NULL);
    if (!sample || sample->state != GPM_SAMPLE_IN_USE) return INVALID_ARGUMENT;
    sample->state = 0;
    return count_gpm_samples(&answers, -1);
}

/* Stores the values of the keys that begin with `prefix` and end in a metric's number. */
static void read_metrics(const Answers *answers, const char *prefix, GpmSample *sample) {
    for (const char *line = answers->text; (line = strstr(line, prefix)); line++) {
        unsigned id = digits(line + strlen(prefix), 10, 3);
        if (id < GPM_METRICS) sample->known[id] = 1, sample->values[id] = atof(strchr(line, '=') + 1);
    }
}

static int take_sample(const Answers *answers, const Card *source, GpmSample *sample) {
    struct timespec now;
    if (!sample || sample->state != GPM_SAMPLE_IN_USE) return INVALID_ARGUMENT;
    if (!digits(find(answers, "gpm"), 10, 1)) return NOT_SUPPORTED;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *sample = (GpmSample){GPM_SAMPLE_IN_USE, digits(find(answers, "gpm_resets"), 10, 9), .source = source};
    sample->nanoseconds = now.tv_sec * 1000000000LL + now.tv_nsec;
    const char *busy = find(answers, "utilization");
    if (busy) sample->known[GPM_GRAPHICS] = 1, sample->values[GPM_GRAPHICS] = digits(busy, 10, 3);
    for (unsigned id = GPM_PCIE_TX; id <= GPM_PCIE_RX; id++) {
        const char *kilobytes = find_nth(answers, "pcie", id - GPM_PCIE_TX);
        if (kilobytes) sample->known[id] = 1, sample->values[id] = digits(kilobytes, 10, 10) / 1024.0;
    }
    read_metrics(answers, "\ngpm.", sample);
    return SUCCESS;
}

int nvmlGpmSampleGet(Card *card, GpmSample *sample) {
    ASK(card);
    return take_sample(&answers, card, sample);
}

int nvmlGpmMigSampleGet(Card *card, unsigned gi, GpmSample *sample) {
    ASK(card);
    char prefix[32];
    const char *instance = gi < MAX_GI && !card->parent ? find_nth(&answers, "gi", gi) : NULL, *compute = NULL;
    if (!instance) return INVALID_ARGUMENT;
    for (unsigned ci = 0; ci < MAX_CI && !compute; ci++) compute = find_nth(&answers, "ci", gi * MAX_CI + ci);
    if (!compute) return NOT_SUPPORTED; /* An instance's counters are the sums of its compute instances'. */
    TRY(take_sample(&answers, part(card, gi, 0), sample));
    sample->serial = word(compute, 1);
    memset(sample->values, 0, sizeof sample->values);
    snprintf(prefix, sizeof prefix, "\ninstance.%u.gpm.", word(instance, 1));
    read_metrics(&answers, prefix, sample);
    return SUCCESS;
}

int nvmlGpmMetricsGet(GpmRequest *request) {
    if (!sessions) return UNINITIALIZED;
    if (request->version != GPM_VERSION) return VERSION_MISMATCH;
    const GpmSample *first = request->first, *second = request->second;
    if (!request->count || request->count > GPM_MAX_METRICS || !first || !second) return INVALID_ARGUMENT;
    if (first->state != GPM_SAMPLE_IN_USE || second->state != GPM_SAMPLE_IN_USE) return INVALID_ARGUMENT;
    if (!first->source || first->source != second->source) return INVALID_ARGUMENT;
    int too_close = second->nanoseconds - first->nanoseconds <= GPM_REFRESH_NANOSECONDS;
    int was_reset = first->resets != second->resets || first->serial != second->serial;
    for (GpmMetric *metric = request->metrics; metric < request->metrics + request->count; metric++) {
        metric->code = metric->id < GPM_METRICS && second->known[metric->id] ? SUCCESS : NOT_SUPPORTED;
        if (!metric->code) metric->value = too_close ? NAN : was_reset ? 1e12 : second->values[metric->id];
    }
    return SUCCESS;
}
