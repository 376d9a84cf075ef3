/* Protection, thread and parent domains, memory regions and device memory. */
// clang-format off
enum { IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_WRITE, IBV_ACCESS_REMOTE_READ,
       IBV_ACCESS_REMOTE_ATOMIC, IBV_ACCESS_ZERO_BASED, IBV_ACCESS_ON_DEMAND, IBV_ACCESS_HUGETLB,
       IBV_ACCESS_RELAXED_ORDERING, ... };
enum { IBV_ADVISE_MR_ADVICE_PREFETCH, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE,
       IBV_ADVISE_MR_FLAG_FLUSH, ... };

struct ibv_pd { ...; };
struct ibv_td { ...; };
struct ibv_td_init_attr { ...; };
struct ibv_parent_domain_init_attr { struct ibv_pd *pd; struct ibv_td *td; ...; };
struct ibv_dm { ...; };
struct ibv_mr { uint32_t lkey, rkey; ...; };
struct ibv_sge { uint64_t addr; uint32_t length, lkey; ...; };
struct ibv_alloc_dm_attr { size_t length; uint32_t log_align_req; ...; };

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context);
int ibv_dealloc_pd(struct ibv_pd *pd);
struct ibv_td *ibv_alloc_td(struct ibv_context *context, struct ibv_td_init_attr *attr);
int ibv_dealloc_td(struct ibv_td *td);
struct ibv_pd *ibv_alloc_parent_domain(struct ibv_context *context,
                                       struct ibv_parent_domain_init_attr *attr);
struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, unsigned access);
struct ibv_mr *vc_ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
                                    uint64_t iova, int fd, int access);
struct ibv_mr *vc_mlx5dv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
                                       uint64_t iova, int fd, int access);
int vc_get_data_direct_path(struct ibv_context *context, char *path, size_t size);
int ibv_dereg_mr(struct ibv_mr *mr);
int ibv_advise_mr(struct ibv_pd *pd, int advice, uint32_t flags, struct ibv_sge *list,
                  uint32_t count);
struct ibv_dm *ibv_alloc_dm(struct ibv_context *context, struct ibv_alloc_dm_attr *attr);
int ibv_free_dm(struct ibv_dm *dm);
struct ibv_mr *ibv_reg_dm_mr(struct ibv_pd *pd, struct ibv_dm *dm, uint64_t offset, size_t length,
                             unsigned access);
int ibv_memcpy_to_dm(struct ibv_dm *dm, uint64_t offset, const void *from, size_t length);
int ibv_memcpy_from_dm(void *to, struct ibv_dm *dm, uint64_t offset, size_t length);
