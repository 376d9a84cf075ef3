/* Looks up the permissions and the backing file of a range of this process's memory. */
#include <inttypes.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include "verbs.h"

enum { READABLE = 1, WRITABLE = 2, SHARED = 8 };

/* The kernel's struct procmap_query, which older headers lack. */
struct vma {
    uint64_t size, query_flags, query_address;
    uint64_t start, end, flags, page_size, offset, inode;
    uint32_t major, minor, name_size, build_id_size;
    uint64_t name, build_id;
};
#define QUERY_VMA _IOWR('f', 17, struct vma)

/* Before Linux 6.11, /proc/self/maps must be parsed as text, which is about 100 times slower. */
static bool parse_vma(FILE *maps, uintptr_t address, struct vma *vma)
{
    char permissions[5];
    while (fscanf(maps, "%" SCNx64 "-%" SCNx64 " %4s %" SCNx64 " %x:%x %" SCNu64 "%*[^\n]",
                  &vma->start, &vma->end, permissions, &vma->offset, &vma->major, &vma->minor,
                  &vma->inode) == 7)
        if (vma->end > address) {
            vma->flags = (permissions[0] == 'r') * READABLE | (permissions[1] == 'w') * WRITABLE |
                         (permissions[3] == 's') * SHARED;
            return vma->start <= address;
        }
    return false;
}

/* Successive calls must pass increasing addresses. */
static bool find_vma(FILE *maps, uintptr_t address, struct vma *vma)
{
    *vma = (struct vma){.size = sizeof *vma, .query_address = address};
    return !ioctl(fileno(maps), QUERY_VMA, vma) ||
           (errno != ENOENT && parse_vma(maps, address, vma));
}

static bool is_backing_memfd(const char *path, const void *expected)
{
    const struct vma *vma = expected;
    char target[sizeof "/memfd:"] = "";
    struct stat file;
    return readlink(path, target, sizeof target - 1) > 0 && !strcmp(target, "/memfd:") &&
           !stat(path, &file) && file.st_ino == vma->inode &&
           file.st_dev == makedev(vma->major, vma->minor);
}

static void find_memfd(const struct vma *vma, uintptr_t start, struct backing *backing)
{
    bool shareable = vma->flags == (READABLE | WRITABLE | SHARED);
    int fd = shareable ? find_descriptor(self.pid, is_backing_memfd, vma) : -1;
    if (fd >= 0)
        *backing = (struct backing){{fd, vma->inode}, vma->offset + (start - vma->start)};
}

/* Returns EFAULT where pinning would: for unmapped pages or insufficient permissions. */
int inspect_memory(const void *address, size_t length, bool writable, struct backing *backing)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return errno;
    uintptr_t start = (uintptr_t)address, end = start + length, checked_end = start;
    uint64_t required_flags = READABLE | writable * WRITABLE;
    struct vma vma;
    while (checked_end < end && find_vma(maps, checked_end, &vma) &&
           (vma.flags & required_flags) == required_flags) {
        if (checked_end == start && vma.end >= end)
            find_memfd(&vma, start, backing);
        checked_end = vma.end;
    }
    fclose(maps);
    return checked_end < end ? EFAULT : 0;
}
