/* Sends CM messages, and converts a reject reason to an event. */
#include "cm.h"

/* Ignores errors: a closed peer is detected on the next read of the socket. */
void cm_send_message(struct cm_id *id, enum cm_message_type type)
{
    id->local.type = type;
    send(id->socket, &id->local, sizeof id->local, MSG_NOSIGNAL);
}

void cm_fill_reject_event(const struct cm_id *id, int reason, struct rdma_cm_event *event)
{
    enum { SERVICE_UNSUPPORTED = 1, SERVICE_REJECTED = 2 };
    event->event = cm_is_datagram(id) ? RDMA_CM_EVENT_UNREACHABLE : RDMA_CM_EVENT_REJECTED;
    if (cm_is_datagram(id))
        event->status = reason == REJECT_NO_LISTENER ? SERVICE_UNSUPPORTED : SERVICE_REJECTED;
    else
        event->status = cm_get_link_type(id) == LINK_IWARP ? -ECONNREFUSED : reason;
}
