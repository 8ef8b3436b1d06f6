/* A libcuda whose devices are the /dev/nvidia<N> that a process has, with the host's memory as theirs.
 *
 * It runs no PTX: a launch does in C what the validator's kernel does. A container cannot see the simulator's
 * state, so each card is a line at the end of this library's own file:
 *
 *   card <minor> <PCI address> <1 if it has links> <1 if it computes wrongly>
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS, INVALID_VALUE, NO_DEVICE = 100, INVALID_CONTEXT = 201, INVALID_PTX = 218, NOT_FOUND = 500 };
enum { MAX_CARDS = 128, TAIL_BYTES = 8192 };

typedef struct { char address[24]; int linked, wrong; } Card;

static Card cards[MAX_CARDS], *current;
static int count;

/* The nearest dev folder above the library that has the driver's nodes: a simulated host's, or a container's. */
static const char *dev_folder(const char *library) {
    static char folder[PATH_MAX + 16];
    if (getenv("SIMULATED_DEV")) return getenv("SIMULATED_DEV");
    if (!realpath(library, folder)) return "/dev";
    for (char *slash; (slash = strrchr(folder, '/')); *slash = 0) {
        strcpy(slash, "/dev/nvidiactl");
        if (!access(folder, F_OK)) return slash[strlen("/dev")] = 0, folder;
    }
    return "/dev";
}

int cuInit(unsigned flags) {
    static char tail[TAIL_BYTES + 1];
    Dl_info self;
    FILE *file = dladdr((void *)&count, &self) ? fopen(self.dli_fname, "re") : NULL;
    if (flags || !file) return INVALID_VALUE;
    fseek(file, -TAIL_BYTES, SEEK_END);
    size_t size = fread(tail, 1, TAIL_BYTES, file);
    fclose(file);
    const char *folder = dev_folder(self.dli_fname);
    count = 0;
    for (char *line = tail; count < MAX_CARDS && (line = memmem(line, tail + size - line, "\ncard ", 6)); line++) {
        char node[PATH_MAX + 64], *minor = line + 6, *address = strchr(minor, ' ') + 1, *rest = strchr(address, ' ');
        snprintf(node, sizeof node, "%s/nvidia%.*s", folder, (int)(address - minor - 1), minor);
        if (access(node, F_OK)) continue;
        cards[count] = (Card){"", rest[1] == '1', rest[3] == '1'};
        snprintf(cards[count++].address, sizeof cards->address, "%.*s", (int)(rest - address), address);
    }
    return count ? SUCCESS : NO_DEVICE;
}

int cuGetErrorName(int code, const char **name) {
    return *name = code == NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : "CUDA_ERROR_UNKNOWN", SUCCESS;
}

int cuDeviceGetCount(int *out) { return *out = count, SUCCESS; }
int cuDeviceGet(int *out, int ordinal) { return *out = ordinal, ordinal < count ? SUCCESS : INVALID_VALUE; }
int cuDeviceGetPCIBusId(char *out, int size, int card) { return snprintf(out, size, "%s", cards[card].address), SUCCESS; }
int cuDevicePrimaryCtxRetain(Card **out, int card) { return *out = &cards[card], SUCCESS; }
int cuCtxSetCurrent(Card *card) { return current = card, SUCCESS; }
int cuCtxSynchronize(void) { return current ? SUCCESS : INVALID_CONTEXT; }
int cuMemAlloc_v2(void **out, size_t size) { return *out = calloc(1, size), cuCtxSynchronize(); }
int cuMemcpyHtoD_v2(void *to, const void *from, size_t size) { return memcpy(to, from, size), SUCCESS; }
int cuMemcpyDtoH_v2(void *to, const void *from, size_t size) { return memcpy(to, from, size), SUCCESS; }
int cuDeviceCanAccessPeer(int *able, int one, int other) { return *able = cards[one].linked && cards[other].linked, SUCCESS; }
int cuCtxEnablePeerAccess(Card *peer, unsigned flags) { return peer == current || flags ? INVALID_VALUE : SUCCESS; }

int cuMemcpyPeer(void *to, Card *target, const void *from, Card *source, size_t size) {
    return memcpy(to, from, size), target && source ? SUCCESS : INVALID_CONTEXT;
}

int cuModuleLoadData(const char **module, const char *ptx) { return *module = ptx, strstr(ptx, ".entry") ? SUCCESS : INVALID_PTX; }
int cuModuleGetFunction(const char **kernel, const char *module, const char *name) { return (*kernel = strstr(module, name)) ? SUCCESS : NOT_FOUND; }

int cuLaunchKernel(const char *kernel, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads, unsigned threads_y,
                   unsigned threads_z, unsigned shared, void *stream, uint32_t ***parameters, void *extra) {
    if (!kernel || !current || blocks_y * blocks_z * threads_y * threads_z != 1 || shared || stream || extra) return INVALID_VALUE;
    uint32_t *words = *parameters[0];
    for (uint32_t index = 0; index < blocks * threads; index++) words[index] = words[index] * 3 + index;
    words[0] ^= current->wrong;
    return SUCCESS;
}
