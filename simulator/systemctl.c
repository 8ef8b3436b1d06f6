/* A stand-in for systemctl, which knows only "reboot". It runs with the simulated host as its root, where there
 * is no C library to load. It leaves a request for the simulated kernel, and never reboots the real machine. */
#include <stdio.h>
#include <string.h>

int main(int count, char **arguments) {
    if (strcmp(arguments[count - 1], "reboot")) return fputs("The simulated systemctl can only reboot.\n", stderr), 2;
    FILE *request = fopen("/sys/kernel/simulated/systemctl.request", "w");
    if (!request) return perror("The simulated systemctl cannot write its request"), 1;
    fputs("systemctl reboot\n", request);
    return fclose(request) ? 1 : 0;
}
