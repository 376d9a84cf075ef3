/* The number and the properties of the GPUs. The variables are read at each call. */
#include <stdio.h>
#include <string.h>

#include "gpu.h"

int count_gpus(void)
{
    int count = atoi(getenv("EMU0_GPUS") ?: "0");
    return count < 0 ? 0 : count > MAX_GPUS ? MAX_GPUS : count;
}

bool has_quirk(const char *name)
{
    return strstr(getenv("EMU0_GPU_QUIRKS") ?: "", name);
}

static unsigned check_device(int device)
{
    return device >= 0 && device < count_gpus() ? 0 : INVALID_DEVICE;
}

unsigned get_device(int *device, int index)
{
    *device = index;
    return check_device(index);
}

unsigned get_device_name(char *name, int length, int device)
{
    snprintf(name, length, "emulated GPU");
    return check_device(device);
}

/* In upper case, as CUDA's is, and in a domain that no host is likely to have. */
unsigned get_bus_id(char *bus_id, int length, int device)
{
    snprintf(bus_id, length, "EEEE:%02X:00.0", device + 1);
    return check_device(device);
}
