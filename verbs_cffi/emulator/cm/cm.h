/* The connection manager (CM), replacing librdmacm and its kernel module. An id is a Unix socket
 * whose abstract name encodes its port; an event channel is an epoll set of those sockets. */
#pragma once

#include <rdma/rdma_cma.h>

#include "../verbs/verbs.h"

#pragma GCC visibility push(hidden)

union ip_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

enum cm_message_type { CM_REQUEST, CM_REPLY, CM_READY, CM_REJECT };

/* Reject reasons of the InfiniBand specification, reported as the status of a REJECTED event. */
enum { REJECT_NO_LISTENER = 8, REJECT_BY_CONSUMER = 28 };

/* A CM protocol message. The read depths are from the sender's perspective. */
struct cm_message {
    enum cm_message_type type;
    enum ibv_qp_type qp_type;
    union ip_address source, destination;
    struct gid_entry gid;
    struct public_ece ece;
    uint32_t qp_num, psn;
    uint16_t lid;
    uint8_t mtu, tos, reason;
    uint8_t responder_resources, initiator_depth, flow_control, retry_count, rnr_retry_count, srq;
    uint8_t data_length, data[UINT8_MAX];
};

/* From STATE_LISTENING to STATE_CONNECTED, the socket can receive a message or a connection. */
enum cm_state {
    STATE_IDLE,
    STATE_BOUND,
    STATE_ADDRESS_RESOLVED,
    STATE_ROUTE_RESOLVED,
    STATE_LISTENING,
    STATE_REQUEST_SENT,
    STATE_REQUEST_RECEIVED,
    STATE_REPLY_SENT,
    STATE_REPLY_RECEIVED,
    STATE_CONNECTED,
    STATE_CLOSED,
};

/* The context that ids share, with the default PD and XRC domain. */
struct cm_device {
    struct context *context;
    struct ibv_pd *pd;
    struct ibv_xrcd *xrcd;
    unsigned use_count;
};

struct cm_id {
    struct rdma_cm_id verbs;
    struct cm_device *device;
    enum cm_state state;
    int socket;
    bool is_synchronous, has_qp_template;
    uint32_t pending_events; /* bitmask of locally raised event types */
    int pending_status;      /* status of a pending error event */
    unsigned unacknowledged_events;
    uint8_t gid_index, ack_timeout;
    struct cm_message local, remote;
    struct ibv_sa_path_rec path;
    struct ibv_qp_init_attr qp_template; /* for the ids that rdma_get_request returns */
};

struct cm_event {
    struct rdma_cm_event verbs;
    struct cm_id *owner; /* the listener, for a connect request */
    uint8_t data[UINT8_MAX];
};

/* Guards the state, socket and events of every id. Lock order: cm_mutex, then control_mutex. */
extern pthread_mutex_t cm_mutex;

/* device.c */
int cm_attach_device(struct cm_id *id);
void cm_detach_device(struct cm_id *id);
struct ibv_xrcd *cm_get_default_xrcd(struct cm_id *id);

/* addresses.c */
socklen_t get_sockaddr_length(const struct sockaddr *address);
bool ip_is_wildcard(const union ip_address *address);
bool ip_is_loopback(const union ip_address *address);
bool ip_is_equal(const union ip_address *first, const union ip_address *second);
bool cm_is_local_address(const struct cm_id *id, const union ip_address *address);
int cm_select_gid(struct cm_id *id, const struct gid_entry *peer_gid);
void cm_select_source_address(struct cm_id *id);
void cm_publish_route(struct cm_id *id);
socklen_t cm_build_socket_address(struct sockaddr_un *name, const struct cm_id *id, uint16_t port);

/* id.c */
struct cm_id *cm_id_create(struct rdma_event_channel *channel, void *context,
                           enum rdma_port_space ps, enum ibv_qp_type type, int socket_fd);
void cm_id_free(struct cm_id *id);

/* channel.c */
void cm_watch_socket(struct cm_id *id);
void cm_unwatch_socket(struct cm_id *id);
void cm_raise_event(struct cm_id *id, enum rdma_cm_event_type type, int pending_status);

/* events.c */
void cm_wait_for_event_acks(struct cm_id *id);
void cm_release_event(struct rdma_cm_id *verbs);
int cm_complete_call(struct cm_id *id, int error);

/* receive.c */
bool cm_receive_request(struct cm_id *listener, struct cm_event *event);
bool cm_receive_message(struct cm_id *id, struct cm_event *event);

/* message.c */
void cm_fill_reject_event(const struct cm_id *id, int reason, struct rdma_cm_event *event);
void cm_send_message(struct cm_id *id, enum cm_message_type type);

/* transitions.c */
void cm_fill_ah_attr(const struct cm_id *id, struct ibv_ah_attr *path);
int cm_prepare_qp(struct cm_id *id, struct ibv_qp *qp);
int cm_connect_qp(struct cm_id *id);
void cm_fail_qp(struct cm_id *id);

#pragma GCC visibility pop

static inline enum link_type cm_get_link_type(const struct cm_id *id)
{
    return get_link_type(id->device->context);
}

static inline bool cm_is_datagram(const struct cm_id *id)
{
    return id->verbs.qp_type == IBV_QPT_UD;
}
