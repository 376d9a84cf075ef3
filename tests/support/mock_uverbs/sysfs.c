/* The sysfs tree from which libibverbs lists the device. */
#include "model.h"

#include <limits.h>
#include <sys/stat.h>

static void write_sysfs_file(const char *name, const char *text)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/class/%s", state_directory, name);
    for (char *slash = path + strlen(state_directory); (slash = strchr(slash + 1, '/'));
         *slash = '/') {
        *slash = 0;
        mkdir(path, 0700);
    }
    FILE *file = fopen(path, "we");
    if (file) {
        fprintf(file, "%s\n", text);
        fclose(file);
    }
}

void write_device_attribute(const char *name, const char *text)
{
    char path[NAME_MAX];
    snprintf(path, sizeof path, "infiniband/%s/%s", device_name, name);
    write_sysfs_file(path, text);
}

void create_sysfs(void)
{
    write_sysfs_file("infiniband_verbs/abi_version", "6");
    write_sysfs_file("infiniband_verbs/uverbs0/abi_version", "1");
    write_sysfs_file("infiniband_verbs/uverbs0/ibdev", device_name);
    write_sysfs_file("infiniband_verbs/uverbs0/dev", "1:3"); /* /dev/null */
    write_device_attribute("node_guid", "0200:0000:0000:0001");
    write_device_attribute("board_id", "mock");
    write_device_attribute("ports/1/pkeys/0", "0xffff");
    create_model_sysfs();
}
