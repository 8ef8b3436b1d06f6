/* Preloaded beside drm_driver.c. No driver is behind a simulated render node, so opening one that is there
 * gives /dev/null. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int descriptor = syscall(SYS_openat, AT_FDCWD, path, flags, va_arg(rest, int));
    va_end(rest);
    if (descriptor < 0 && (errno == ENXIO || errno == ENODEV) && strstr(path, "renderD"))
        return syscall(SYS_openat, AT_FDCWD, "/dev/null", flags);
    return descriptor;
}
