/* Preloaded in place of the kernel's ioctl. It answers memory queries with the kernel's own structures,
 * so a wrong request number, offset or size on our side shows. Each answer has system memory and two
 * regions of device memory, of $REGION_MIB each, or none if that is 0. $USED_MIB of each is in use; without
 * that variable, it answers as to a process with no CAP_PERFMON. On xe, the render node is refused.
 *
 * It also stands in for xe's PMU, whose compute engine on GT 0 is busy for $BUSY_PERCENT of the time. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <drm/i915_drm.h>
#include <drm/xe_drm.h>
#include <linux/perf_event.h>

#define REGIONS (atoi(getenv("REGION_MIB")) ? 3 : 1)

enum { PMU_TYPE = 23, PMU_CPU = 3, ACTIVE_TICKS = 2, TOTAL_TICKS = 3, ENGINES = 3 };

static const struct drm_xe_engine_class_instance engines[ENGINES] = {
    {DRM_XE_ENGINE_CLASS_RENDER, 0, 0}, {DRM_XE_ENGINE_CLASS_COMPUTE, 1, 0}, {DRM_XE_ENGINE_CLASS_VIDEO_DECODE, 0, 1}};

static __u64 used(int index) { return index && getenv("USED_MIB") ? (__u64)atoi(getenv("USED_MIB")) << 20 : 0; }

static __u64 region_size(int index) { return (__u64)(index ? atoi(getenv("REGION_MIB")) : 65536) << 20; }

static int is_render_node(int descriptor) {
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, "renderD");
}

static int xe_engines(struct drm_xe_device_query *query) {
    struct drm_xe_query_engines *reply = (void *)(uintptr_t)query->data;
    __u32 size = sizeof *reply + ENGINES * sizeof *reply->engines;
    if (!query->size) return query->size = size, 0;
    if (query->size != size) return errno = EINVAL, -1;
    reply->num_engines = ENGINES;
    for (int i = 0; i < ENGINES; i++) reply->engines[i].instance = engines[i];
    return 0;
}

static int xe(struct drm_xe_device_query *query) {
    struct drm_xe_query_mem_regions *reply = (void *)(uintptr_t)query->data;
    __u32 size = sizeof *reply + REGIONS * sizeof *reply->mem_regions;
    if (query->extensions || query->reserved[0] || query->reserved[1]) return errno = EINVAL, -1;
    if (query->query == DRM_XE_DEVICE_QUERY_ENGINES) return xe_engines(query);
    if (query->query != DRM_XE_DEVICE_QUERY_MEM_REGIONS) return errno = EINVAL, -1;
    if (!query->size) return query->size = size, 0;
    if (query->size != size) return errno = EINVAL, -1;
    reply->num_mem_regions = REGIONS;
    for (int i = 0; i < REGIONS; i++)
        reply->mem_regions[i] = (struct drm_xe_mem_region){
            .mem_class = i ? DRM_XE_MEM_REGION_CLASS_VRAM : DRM_XE_MEM_REGION_CLASS_SYSMEM,
            .instance = i, .min_page_size = 4096, .total_size = region_size(i), .used = used(i)};
    return 0;
}

static int i915(struct drm_i915_query *query) {
    struct drm_i915_query_item *item = (void *)(uintptr_t)query->items_ptr;
    struct drm_i915_query_memory_regions *reply = (void *)(uintptr_t)item->data_ptr;
    __s32 size = sizeof *reply + REGIONS * sizeof *reply->regions;
    if (query->num_items != 1 || query->flags) return errno = EINVAL, -1;
    if (item->query_id != DRM_I915_QUERY_MEMORY_REGIONS || item->flags) return item->length = -EINVAL, 0;
    if (!item->length) return item->length = size, 0;
    if (item->length < size || reply->num_regions) return item->length = -EINVAL, 0;
    reply->num_regions = REGIONS;
    for (int i = 0; i < REGIONS; i++)
        reply->regions[i] = (struct drm_i915_memory_region_info){
            .region = {i ? I915_MEMORY_CLASS_DEVICE : I915_MEMORY_CLASS_SYSTEM, i},
            .probed_size = region_size(i), .unallocated_size = region_size(i) - used(i)};
    return 0;
}

/* The event is a pipe that holds two readings. An event on GT 1 aborts, since it would wake an idle GT. */
static long open_event(const struct perf_event_attr *attr, int pid, int cpu, int group, unsigned long flags) {
    if (!getenv("BUSY_PERCENT")) return errno = EACCES, -1;
    if (attr->type != PMU_TYPE || attr->size != PERF_ATTR_SIZE_VER0 || attr->sample_period || attr->read_format ||
        attr->disabled || pid != -1 || cpu != PMU_CPU || group != -1 || flags != PERF_FLAG_FD_CLOEXEC)
        return errno = EINVAL, -1;
    if (attr->config >> 60) abort();
    __u64 event = attr->config & 0xfff, engine = attr->config >> 12, counts[2] = {7, 7};
    int is_compute = engine == (DRM_XE_ENGINE_CLASS_COMPUTE << 8 | 1), ends[2];
    if (!is_compute && engine != DRM_XE_ENGINE_CLASS_RENDER << 8) return errno = ENOENT, -1;
    if (event == TOTAL_TICKS) counts[1] += 100;
    if (event == ACTIVE_TICKS && is_compute) counts[1] += atoi(getenv("BUSY_PERCENT"));
    if (pipe2(ends, O_CLOEXEC) || write(ends[1], counts, sizeof counts) < 0) return -1;
    close(ends[1]);
    return ends[0];
}

long syscall(long number, ...) {
    long a[6];
    va_list rest;
    va_start(rest, number);
    for (int i = 0; i < 6; i++) a[i] = va_arg(rest, long);
    va_end(rest);
    if (number == SYS_perf_event_open) return open_event((void *)a[0], a[1], a[2], a[3], a[4]);
    long (*real)(long, ...) = dlsym(RTLD_NEXT, "syscall");
    return real(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}

int ioctl(int descriptor, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    if (request == DRM_IOCTL_XE_DEVICE_QUERY) return is_render_node(descriptor) ? (errno = EACCES, -1) : xe(argument);
    if (request == DRM_IOCTL_I915_QUERY) return i915(argument);
    return syscall(SYS_ioctl, descriptor, request, argument);
}
