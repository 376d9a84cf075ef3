/* What a vendor's device model defines. Commands and methods return 0 or an errno. */
#pragma once

#include "uverbs.h"

extern const char device_name[];

/* Reads the model's environment variables, when the library is loaded. */
void configure_model(void);
/* Calls write_device_attribute for the model's files, of which device/modalias selects the
 * provider. */
void create_model_sysfs(void);
/* The write() commands that every model implements. */
int create_context(struct ib_uverbs_get_context_resp *out);
int query_port(const struct ib_uverbs_query_port *in, struct ib_uverbs_query_port_resp *out);
/* Runs a write() command, or passes it to run_common_command. */
int run_command(const struct command *command);
/* Runs an ioctl() method. EPROTONOSUPPORT makes libibverbs use write(). */
int run_method(int fd, struct ib_uverbs_ioctl_hdr *request);
/* Implements mmap() on the device node. */
void *map_device_memory(void *address, size_t length, int protection, int fd, off_t offset);
/* Does an active object's pending work, and returns whether there was any. */
bool progress_object(struct object *object);
/* Called just before an object is freed. */
void finalize_object(struct object *object);
