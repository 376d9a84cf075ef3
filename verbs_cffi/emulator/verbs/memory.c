/* Protection domains, memory regions and device memory. */
#include <fcntl.h>
#include <sys/mman.h>

#include "verbs.h"

enum {
    REMOTE_ACCESS = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
    KNOWN_ACCESS = REMOTE_ACCESS | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND |
        IBV_ACCESS_ZERO_BASED | IBV_ACCESS_ON_DEMAND | IBV_ACCESS_HUGETLB,
    OPTIONAL_ACCESS = 0x3ff00000, /* hints, such as relaxed ordering */
};

struct dm {
    struct object object;
    struct ibv_dm verbs;
    int fd;
    char *bytes;
    size_t length;
};

struct mr {
    struct object object;
    struct ibv_mr verbs;
    struct region *region;
    struct dm *dm;
    struct gpu_mapping gpu_mapping;
};

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    if (fail_with_errno(inject_fault("ibv_alloc_pd")))
        return NULL;
    CONTROL_SECTION;
    struct pd *pd = object_create(sizeof *pd, context, NULL);
    if (!pd)
        return NULL;
    pd->verbs = (struct ibv_pd){context, pd->object.handle};
    return &pd->verbs;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
    return object_destroy(&OBJECT_OF(pd, pd)->object);
}

static void release_mr(struct object *object)
{
    struct mr *mr = (struct mr *)object;
    if (mr->region) {
        inbox_invalidate_region(mr->region);
        if (mr->region->file.inode)
            close(mr->region->file.fd);
    }
    if (mr->gpu_mapping.base)
        munmap(mr->gpu_mapping.base, mr->gpu_mapping.size);
    if (mr->dm)
        mr->dm->object.use_count--;
    OBJECT_OF(mr->verbs.pd, pd)->object.use_count--;
}

static int check_request(const struct context *context, const void *address, size_t length,
                         unsigned access)
{
    bool is_remote_writable = access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC);
    if (access & ~(KNOWN_ACCESS | OPTIONAL_ACCESS) ||
        (is_remote_writable && !(access & IBV_ACCESS_LOCAL_WRITE)) || !length ||
        length > UINTPTR_MAX - (uintptr_t)address)
        return EINVAL;
    return access & IBV_ACCESS_ON_DEMAND && !has_feature(context, HAS_ODP) ? EOPNOTSUPP : 0;
}

static struct region *find_free_region(void)
{
    for (struct region *region = self.node->regions; region < self.node->regions + MAX_REGIONS;
         region++)
        if (!region->key)
            return region;
    return NULL;
}

/* Duplicates the backing fd, because the application may close the original. */
static void share_region(struct region *region, const struct backing *backing)
{
    int fd = backing->file.inode ? fcntl(backing->file.fd, F_DUPFD_CLOEXEC, 0) : -1;
    region->is_private = fd < 0;
    region->file = (struct descriptor){fd, fd < 0 ? 0 : backing->file.inode};
    region->file_offset = backing->offset;
    region->application_fd = backing->file.fd;
}

static struct ibv_mr *register_memory(struct ibv_pd *pd, struct dm *dm, void *address,
                                      size_t length, uint64_t iova, unsigned access)
{
    const struct context *context = get_context(pd->context);
    bool discards_data = context->settings.profile->discards_data,
         on_demand = access & IBV_ACCESS_ON_DEMAND;
    struct backing backing = {0};
    int error = inject_fault("ibv_reg_mr") ?: check_request(context, address, length, access);
    if (!error && !discards_data)
        error = inspect_memory(address, length, access & IBV_ACCESS_LOCAL_WRITE, &backing);
    if (error && !(error == EFAULT && on_demand))
        return fail_with_null(error);
    CONTROL_SECTION;
    struct mr *mr = object_create(sizeof *mr, pd->context, release_mr);
    if (!mr)
        return NULL;
    mr->verbs =
        (struct ibv_mr){pd->context, pd, dm ? NULL : address, length, mr->object.handle, 0, 0};
    OBJECT_OF(pd, pd)->object.use_count++;
    if ((mr->dm = dm))
        dm->object.use_count++;
    size_t pinned_bytes = on_demand || dm ? 0 : (uintptr_t)address % getpagesize() + length;
    if (object_pin_memory(&mr->object, pinned_bytes) || !(mr->region = find_free_region()))
        return object_fail(&mr->object, ENOMEM);

    struct region *region = mr->region;
    *region = (struct region){
        .pd = pd->handle, .access = access, .length = length, .host_address = address};
    region->iova = access & IBV_ACCESS_ZERO_BASED ? 0 : iova;
    if (!discards_data)
        share_region(region, &backing);
    uint32_t tag = 1 + mr->object.handle % (UINT32_MAX / MAX_REGIONS);
    region->key = mr->verbs.lkey = mr->verbs.rkey =
        tag * MAX_REGIONS + (region - self.node->regions);
    if (region->is_private && access & REMOTE_ACCESS)
        progress_start();
    return &mr->verbs;
}

struct ibv_mr *register_gpu_memory(struct ibv_pd *pd, const struct gpu_range *range, uint64_t iova,
                                   unsigned access)
{
    struct gpu_mapping mapping;
    if (fail_with_errno(map_gpu_range(range, &mapping)))
        return NULL;
    struct ibv_mr *mr = register_memory(pd, NULL, mapping.data, range->length, iova, access);
    if (!mr) {
        munmap(mapping.base, mapping.size);
        return NULL;
    }
    OBJECT_OF(mr, mr)->gpu_mapping = mapping;
    mr->addr = (void *)(uintptr_t)range->start;
    return mr;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
                                unsigned int access)
{
    if (((uintptr_t)address ^ iova) % getpagesize())
        return fail_with_null(EINVAL);
    struct ibv_mr *mr = register_memory(pd, NULL, address, length, iova, access);
    if (mr || errno != EFAULT)
        return mr;
    /* As in the kernel, memory that cannot be pinned is offered to the peer-memory client. */
    struct gpu_range range = {.start = (uintptr_t)address, .length = length};
    return register_gpu_memory(pd, &range, iova, access);
}

struct ibv_mr *(ibv_reg_mr_iova)(struct ibv_pd * pd, void *address, size_t length, uint64_t iova,
                                 int access)
{
    return ibv_reg_mr_iova2(pd, address, length, iova, access);
}

struct ibv_mr *(ibv_reg_mr)(struct ibv_pd * pd, void *address, size_t length, int access)
{
    return ibv_reg_mr_iova2(pd, address, length, (uintptr_t)address, access);
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    return object_destroy(&OBJECT_OF(mr, mr)->object);
}

/* There are no page tables to populate, so a prefetch is only validated. */
static int advise_mr(struct ibv_pd *pd, enum ibv_advise_mr_advice advice, uint32_t flags,
                     struct ibv_sge *ranges, uint32_t count)
{
    bool for_writing = advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
    uint32_t access = IBV_ACCESS_ON_DEMAND | (for_writing ? IBV_ACCESS_LOCAL_WRITE : 0);
    if (!has_feature(get_context(pd->context), HAS_ODP))
        return EOPNOTSUPP;
    if (flags & ~IBV_ADVISE_MR_FLAG_FLUSH)
        return EINVAL;
    for (uint32_t i = 0; i < count; i++)
        if (!find_region(self.node, pd->handle, &ranges[i], access))
            return EFAULT;
    return inject_fault("ibv_advise_mr");
}

static char *get_dm_range(struct ibv_dm *verbs, uint64_t offset, size_t length)
{
    struct dm *dm = OBJECT_OF(verbs, dm);
    return offset <= dm->length && length <= dm->length - offset ? dm->bytes + offset : NULL;
}

/* As on NVIDIA NICs, a write's offset and length and a read's offset must be multiples of 4. */
static int memcpy_to_dm(struct ibv_dm *dm, uint64_t offset, const void *source, size_t length)
{
    char *bytes = get_dm_range(dm, offset, length);
    if (!bytes || (offset | length) % 4)
        return bytes ? EINVAL : EFAULT;
    memcpy(bytes, source, length);
    return 0;
}

static int memcpy_from_dm(void *destination, struct ibv_dm *dm, uint64_t offset, size_t length)
{
    const char *bytes = get_dm_range(dm, offset, length);
    if (!bytes || offset % 4)
        return bytes ? EINVAL : EFAULT;
    memcpy(destination, bytes, length);
    return 0;
}

static void release_dm(struct object *object)
{
    struct dm *dm = (struct dm *)object;
    if (dm->length)
        munmap(dm->bytes, dm->length);
    if (dm->fd >= 0)
        close(dm->fd);
    object->context->device_memory_used -= dm->length;
}

static struct ibv_dm *alloc_dm(struct ibv_context *verbs, struct ibv_alloc_dm_attr *attr)
{
    if (fail_with_errno(inject_fault("ibv_alloc_dm")))
        return NULL;
    CONTROL_SECTION;
    struct context *context = get_context(verbs);
    size_t capacity = context->settings.profile->device_memory;
    if (!capacity || !attr->length || attr->length > capacity - context->device_memory_used)
        return fail_with_null(!capacity ? EOPNOTSUPP : attr->length ? ENOMEM : EINVAL);
    struct dm *dm = object_create(sizeof *dm, verbs, release_dm);
    if (!dm)
        return NULL;
    if ((dm->fd = memfd_create("emu0-device-memory", MFD_CLOEXEC)) < 0 ||
        ftruncate(dm->fd, attr->length) ||
        (dm->bytes = mmap(NULL, attr->length, PROT_READ | PROT_WRITE, MAP_SHARED, dm->fd, 0)) ==
            MAP_FAILED)
        return object_fail(&dm->object, errno);
    context->device_memory_used += dm->length = attr->length;
    dm->verbs = (struct ibv_dm){
        .context = verbs, .memcpy_to_dm = memcpy_to_dm, .memcpy_from_dm = memcpy_from_dm};
    return &dm->verbs;
}

static int free_dm(struct ibv_dm *dm)
{
    return object_destroy(&OBJECT_OF(dm, dm)->object);
}

static struct ibv_mr *reg_dm_mr(struct ibv_pd *pd, struct ibv_dm *dm, uint64_t offset,
                                size_t length, unsigned int access)
{
    char *bytes = get_dm_range(dm, offset, length);
    if (!bytes || !(access & IBV_ACCESS_ZERO_BASED))
        return fail_with_null(EINVAL);
    return register_memory(pd, OBJECT_OF(dm, dm), bytes, length, 0, access);
}

void install_memory_ops(struct verbs_context *verbs)
{
    verbs->advise_mr = advise_mr;
    verbs->alloc_dm = alloc_dm;
    verbs->free_dm = free_dm;
    verbs->reg_dm_mr = reg_dm_mr;
}
