/*
 * The WorkQueue type: a QP's send or receive queue. It holds a reference to each posted Work until
 * its completion is polled, which keeps the Work's memory regions registered. All calls need the
 * GIL.
 */
#pragma once

#include "datapath.h"

struct _object; /* PyObject */

/* Returns the type, or NULL with an exception set. */
struct _object *vc_create_work_queue_type(void);

/* Releases the Work objects that these successful completions finish. It can run finalizers. */
void vc_release_completed_work(const struct vc_poller *poller,
                               const struct vc_completion *completions, int count);
