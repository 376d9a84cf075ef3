/* libefa and libmlx5. */
// clang-format off
enum { VC_EFA_CAPS_RDMA_READ, VC_EFA_CAPS_RDMA_WRITE, ... };
struct vc_efa_device_attr { uint16_t inline_buf_size; uint32_t device_caps, max_rdma_size; ...; };

struct ibv_qp *vc_create_vendor_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
                                   uint64_t dc_key);
int vc_efadv_query_device(struct ibv_context *context, struct vc_efa_device_attr *attr);
bool vc_is_mlx5_device(struct ibv_context *context);
