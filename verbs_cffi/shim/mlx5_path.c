#include "mlx5_path.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>

bool is_mlx5_path_supported(struct ibv_context *context)
{
    return mlx5_is_supported(context);
}

/* Returns the entry of `qp_num`, or else an unused one. */
static struct qp_entry *find_entry(const struct mlx5_path *path, uint32_t qp_num)
{
    uint32_t index = qp_num & path->table_mask;
    while (path->table[index].qp_num && path->table[index].qp_num != qp_num)
        index = (index + 1) & path->table_mask;
    return &path->table[index];
}

/* Returns false for a CQE that the endpoint's QPs cannot have produced. */
static bool complete_request(struct endpoint *e, bool is_send, const struct cqe *cqe,
                             struct ibv_wc *wc)
{
    struct mlx5_path *path = e->mlx5_path;
    if (!is_send && e->spec.srq)
        return mlx5_complete_receive(path->receive_queues, cqe, wc), true;
    const struct qp_entry *entry = find_entry(path, wc->qp_num);
    /* A read is scattered to its CQE only if the QP was created to signal every request. */
    bool is_scattered = cqe->opcode_and_owner & (CQE_SCATTER_32 | CQE_SCATTER_64);
    if (unlikely(!entry->qp_num || (is_send && is_scattered)))
        return false;
    if (is_send)
        wc->wr_id = mlx5_get_send_wr_id(&path->send_queues[entry->link_index], cqe);
    else
        mlx5_complete_receive(&path->receive_queues[entry->link_index], cqe, wc);
    return true;
}

static int poll_directly(struct endpoint *e, struct ibv_cq *cq, struct ibv_wc *wc)
{
    struct mlx5_path *path = e->mlx5_path;
    bool is_send = cq == e->spec.send_cq;
    if (unlikely(!is_send && cq != e->spec.receive_cq)) /* the control QP uses verbs */
        return ibv_poll_cq(cq, POLL_BATCH, wc);
    if (unlikely(path->run_software_device))
        path->run_software_device();
    struct mlx5_completion_queue *queue = is_send ? &path->send_cq : &path->receive_cq;
    const struct cqe *cqes[POLL_BATCH];
    int count = 0;
    while (count < POLL_BATCH && (cqes[count] = mlx5_pop_cqe(queue)))
        count++;
    if (!count)
        return 0;
    order_reads_from_device(); /* one barrier serves the whole batch */
    for (int i = 0; i < count; i++)
        if (mlx5_parse_status(cqes[i], &wc[i]) && !complete_request(e, is_send, cqes[i], &wc[i]))
            return -EIO;
    mlx5_release_cqes(queue);
    return count;
}

static bool open_sends(struct endpoint *e, struct mlx5_path *path)
{
    uint64_t link_count = e->spec.link_count;
    path->send_queues = calloc(link_count, sizeof *path->send_queues);
    path->wqes = aligned_alloc(BLOCK_BYTES, link_count * e->ring_length * sizeof *path->wqes);
    if (!path->send_queues || !path->wqes)
        return false;
    struct wqe_block *wqe = path->wqes;
    for (struct link *link = e->links; link < e->links + link_count; link++) {
        if (!mlx5_open_send_queue(&path->send_queues[link->index], link->qp))
            return false;
        *find_entry(path, link->qp->qp_num) = (struct qp_entry){link->qp->qp_num, link->index};
        for (uint32_t i = 0; i < e->ring_length; i++, wqe++) {
            mlx5_build_wqe(wqe, link->qp, &link->ring[i].wr);
            link->ring[i].wqe = wqe;
        }
    }
    return mlx5_open_cq(&path->send_cq, e->spec.send_cq);
}

static bool open_receives(struct endpoint *e, struct mlx5_path *path)
{
    path->receive_queues = calloc(e->queue_count, sizeof *path->receive_queues);
    if (!path->receive_queues || !mlx5_open_cq(&path->receive_cq, e->spec.receive_cq))
        return false;
    if (e->spec.srq)
        return mlx5_open_srq(path->receive_queues, e->spec.srq);
    for (uint32_t i = 0; i < e->queue_count; i++) {
        struct ibv_qp *qp = e->queues[i].qp;
        if (!mlx5_open_receive_queue(&path->receive_queues[i], qp))
            return false;
        *find_entry(path, qp->qp_num) = (struct qp_entry){qp->qp_num, i};
    }
    return true;
}

/* The requests and receives must be built, and the queues unused. */
bool mlx5_path_open(struct endpoint *e)
{
    struct mlx5_path *path = e->mlx5_path = calloc(1, sizeof *path);
    if (!path)
        return false;
    while (path->table_mask < 2 * e->spec.link_count)
        path->table_mask = 2 * path->table_mask + 1;
    path->table = calloc(path->table_mask + 1, sizeof *path->table);
    /* A preloaded software device does its work in ibv_poll_cq, which this path never calls. */
    path->run_software_device = dlsym(RTLD_DEFAULT, "vc_run_software_device");
    e->poll_override = poll_directly;
    return path->table && (!e->spec.send_cq || open_sends(e, path)) &&
           (!e->spec.rx_depth || open_receives(e, path));
}

void mlx5_path_close(struct endpoint *e)
{
    struct mlx5_path *path = e->mlx5_path;
    if (!path)
        return;
    for (uint32_t i = 0; path->send_queues && i < e->spec.link_count; i++)
        free(path->send_queues[i].wr_ids);
    for (uint32_t i = 0; path->receive_queues && i < e->queue_count; i++)
        free(path->receive_queues[i].wr_ids);
    free(path->send_queues);
    free(path->receive_queues);
    free(path->wqes);
    free(path->table);
    free(path);
}
