/* The functions that send to the peer: connect, accept, reject, establish and disconnect. */
#include "cm.h"

/* InfiniBand's messages have a fixed size, so their private data arrives padded. */
static int set_private_data(struct cm_id *id, enum cm_message_type type, const void *data,
                            uint8_t length)
{
    static const uint8_t connected_sizes[] = {
        [CM_REQUEST] = 56, [CM_REPLY] = 196, [CM_REJECT] = 148};
    static const uint8_t datagram_sizes[] = {
        [CM_REQUEST] = 180, [CM_REPLY] = 136, [CM_REJECT] = 136};
    length = data ? length : 0;
    uint8_t capacity = cm_get_link_type(id) == LINK_IWARP
                           ? length
                           : (cm_is_datagram(id) ? datagram_sizes : connected_sizes)[type];
    if (length > capacity)
        return EINVAL;
    memset(id->local.data, 0, sizeof id->local.data);
    if (length)
        memcpy(id->local.data, data, length);
    id->local.data_length = capacity;
    return 0;
}

static int set_depth(uint8_t *depth, uint8_t requested)
{
    if (requested == RDMA_MAX_RESP_RES)
        return 0;
    if (requested > MAX_RD_ATOMIC)
        return EINVAL;
    *depth = requested;
    return 0;
}

static int set_connection_parameters(struct cm_id *id, enum cm_message_type type,
                                     const struct rdma_conn_param *parameters)
{
    static const struct rdma_conn_param defaults = {.responder_resources = RDMA_MAX_RESP_RES,
                                                    .initiator_depth = RDMA_MAX_INIT_DEPTH,
                                                    .retry_count = 7,
                                                    .rnr_retry_count = 7};
    struct cm_message *message = &id->local;
    const struct ibv_qp *qp = id->verbs.qp;
    if (!parameters && !qp && !cm_is_datagram(id))
        return EINVAL;
    parameters = parameters ?: &defaults;
    message->qp_num = qp ? qp->qp_num : parameters->qp_num;
    message->srq = qp ? qp->srq != NULL : parameters->srq;
    message->flow_control = parameters->flow_control;
    message->rnr_retry_count = MIN(parameters->rnr_retry_count, 7);
    if (type == CM_REQUEST)
        message->retry_count = MIN(parameters->retry_count, 7);
    int error = set_private_data(id, type, parameters->private_data, parameters->private_data_len);
    if (error || cm_is_datagram(id))
        return error;
    error = set_depth(&message->responder_resources, parameters->responder_resources)
                ?: set_depth(&message->initiator_depth, parameters->initiator_depth);
    /* XRC is unidirectional; its messages omit the read depth of the reverse direction. */
    if (message->qp_type == IBV_QPT_XRC_SEND)
        message->responder_resources = 0;
    if (message->qp_type == IBV_QPT_XRC_RECV)
        message->initiator_depth = 0;
    return error;
}

static bool connect_to_listener(struct cm_id *id)
{
    struct sockaddr_un name;
    socklen_t length = cm_build_socket_address(&name, id, ntohs(id->local.destination.v4.sin_port));
    return !connect(id->socket, (struct sockaddr *)&name, length) &&
           get_same_user_peer_pid(id->socket);
}

static int send_request(struct cm_id *id, const struct rdma_conn_param *parameters)
{
    LOCKED(&cm_mutex);
    if (id->state != STATE_ROUTE_RESOLVED)
        return EINVAL;
    if (cm_get_link_type(id) == LINK_IWARP && id->verbs.qp_type != IBV_QPT_RC)
        return EOPNOTSUPP;
    id->local.responder_resources = id->local.initiator_depth = MAX_RD_ATOMIC;
    int error = set_connection_parameters(id, CM_REQUEST, parameters);
    if (error)
        return error;
    if (connect_to_listener(id)) {
        cm_send_message(id, CM_REQUEST);
        id->state = STATE_REQUEST_SENT;
        cm_watch_socket(id);
        return 0;
    }
    struct rdma_cm_event reject_event;
    cm_fill_reject_event(id, REJECT_NO_LISTENER, &reject_event);
    cm_fail_qp(id);
    id->state = STATE_CLOSED;
    cm_raise_event(id, reject_event.event, reject_event.status);
    return 0;
}

int rdma_connect(struct rdma_cm_id *verbs, struct rdma_conn_param *parameters)
{
    struct cm_id *id = OBJECT_OF(verbs, cm_id);
    return cm_complete_call(id, inject_fault("rdma_connect") ?: send_request(id, parameters));
}

/* UD has no connection, and iWARP has no CM_READY message. */
static int send_reply(struct cm_id *id, const struct rdma_conn_param *parameters)
{
    LOCKED(&cm_mutex);
    if (id->state != STATE_REQUEST_RECEIVED)
        return EINVAL;
    int error = set_connection_parameters(id, CM_REPLY, parameters) ?: cm_connect_qp(id);
    if (error)
        return error;
    cm_send_message(id, CM_REPLY);
    id->state = cm_is_datagram(id)                   ? STATE_CLOSED
                : cm_get_link_type(id) == LINK_IWARP ? STATE_CONNECTED
                                                     : STATE_REPLY_SENT;
    if (id->state == STATE_CONNECTED)
        cm_raise_event(id, RDMA_CM_EVENT_ESTABLISHED, 0);
    cm_watch_socket(id);
    return 0;
}

int rdma_accept(struct rdma_cm_id *verbs, struct rdma_conn_param *parameters)
{
    struct cm_id *id = OBJECT_OF(verbs, cm_id);
    int error = inject_fault("rdma_accept") ?: send_reply(id, parameters);
    if (error || !cm_is_datagram(id))
        return cm_complete_call(id, error);
    cm_release_event(verbs);
    return 0;
}

int rdma_reject(struct rdma_cm_id *verbs, const void *data, uint8_t length)
{
    struct cm_id *id = OBJECT_OF(verbs, cm_id);
    LOCKED(&cm_mutex);
    if ((id->state != STATE_REQUEST_RECEIVED && id->state != STATE_REPLY_RECEIVED) ||
        set_private_data(id, CM_REJECT, data, length))
        return fail_with_minus_one(EINVAL);
    id->local.reason = REJECT_BY_CONSUMER;
    cm_send_message(id, CM_REJECT);
    id->state = STATE_CLOSED;
    cm_watch_socket(id);
    return 0;
}

/* Both functions are for a QP that the application manages, so the id must have none. */
EXPORT_AS(rdma_set_local_ece, int set_local_ece(struct rdma_cm_id *verbs, struct public_ece *ece))
{
    if (verbs->qp || !ece->vendor_id || ece->comp_mask)
        return fail_with_minus_one(EINVAL);
    OBJECT_OF(verbs, cm_id)->local.ece = *ece;
    return 0;
}

EXPORT_AS(rdma_get_remote_ece, int get_remote_ece(struct rdma_cm_id *verbs, struct public_ece *ece))
{
    if (verbs->qp)
        return fail_with_minus_one(EINVAL);
    *ece = OBJECT_OF(verbs, cm_id)->remote.ece;
    return 0;
}

int rdma_establish(struct rdma_cm_id *verbs)
{
    struct cm_id *id = OBJECT_OF(verbs, cm_id);
    LOCKED(&cm_mutex);
    if (verbs->qp || id->state != STATE_REPLY_RECEIVED)
        return fail_with_minus_one(EINVAL);
    cm_send_message(id, CM_READY);
    id->state = STATE_CONNECTED;
    return 0;
}

/* CM_READY is never lost, so no recovery is needed. */
int rdma_notify(struct rdma_cm_id *verbs, enum ibv_event_type event)
{
    bool connected = OBJECT_OF(verbs, cm_id)->state == STATE_CONNECTED;
    return fail_with_minus_one(event != IBV_EVENT_COMM_EST ? EINVAL : connected ? EISCONN : 0);
}

/* Returns whether an event was raised; false if the connection was already closed. */
static bool close_connection(struct cm_id *id)
{
    LOCKED(&cm_mutex);
    cm_fail_qp(id);
    if (id->state == STATE_CLOSED)
        return false;
    shutdown(id->socket, SHUT_RDWR);
    id->state = STATE_CLOSED;
    cm_raise_event(id, RDMA_CM_EVENT_DISCONNECTED, 0);
    return true;
}

int rdma_disconnect(struct rdma_cm_id *verbs)
{
    struct cm_id *id = OBJECT_OF(verbs, cm_id);
    if (id->state < STATE_REPLY_SENT || cm_is_datagram(id))
        return fail_with_minus_one(EINVAL);
    return close_connection(id) ? cm_complete_call(id, 0) : 0;
}
