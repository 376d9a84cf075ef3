#include "vendor.h"

#include <dlfcn.h>

void *vc_find_vendor_symbol(const char *library, const char *name)
{
    void *symbol = dlsym(RTLD_DEFAULT, name);
    void *handle = symbol ? NULL : dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    if (handle) {
        symbol = dlsym(handle, name);
        dlclose(handle); /* libibverbs never unloads a provider */
    }
    return symbol;
}

static struct ibv_qp *create_srd_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr)
{
    struct ibv_qp *(*create)(struct ibv_context *, struct ibv_qp_init_attr_ex *,
                             struct vc_efa_qp_init_attr *, uint32_t) =
        vc_find_vendor_symbol(LIBEFA, "efadv_create_qp_ex");
    struct vc_efa_qp_init_attr efa_attr = {0};
    errno = create ? 0 : EOPNOTSUPP;
    return create ? create(context, attr, &efa_attr, sizeof efa_attr) : NULL;
}

static struct ibv_qp *create_dc_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
                                   bool is_target, uint64_t dc_key)
{
    struct ibv_qp *(*create)(struct ibv_context *, struct ibv_qp_init_attr_ex *,
                             struct vc_mlx5_qp_init_attr *) =
        vc_is_mlx5_device(context) ? vc_find_vendor_symbol(LIBMLX5, "mlx5dv_create_qp") : NULL;
    struct vc_mlx5_qp_init_attr target = {VC_MLX5_MASK_DC,
                                          .dc_init_attr = {VC_MLX5_DCTYPE_DCT, dc_key}};
    /* Scatter-to-CQE is for receives by default, and a DCI has none. */
    struct vc_mlx5_qp_init_attr initiator = {VC_MLX5_MASK_DC | VC_MLX5_MASK_CREATE_FLAGS,
                                             VC_MLX5_DISABLE_SCATTER_TO_CQE,
                                             .dc_init_attr = {.dc_type = VC_MLX5_DCTYPE_DCI}};
    errno = create ? 0 : EOPNOTSUPP;
    return create ? create(context, attr, is_target ? &target : &initiator) : NULL;
}

struct ibv_qp *vc_create_vendor_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
                                   uint64_t dc_key)
{
    int type = attr->qp_type;
    attr->qp_type = IBV_QPT_DRIVER;
    return type == VC_QPT_SRD ? create_srd_qp(context, attr)
                              : create_dc_qp(context, attr, type == VC_QPT_DCT, dc_key);
}

int vc_efadv_query_device(struct ibv_context *context, struct vc_efa_device_attr *attr)
{
    int (*query)(struct ibv_context *, struct vc_efa_device_attr *, uint32_t) =
        vc_find_vendor_symbol(LIBEFA, "efadv_query_device");
    return query ? query(context, attr, sizeof *attr) : EOPNOTSUPP;
}

bool vc_is_mlx5_device(struct ibv_context *context)
{
    bool (*is_supported)(struct ibv_device *) =
        vc_find_vendor_symbol(LIBMLX5, "mlx5dv_is_supported");
    return is_supported && is_supported(context->device);
}

struct vc_mlx5_qp_ex *vc_get_mlx5_qp_ex(struct ibv_qp_ex *qp)
{
    struct vc_mlx5_qp_ex *(*convert)(struct ibv_qp_ex *) =
        vc_find_vendor_symbol(LIBMLX5, "mlx5dv_qp_ex_from_ibv_qp_ex");
    return convert ? convert(qp) : NULL;
}
