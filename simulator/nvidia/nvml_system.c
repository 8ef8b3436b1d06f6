/* Starting and stopping the library, and its calls about the driver as a whole. */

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
