/* The calls that deliver Xids. "xid.N" is a GPU's Nth Xid, and a set gets those that come after it registered.
 *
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
