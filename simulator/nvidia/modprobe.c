/* A modprobe that asks the simulated kernel. It is static, because it runs in a chroot with no libc. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define ASKED "/sys/kernel/simulated/modprobe"

int main(int count, char **arguments) {
    FILE *answer = fopen(ASKED ".answer", "w+"), *request = fopen(ASKED ".request", "w");
    if (count != 2 || !answer || !request) return puts("modprobe: this is not a simulated host's root"), 2;
    fprintf(request, "modprobe %s\n", arguments[1]), fclose(request);
    char line[256];
    while (!fgets(line, sizeof line, answer)) clearerr(answer), usleep(10000);
    return strcmp(line, "ok\n") ? fputs(line, stderr), 1 : 0;
}
