#pragma once

#include <rdma/rdma_cma.h>

/* cffi cannot describe this unnamed union without fixing the layout of its members. */
static inline void *vc_get_event_parameters(struct rdma_cm_event *event)
{
    return &event->param;
}
