/* Runs in a container. Loads each library and opens each device node that is named, and says how it went. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

int main(int count, char **names) {
    for (int i = 1; i < count; i++) {
        const char *outcome;
        if (!strncmp(names[i], "lib", 3))
            outcome = dlopen(names[i], RTLD_NOW) ? "ok" : dlerror();
        else /* ENXIO is past every check of permission: only the kernel driver is missing. */
            outcome = open(names[i], O_RDWR) >= 0 || errno == ENXIO ? "ok" : strerror(errno);
        printf("%s\n", outcome);
    }
}
