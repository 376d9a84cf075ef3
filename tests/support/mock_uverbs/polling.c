/* Wraps the provider's polling functions, so that the device runs before each poll. */
#include "uverbs.h"

static int (*provider_poll_cq)(struct ibv_cq *, int, struct ibv_wc *);

/* These two are weak, so that a profiler can override them. */
__attribute__((weak)) void prepare_cq(void)
{
}

__attribute__((weak)) void prepare_poll(void)
{
    run_before_poll();
}

/* Called before each poll by a program that reads CQEs itself. */
__attribute__((visibility("default"))) void vc_run_software_device(void)
{
    prepare_poll();
}

static int poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *wc)
{
    prepare_poll();
    return provider_poll_cq(cq, count, wc);
}

static int start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr)
{
    prepare_poll();
    return get_object(cq->handle)->start_poll(cq, attr);
}

/* `cq` is the user_handle of the command that creates it. */
void wrap_polling(struct object *object, struct ibv_cq_ex *cq)
{
    if (cq->context->ops.poll_cq != poll_cq) {
        provider_poll_cq = cq->context->ops.poll_cq;
        cq->context->ops.poll_cq = poll_cq;
    }
    if ((object->start_poll = cq->start_poll))
        cq->start_poll = start_poll;
    prepare_cq();
}
