/* Allocates and frees ids. */
#include "cm.h"

enum { DEFAULT_ACK_TIMEOUT = 14 };

/* Takes ownership of `socket_fd`. channel=NULL creates a synchronous id with an internal
 * channel. */
struct cm_id *cm_id_create(struct rdma_event_channel *channel, void *context,
                           enum rdma_port_space ps, enum ibv_qp_type type, int socket_fd)
{
    if (socket_fd < 0)
        return NULL;
    struct cm_id *id = calloc(1, sizeof *id);
    if (!id || !(id->verbs.channel = channel ?: rdma_create_event_channel())) {
        int error = errno;
        close(socket_fd);
        free(id);
        return fail_with_null(error);
    }
    id->verbs.context = context;
    id->verbs.ps = ps;
    id->verbs.qp_type = id->local.qp_type = type;
    id->socket = socket_fd;
    id->is_synchronous = !channel;
    id->ack_timeout = DEFAULT_ACK_TIMEOUT;
    id->local.psn = hash_uint64(get_time_ns()) & 0xffffff;
    return id;
}

void cm_id_free(struct cm_id *id)
{
    cm_unwatch_socket(id);
    close(id->socket);
    if (id->is_synchronous)
        rdma_destroy_event_channel(id->verbs.channel);
    cm_detach_device(id);
    free(id);
}
