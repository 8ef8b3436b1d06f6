/* A libibverbs with one NIC, which maps a GPU's memory if $PEERMEM is set. */
#include <errno.h>
#include <stdlib.h>

static int nic;
static void *nics[] = {&nic};

void **ibv_get_device_list(int *count) { return *count = 1, nics; }
const char *ibv_get_device_name(void *device) { return device == &nic ? "mlx5_0" : NULL; }
void *ibv_open_device(void *device) { return device; }
void *ibv_alloc_pd(void *context) { return context; }
int ibv_dereg_mr(void *region) { return region != &nic; }

void *ibv_reg_mr(void *domain, void *memory, size_t size, int access) {
    return errno = EFAULT, getenv("PEERMEM") && memory && size && access ? domain : NULL;
}
