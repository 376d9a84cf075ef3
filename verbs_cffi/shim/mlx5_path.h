/* data_path=mlx5dv: an endpoint's queues, as post.h and poll.h use them. */
#pragma once
#include "endpoint.h"
#include "mlx5_queues.h"

/* An open-addressing hash table from a CQE's QP number to its link. */
struct qp_entry {
    uint32_t qp_num, link_index; /* qp_num 0: unused */
};

struct mlx5_path {
    struct mlx5_send_queue *send_queues;       /* one per link */
    struct mlx5_receive_queue *receive_queues; /* one per entry of `queues` */
    struct mlx5_completion_queue send_cq, receive_cq;
    uint32_t register_offset, table_mask;
    struct qp_entry *table;
    struct wqe_block *wqes;
    void (*run_software_device)(void); /* NULL on a NIC */
};

/* Posts `count` requests from the cursor, with one doorbell each or one for all. */
INLINE void mlx5_post_requests(const struct endpoint *e, struct link *link, uint32_t count,
                               bool is_list, bool is_inline)
{
    struct mlx5_path *path = e->mlx5_path;
    /* Local copies, since the barriers would otherwise reload every field for each message. */
    struct mlx5_send_queue queue = path->send_queues[link->index];
    uint32_t register_offset = path->register_offset;
    struct request *request = link->cursor;
    bool is_single_post = !is_list || count == 1;
    for (; count; count--, request = request->next) {
        struct mlx5_last_wqe last = mlx5_write_wqe(&queue, request->wqe, &request->wr, is_inline);
        if (!is_list || count == 1)
            mlx5_ring_doorbell(&queue, &register_offset, last, is_single_post, is_inline);
    }
    link->cursor = request;
    path->send_queues[link->index].producer_index = queue.producer_index;
    path->register_offset = register_offset;
}
