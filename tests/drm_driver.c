/* Preloaded in place of the kernel's ioctl. It answers memory queries with the kernel's own structures,
 * so a wrong request number, offset or size on our side shows. Each answer has system memory and two
 * regions of device memory, of $REGION_MIB each; on xe, the render node is refused. */
#define _GNU_SOURCE
#include <errno.h>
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

enum { REGIONS = 3 };

static __u64 region_size(int index) { return (__u64)(index ? atoi(getenv("REGION_MIB")) : 65536) << 20; }

static int is_render_node(int descriptor) {
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, "renderD");
}

static int xe(struct drm_xe_device_query *query) {
    struct drm_xe_query_mem_regions *reply = (void *)(uintptr_t)query->data;
    __u32 size = sizeof *reply + REGIONS * sizeof *reply->mem_regions;
    if (query->extensions || query->reserved[0] || query->reserved[1]) return errno = EINVAL, -1;
    if (query->query != DRM_XE_DEVICE_QUERY_MEM_REGIONS) return errno = EINVAL, -1;
    if (!query->size) return query->size = size, 0;
    if (query->size != size) return errno = EINVAL, -1;
    reply->num_mem_regions = REGIONS;
    for (int i = 0; i < REGIONS; i++)
        reply->mem_regions[i] = (struct drm_xe_mem_region){
            .mem_class = i ? DRM_XE_MEM_REGION_CLASS_VRAM : DRM_XE_MEM_REGION_CLASS_SYSMEM,
            .instance = i, .min_page_size = 4096, .total_size = region_size(i), .used = 1 << 30};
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
            .probed_size = region_size(i), .unallocated_size = 1 << 30};
    return 0;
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
