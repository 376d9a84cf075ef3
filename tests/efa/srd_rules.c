/* Prints `name: result` for each rule of SRD, using only libibverbs and libefa. */
#include <infiniband/efadv.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    QKEY = 0x1111,
    BATCH = 4,
    BUFFER_BYTES = 1 << 14,
    INIT_MASK = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY
};

struct endpoint {
    struct ibv_pd *pd;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
};

static void print_errno(const char *name, int error)
{
    printf("%s: %s\n", name, error ? strerrorname_np(error) : "accepted");
}

static int modify_qp(struct ibv_qp *qp, enum ibv_qp_state state, int mask)
{
    return ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = state, .port_num = 1, .qkey = QKEY},
                         mask);
}

/* The QP has rnr_retry=0, so a send without a receive fails. */
static struct endpoint create_endpoint(struct ibv_context *context)
{
    struct endpoint endpoint = {.pd = ibv_alloc_pd(context),
                                .cq = ibv_create_cq(context, 16, NULL, NULL, 0)};
    struct ibv_qp_init_attr_ex attr = {
        .send_cq = endpoint.cq,
        .recv_cq = endpoint.cq,
        .cap = {BATCH, BATCH, 1, 1, 0},
        .qp_type = IBV_QPT_DRIVER,
        .sq_sig_all = 1,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = endpoint.pd,
        .send_ops_flags = IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ,
    };
    struct efadv_qp_init_attr efa_attr = {.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD};
    endpoint.qp = efadv_create_qp_ex(context, &attr, &efa_attr, sizeof efa_attr);
    endpoint.mr = ibv_reg_mr(endpoint.pd, calloc(1, BUFFER_BYTES), BUFFER_BYTES,
                             IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ);
    if (!endpoint.qp || !endpoint.mr || modify_qp(endpoint.qp, IBV_QPS_INIT, INIT_MASK) ||
        modify_qp(endpoint.qp, IBV_QPS_RTR, IBV_QP_STATE) ||
        modify_qp(endpoint.qp, IBV_QPS_RTS, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_RNR_RETRY))
        abort();
    return endpoint;
}

static struct ibv_ah *create_ah(struct ibv_pd *pd, bool is_global)
{
    struct ibv_ah_attr attr = {.is_global = is_global, .port_num = 1};
    ibv_query_gid(pd->context, 1, 0, &attr.grh.dgid);
    return ibv_create_ah(pd, &attr);
}

static struct ibv_wc wait_for_completion(const struct endpoint *endpoint)
{
    struct ibv_wc wc;
    while (!ibv_poll_cq(endpoint->cq, 1, &wc))
        continue;
    return wc;
}

/* Posts `count` requests with one doorbell. Request i has the wr_id and the immediate i. */
static void post_requests(const struct endpoint *local, const struct endpoint *peer, bool is_read,
                          uint32_t length, uint32_t count)
{
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(local->qp);
    struct ibv_ah *ah = create_ah(local->pd, true);
    ibv_wr_start(qp);
    for (qp->wr_id = 0; qp->wr_id < count; qp->wr_id++) {
        if (is_read)
            ibv_wr_rdma_read(qp, peer->mr->rkey, (uintptr_t)peer->mr->addr);
        else
            ibv_wr_send_imm(qp, htobe32(qp->wr_id));
        ibv_wr_set_sge(qp, local->mr->lkey, (uintptr_t)local->mr->addr, length);
        ibv_wr_set_ud_addr(qp, ah, peer->qp->qp_num, QKEY);
    }
    if (ibv_wr_complete(qp))
        abort();
}

static void print_status(const char *name, const struct endpoint *local,
                         const struct endpoint *peer, bool is_read, uint32_t length)
{
    post_requests(local, peer, is_read, length, 1);
    printf("%s: status %u\n", name, wait_for_completion(local).vendor_err);
}

static void print_delivery_order(const struct endpoint *local, const struct endpoint *peer)
{
    struct ibv_sge sge = {(uintptr_t)peer->mr->addr, 8, peer->mr->lkey};
    struct ibv_recv_wr receive = {.sg_list = &sge, .num_sge = 1}, *bad_wr;
    for (int i = 0; i < BATCH; i++)
        ibv_post_recv(peer->qp, &receive, &bad_wr);
    post_requests(local, peer, false, 8, BATCH);
    printf("completion order:");
    for (int i = 0; i < BATCH; i++)
        printf(" %lu", wait_for_completion(local).wr_id);
    printf("\ndelivery order:");
    for (int i = 0; i < BATCH; i++)
        printf(" %u", be32toh(wait_for_completion(peer).imm_data));
    printf("\nreceived data: %s\n", (char *)peer->mr->addr);
}

/* With the argument `order`, prints only the order of delivery. */
int main(int argc, char **argv)
{
    struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
    struct endpoint local = create_endpoint(context), peer = create_endpoint(context);
    strcpy(local.mr->addr, "sent");
    print_delivery_order(&local, &peer);
    if (argc > 1 && !strcmp(argv[1], "order"))
        return 0;
    print_status("send without a receive", &local, &peer, false, 8);
    print_status("send above max_msg_sz", &local, &peer, false, BUFFER_BYTES);
    strcpy(peer.mr->addr, "fetched");
    print_status("read from a peer without an AH", &local, &peer, true, 8);
    create_ah(peer.pd, true);
    print_status("read", &local, &peer, true, 8);
    printf("read data: %s\n", (char *)local.mr->addr);
    print_errno("AH without a GRH", create_ah(local.pd, false) ? 0 : errno);
    print_errno("access flags", modify_qp(local.qp, IBV_QPS_RTS, IBV_QP_ACCESS_FLAGS));
    print_errno("atomic MR", ibv_reg_mr(local.pd, local.mr->addr, 8,
                                        IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_ATOMIC)
                                 ? 0
                                 : errno);
}
