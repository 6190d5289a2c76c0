/* The calls of NVIDIA's driver that list GPUs. Card N is visible if CUDA_VISIBLE_DEVICES has N. */
#include <stdlib.h>
#include <string.h>

static const char *cards(void) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    return visible ? visible : "";
}

int cuInit(unsigned flags) { return *cards() ? 0 : 100; }

int cuDeviceGetCount(int *count) {
    *count = (strlen(cards()) + 1) / 2;
    return 0;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return 0;
}

int cuDeviceGetUuid_v2(char *uuid, int device) {
    memset(uuid, 0, 16);
    uuid[15] = cards()[2 * device] - '0';
    return 0;
}
