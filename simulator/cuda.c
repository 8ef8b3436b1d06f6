/* A libcuda that can be loaded and says, truthfully, that there is no device to compute on. */

enum { CUDA_ERROR_NO_DEVICE = 100 };

int cuInit(unsigned flags) {
    (void)flags;
    return CUDA_ERROR_NO_DEVICE;
}
