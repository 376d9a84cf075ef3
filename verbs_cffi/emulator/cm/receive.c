/* Converts received CM messages to events. */
#include <poll.h>

#include "cm.h"

enum { REQUEST_TIMEOUT_MS = 2000 };

static bool read_message(int socket_fd, struct cm_message *message)
{
    return recv(socket_fd, message, sizeof *message, 0) == sizeof *message;
}

static void copy_private_data(const struct cm_message *message, struct cm_event *event)
{
    memcpy(event->data, message->data, message->data_length);
    event->verbs.param.conn.private_data_len = message->data_length;
}

/* The peer's initiator_depth becomes the local responder_resources, and vice versa. */
static void apply_remote_parameters(struct cm_id *id, struct cm_event *event)
{
    const struct cm_message *remote = &id->remote;
    id->local.responder_resources = remote->initiator_depth;
    id->local.initiator_depth = remote->responder_resources;
    if (!cm_is_datagram(id))
        event->verbs.param.conn = (struct rdma_conn_param){
            .responder_resources = id->local.responder_resources,
            .initiator_depth = id->local.initiator_depth,
            .flow_control = remote->flow_control,
            .retry_count = remote->retry_count,
            .rnr_retry_count = remote->rnr_retry_count,
            .srq = remote->srq,
            .qp_num = remote->qp_num,
        };
    copy_private_data(remote, event);
    /* InfiniBand's subnet manager knows both ports' MTUs; on RoCE the request sets the MTU. */
    bool uses_remote_mtu = cm_get_link_type(id) == LINK_ROCE;
    id->local.mtu = uses_remote_mtu ? remote->mtu : MIN(id->local.mtu, remote->mtu);
    cm_publish_route(id);
}

static bool matches_listener(const struct cm_id *listener, struct cm_id *id)
{
    const union ip_address *bound = &listener->local.source, *requested = &id->remote.destination;
    enum ibv_qp_type type = id->remote.qp_type;
    bool any_family = bound->any.sa_family == AF_INET6;
    return listener->verbs.qp_type == (type == IBV_QPT_XRC_SEND ? IBV_QPT_XRC_RECV : type) &&
           (ip_is_wildcard(bound) ? any_family || requested->any.sa_family == AF_INET
                                  : ip_is_equal(bound, requested)) &&
           cm_is_local_address(id, requested) && !cm_select_gid(id, &id->remote.gid);
}

static bool read_request(const struct cm_id *listener, struct cm_id *id)
{
    struct pollfd readable = {.fd = id->socket, .events = POLLIN};
    if (!get_same_user_peer_pid(id->socket))
        return false;
    while (poll(&readable, 1, REQUEST_TIMEOUT_MS) < 0 && errno == EINTR)
        ;
    if (!read_message(id->socket, &id->remote) || cm_attach_device(id))
        return false;
    id->local.source = id->remote.destination;
    id->local.destination = id->remote.source;
    id->local.tos = id->remote.tos;
    id->local.retry_count = id->remote.retry_count;
    id->ack_timeout = listener->ack_timeout;
    if (matches_listener(listener, id))
        return true;
    id->local.reason = REJECT_NO_LISTENER;
    cm_send_message(id, CM_REJECT);
    return false;
}

bool cm_receive_request(struct cm_id *listener, struct cm_event *event)
{
    const struct rdma_cm_id *parent = &listener->verbs;
    int fd = accept4(listener->socket, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    struct cm_id *id = cm_id_create(listener->is_synchronous ? NULL : parent->channel,
                                    parent->context, parent->ps, parent->qp_type, fd);
    if (!id) {
        event->verbs.status = -errno;
        return false;
    }
    if (!read_request(listener, id)) {
        cm_id_free(id);
        return false;
    }
    id->state = STATE_REQUEST_RECEIVED;
    apply_remote_parameters(id, event);
    event->verbs.event = RDMA_CM_EVENT_CONNECT_REQUEST;
    event->verbs.listen_id = &listener->verbs;
    event->verbs.id = &id->verbs;
    cm_watch_socket(id);
    return true;
}

static enum rdma_cm_event_type handle_reply(struct cm_id *id, struct cm_event *event)
{
    apply_remote_parameters(id, event);
    if (cm_is_datagram(id)) {
        struct rdma_ud_param *service = &event->verbs.param.ud;
        cm_fill_ah_attr(id, &service->ah_attr);
        service->qp_num = id->remote.qp_num;
        service->qkey = RDMA_UDP_QKEY;
        id->state = STATE_CLOSED;
        return RDMA_CM_EVENT_ESTABLISHED;
    }
    id->state = STATE_REPLY_RECEIVED;
    if (!id->verbs.qp && cm_get_link_type(id) != LINK_IWARP)
        return RDMA_CM_EVENT_CONNECT_RESPONSE;
    if ((event->verbs.status = -cm_connect_qp(id))) {
        cm_fail_qp(id);
        return RDMA_CM_EVENT_CONNECT_ERROR;
    }
    if (cm_get_link_type(id) != LINK_IWARP)
        cm_send_message(id, CM_READY);
    id->state = STATE_CONNECTED;
    return RDMA_CM_EVENT_ESTABLISHED;
}

/* EOF emulates the message that the kernel sends when an id is destroyed or its process exits. */
static void handle_close(struct cm_id *id, const struct cm_message *message, struct cm_event *event)
{
    if (id->state == STATE_CONNECTED) {
        event->verbs.event = RDMA_CM_EVENT_DISCONNECTED;
    } else {
        cm_fill_reject_event(id, message->reason, &event->verbs);
        copy_private_data(message, event);
    }
    if (id->state != STATE_CONNECTED || cm_get_link_type(id) == LINK_IWARP)
        cm_fail_qp(id);
    id->state = STATE_CLOSED;
}

bool cm_receive_message(struct cm_id *id, struct cm_event *event)
{
    struct cm_message message;
    if (!read_message(id->socket, &message))
        message = (struct cm_message){.type = CM_REJECT, .reason = REJECT_BY_CONSUMER};
    if (message.type == CM_REPLY) {
        id->remote = message;
        event->verbs.event = handle_reply(id, event);
    } else if (message.type == CM_READY) {
        id->state = STATE_CONNECTED;
        event->verbs.event = RDMA_CM_EVENT_ESTABLISHED;
    } else {
        handle_close(id, &message, event);
    }
    return true;
}
