/* Memory regions, and access to another process's memory. */
#include "uverbs.h"

#include <sys/mman.h>

#include "verbs_cffi/emulator/core/gpu_peer.h"

bool read_memory(const struct process *process, uint64_t address, void *destination, size_t length)
{
    if (is_self(process)) {
        memcpy(destination, POINTER(address), length);
        return true;
    }
    struct iovec local = {destination, length}, remote = {POINTER(address), length};
    return process_vm_readv(process->pid, &local, 1, &remote, 1, 0) == (ssize_t)length;
}

/* Stores the last byte last, because that is the one which a reader polls. */
bool write_in_order(const struct process *process, uint64_t address, const struct iovec *source,
                    size_t count, size_t length)
{
    struct iovec destination[] = {{POINTER(address), length - 1},
                                  {POINTER(address + length - 1), 1}};
    return !length ||
           process_vm_writev(process->pid, source, count, destination, 2, 0) == (ssize_t)length;
}

bool is_alive(const struct process *process)
{
    uint64_t token;
    return read_memory(process, process->token_address, &token, sizeof token) &&
           token == process->token;
}

bool translate_address(uint32_t key, uint32_t pd, uint32_t access, uint64_t iova, uint64_t length,
                       struct iovec *range)
{
    const struct object *object = find_object(key >> 8, MR);
    const struct mr *mr = object ? &object->mr : NULL;
    if (!mr || mr->key != key || mr->pd != pd || (mr->access & access) != access ||
        iova < mr->iova || length > mr->length || iova - mr->iova > mr->length - length)
        return false;
    *range = (struct iovec){POINTER(mr->address + (iova - mr->iova)), length};
    return true;
}

int create_mr(int fd, struct mr mr, uint32_t dm, struct ib_uverbs_reg_mr_resp *out)
{
    if (!find_owned(fd, mr.pd, PD) || !mr.length)
        return REFUSE(EINVAL, "MR without a PD or a length");
    if (mr.access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) &&
        !(mr.access & IBV_ACCESS_LOCAL_WRITE))
        return REFUSE(EINVAL, "MR with remote write or atomic access but no local write");
    struct object *object = create_object(fd, MR, (uint32_t[MAX_PARENTS]){mr.pd, dm});
    if (!object)
        return ENOMEM;
    mr.key = object->handle << 8 | (shared_state->allocation_count & 0xff);
    object->mr = mr;
    *out = (struct ib_uverbs_reg_mr_resp){object->handle, mr.key, mr.key};
    return 0;
}

/* The mapping lasts until the process exits. */
static int map_gpu_memory(struct gpu_range range, struct mr *mr)
{
    struct gpu_mapping mapping = {};
    range.length = mr->length;
    int error = map_gpu_range(&range, &mapping);
    mr->address = (uintptr_t)mapping.data;
    return error;
}

int register_memory(int fd, const struct ib_uverbs_reg_mr *in, struct ib_uverbs_reg_mr_resp *out)
{
    uint64_t offset = in->start % PAGE_BYTES;
    if (offset != in->hca_va % PAGE_BYTES)
        return REFUSE(EINVAL, "MR whose address and iova differ within a page");
    int advice =
        in->access_flags & IBV_ACCESS_LOCAL_WRITE ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
    struct mr mr = {in->pd_handle, 0, in->access_flags, in->hca_va, in->start, in->length};
    if (!(in->access_flags & IBV_ACCESS_ON_DEMAND) &&
        madvise(POINTER(in->start - offset), offset + in->length, advice) &&
        map_gpu_memory((struct gpu_range){.start = in->start}, &mr))
        return REFUSE(EFAULT, "MR on memory that is unmapped or lacks the access");
    return create_mr(fd, mr, 0, out);
}

int register_dmabuf(int fd, struct ib_uverbs_ioctl_hdr *request)
{
    struct mr mr = {.pd = get_input(request, UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE),
                    .access = get_input(request, UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS),
                    .iova = get_input(request, UVERBS_ATTR_REG_DMABUF_MR_IOVA),
                    .length = get_input(request, UVERBS_ATTR_REG_DMABUF_MR_LENGTH)};
    struct gpu_range range = {.is_dmabuf = true,
                              .fd = get_input(request, UVERBS_ATTR_REG_DMABUF_MR_FD),
                              .start = get_input(request, UVERBS_ATTR_REG_DMABUF_MR_OFFSET)};
    if ((range.start ^ mr.iova) % PAGE_BYTES)
        return REFUSE(EINVAL, "dma-buf MR whose offset and iova differ within a page");
    if (mr.access & ~(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE |
                      IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_RELAXED_ORDERING))
        return REFUSE(EINVAL, "dma-buf MR with access %#x", mr.access);
    int error = map_gpu_memory(range, &mr);
    if (error)
        return REFUSE(error, "MR outside a dma-buf");
    struct ib_uverbs_reg_mr_resp out = {};
    error = create_mr(fd, mr, 0, &out);
    set_output(request, UVERBS_ATTR_REG_DMABUF_MR_HANDLE, out.mr_handle);
    set_output(request, UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, out.lkey);
    set_output(request, UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, out.rkey);
    return error;
}
