/* A libnvidia-ml that answers from files, so that its state outlives any process.
 *
 * The files are .simulator/nvml/system and .simulator/nvml/<PCI address>, in the nearest folder above
 * the library that has them. Each line is key=value, and every call reads them anew. A key that is
 * absent means "not supported", and a key with a function's name is the code that it must return, or "hang".
 *
 * This file has the types and the shared state. It includes the calls, so that all are compiled as one unit.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <math.h>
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
typedef struct { FabricInfoV2 v2; unsigned char summary; } FabricInfoV3;
typedef struct { unsigned version, channel_pending, tpc_pending; } RepairStatus;
typedef struct { unsigned version; unsigned long long counts[11]; unsigned threshold_exceeded; } SramStatus;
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

#include "nvml_answers.c"

#include "nvml_system.c"
#include "nvml_devices.c"
#include "nvml_sensors.c"
#include "nvml_nvlink.c"
#include "nvml_events.c"
#include "nvml_mig.c"
#include "nvml_gpm.c"
