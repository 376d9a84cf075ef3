/* Finds and reopens the file descriptors of any process through /proc. */
#include <dirent.h>
#include <stdio.h>
#include <sys/stat.h>

#include "ipc.h"

struct descriptor make_descriptor(int fd)
{
    struct stat status;
    return (struct descriptor){fd, fstat(fd, &status) ? 0 : status.st_ino};
}

uint64_t get_fd_inode(pid_t pid, int fd, char path[PATH_BYTES])
{
    struct stat status;
    snprintf(path, PATH_BYTES, "/proc/%d/fd/%d", pid, fd);
    return stat(path, &status) ? 0 : status.st_ino;
}

bool is_descriptor_open(pid_t pid, struct descriptor descriptor)
{
    char path[PATH_BYTES];
    return get_fd_inode(pid, descriptor.fd, path) == descriptor.inode;
}

int reopen_descriptor(pid_t pid, struct descriptor descriptor, int flags)
{
    char path[PATH_BYTES];
    if (!descriptor.inode || get_fd_inode(pid, descriptor.fd, path) != descriptor.inode)
        return -1;
    return open(path, flags | O_CLOEXEC);
}

int find_descriptor(pid_t pid, bool (*matches)(const char *path, const void *),
                    const void *expected)
{
    char path[300];
    snprintf(path, sizeof path, "/proc/%d/fd", pid);
    DIR *fd_directory = opendir(path);
    if (!fd_directory)
        return -1;
    int fd = -1;
    for (struct dirent *entry; fd < 0 && (entry = readdir(fd_directory));) {
        snprintf(path, sizeof path, "/proc/%d/fd/%s", pid, entry->d_name);
        if (matches(path, expected))
            fd = atoi(entry->d_name);
    }
    closedir(fd_directory);
    return fd;
}
