/* ioctl() methods and mmap(): doorbell pages, device memory, prefetch and firmware queries. */
#include "mlx5.h"

#include <rdma/mlx5_user_ioctl_cmds.h>
#include <sys/mman.h>

static int allocate_dm(int fd, struct ib_uverbs_ioctl_hdr *request)
{
    uint64_t length = get_input(request, UVERBS_ATTR_ALLOC_DM_LENGTH),
             total_bytes = roundup(length, 64);
    for (uint32_t handle = FIRST_HANDLE; handle < get_handle_limit(); handle++)
        if (find_object(handle, DM) && is_self(&get_object(handle)->owner))
            total_bytes += roundup(get_dm(get_object(handle))->length, 64);
    struct object *object =
        length && total_bytes <= MAX_DEVICE_MEMORY ? create_object(fd, DM, NULL) : NULL;
    if (!object)
        return REFUSE(ENOMEM, "%lu bytes of device memory, %lu in total", length, total_bytes);
    get_dm(object)->length = length;
    set_output(request, UVERBS_ATTR_ALLOC_DM_HANDLE, object->handle);
    set_output(request, MLX5_IB_ATTR_ALLOC_DM_RESP_START_OFFSET, 0);
    set_output(request, MLX5_IB_ATTR_ALLOC_DM_RESP_PAGE_INDEX, object->handle);
    return 0;
}

static int register_dm(int fd, struct ib_uverbs_ioctl_hdr *request)
{
    const struct object *object =
        find_owned(fd, get_input(request, UVERBS_ATTR_REG_DM_MR_DM_HANDLE), DM);
    uint64_t offset = get_input(request, UVERBS_ATTR_REG_DM_MR_OFFSET),
             length = get_input(request, UVERBS_ATTR_REG_DM_MR_LENGTH);
    if (!object || offset > get_dm(object)->length || length > get_dm(object)->length - offset)
        return REFUSE(EINVAL, "MR outside its device memory");
    struct mr mr = {.pd = get_input(request, UVERBS_ATTR_REG_DM_MR_PD_HANDLE),
                    .address = get_dm(object)->address + offset,
                    .access = get_input(request, UVERBS_ATTR_REG_DM_MR_ACCESS_FLAGS),
                    .length = length};
    struct ib_uverbs_reg_mr_resp out = {};
    int error = create_mr(fd, mr, object->handle, &out);
    set_output(request, UVERBS_ATTR_REG_DM_MR_HANDLE, out.mr_handle);
    set_output(request, UVERBS_ATTR_REG_DM_MR_RESP_LKEY, out.lkey);
    set_output(request, UVERBS_ATTR_REG_DM_MR_RESP_RKEY, out.rkey);
    return error;
}

static int advise_mr(struct ib_uverbs_ioctl_hdr *request)
{
    const struct ib_uverbs_attr *list = find_attribute(request, UVERBS_ATTR_ADVISE_MR_SGE_LIST);
    uint32_t pd = get_input(request, UVERBS_ATTR_ADVISE_MR_PD_HANDLE),
             access = IBV_ACCESS_ON_DEMAND;
    const struct ibv_sge *sge = POINTER(list->data);
    if (get_input(request, UVERBS_ATTR_ADVISE_MR_ADVICE) == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE)
        access |= IBV_ACCESS_LOCAL_WRITE;
    for (size_t i = 0; i < list->len / sizeof *sge; i++)
        if (!translate_address(sge[i].lkey, pd, access, sge[i].addr, sge[i].length,
                               &(struct iovec){}))
            return REFUSE(EINVAL, "prefetch outside an on-demand MR");
    return 0;
}

/* Answers the two firmware queries behind ibv_query_qp_data_in_order, each with one bit set. */
static int query_firmware(struct ib_uverbs_ioctl_hdr *request, uint16_t in_id, uint16_t out_id)
{
    enum { QUERY_HCA_CAP = 0x100, QUERY_QP = 0x50b, CAP_IN_ORDER_BIT = 226, QP_IN_ORDER_BIT = 282 };
    const struct ib_uverbs_attr *in = find_attribute(request, in_id),
                                *out = find_attribute(request, out_id);
    uint16_t opcode = in->len > 8 ? be16toh(*(const __be16 *)in->data) : 0;
    unsigned bit = opcode == QUERY_QP ? QP_IN_ORDER_BIT : CAP_IN_ORDER_BIT;
    if ((opcode != QUERY_QP && opcode != QUERY_HCA_CAP) || out->len <= bit / 8)
        return EOPNOTSUPP;
    memset(POINTER(out->data), 0, out->len);
    ((uint8_t *)out->data)[bit / 8] = 0x80 >> bit % 8;
    return 0;
}

/* Handles the methods that have no write() form. EPROTONOSUPPORT makes libibverbs use write(). */
int run_method(int fd, struct ib_uverbs_ioctl_hdr *request)
{
    switch (request->object_id << 16 | request->method_id) {
    case MLX5_IB_OBJECT_UAR << 16 | MLX5_IB_METHOD_UAR_OBJ_ALLOC:
        set_output(request, MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, 0);
        set_output(request, MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, PAGE_BYTES);
        set_output(request, MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, 1);
        return 0;
    case MLX5_IB_OBJECT_UAR << 16 | MLX5_IB_METHOD_UAR_OBJ_DESTROY:
        return 0;
    case UVERBS_OBJECT_DM << 16 | UVERBS_METHOD_DM_ALLOC:
        return allocate_dm(fd, request);
    case UVERBS_OBJECT_DM << 16 | UVERBS_METHOD_DM_FREE:
        return destroy_object(fd, get_input(request, UVERBS_ATTR_FREE_DM_HANDLE), DM);
    case UVERBS_OBJECT_MR << 16 | UVERBS_METHOD_DM_MR_REG:
        return register_dm(fd, request);
    case UVERBS_OBJECT_MR << 16 | UVERBS_METHOD_REG_DMABUF_MR:
        return register_dmabuf(fd, request);
    case UVERBS_OBJECT_MR << 16 | UVERBS_METHOD_ADVISE_MR:
        return advise_mr(request);
    case MLX5_IB_OBJECT_DEVX << 16 | MLX5_IB_METHOD_DEVX_OTHER:
        return query_firmware(request, MLX5_IB_ATTR_DEVX_OTHER_CMD_IN,
                              MLX5_IB_ATTR_DEVX_OTHER_CMD_OUT);
    case MLX5_IB_OBJECT_DEVX_OBJ << 16 | MLX5_IB_METHOD_DEVX_OBJ_QUERY:
        return query_firmware(request, MLX5_IB_ATTR_DEVX_OBJ_QUERY_CMD_IN,
                              MLX5_IB_ATTR_DEVX_OBJ_QUERY_CMD_OUT);
    default:
        return EPROTONOSUPPORT;
    }
}

/* Doorbell pages and device memory are anonymous memory. The offset encodes a command and an index.
 */
void *map_device_memory(void *address, size_t length, int protection, int fd, off_t offset)
{
    void *memory = NEXT(mmap)(address, length, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    uint64_t page = offset / PAGE_BYTES;
    struct object *object = find_owned(fd, (page >> 16) << 8 | (page & 0xff), DM);
    if (object && (page >> 8 & 0xff) == MLX5_IB_MMAP_DEVICE_MEM)
        get_dm(object)->address = (uintptr_t)memory;
    return memory;
}
