/*
 * Emulated GPUs behind the entry points of libcuda, libamdhip64 and libhsa-runtime64. They are a
 * library of their own, so only a process that uses GPU memory loads them. docs/emulator.md
 * describes the EMU0_GPU* variables.
 */
#pragma once

#include <stdbool.h>
#include <stdlib.h>

#include "../api.h"

/* Checks a definition against the type in api.h. */
#define DECLARE_ENTRY_POINT(name) __attribute__((visibility("default"))) vc_##name name

enum { MAX_GPUS = 16 };

/* The statuses of these functions, which have the same values in CUDA and HIP. */
enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101 };

/* devices.c */
int count_gpus(void);
bool has_quirk(const char *name);
unsigned get_device(int *device, int index);
unsigned get_device_name(char *name, int length, int device);
unsigned get_bus_id(char *bus_id, int length, int device);

/* memory.c. A call fails unless the range is within one allocation of `device`. */
unsigned allocate_memory(int device, size_t length, uint64_t *address);
unsigned free_memory(int device, uint64_t address);
unsigned check_address(int device, uint64_t address);
unsigned copy_from_host(int device, uint64_t address, const void *source, size_t length);
unsigned copy_to_host(int device, void *destination, uint64_t address, size_t length);
void complete_copies(int device);
void flush_writes(int device);
/* With `offset`, exports the whole allocation of any device and stores the offset of `address`. */
unsigned export_dmabuf(int device, uint64_t address, size_t length, bool is_pcie_mapping, int *fd,
                       uint64_t *offset);
