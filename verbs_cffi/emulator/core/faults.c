/* Fault injection: EMU0_FAIL=VERB:N fails the Nth call of a control-path verb. */
#include <stdio.h>

#include "core.h"

static const char *const VERBS[] = {
    "any",
    "ibv_get_device_list",
    "ibv_open_device",
    "ibv_query_device",
    "ibv_query_port",
    "ibv_alloc_pd",
    "ibv_reg_mr",
    "ibv_advise_mr",
    "ibv_alloc_dm",
    "ibv_create_comp_channel",
    "ibv_create_cq",
    "ibv_open_xrcd",
    "ibv_create_srq",
    "ibv_create_qp",
    "ibv_modify_qp",
    "ibv_create_ah",
    "rdma_create_id",
    "rdma_bind_addr",
    "rdma_listen",
    "rdma_resolve_addr",
    "rdma_resolve_route",
    "rdma_connect",
    "rdma_accept",
};

static struct {
    const char *verb; /* NULL: injection is disabled */
    unsigned call_number;
    _Atomic unsigned call_count;
} fault;

/* Returns whether `text` is valid. `call_count` is preserved while `text` is unchanged, so
 * reopening the device does not repeat the fault. */
bool configure_fault(const char *text)
{
    char name[32];
    unsigned call_number = 0;
    int parsed_length = 0;
    const char *verb = NULL;
    if (sscanf(text, "%31[a-z_]:%9u%n", name, &call_number, &parsed_length) == 2 && call_number &&
        !text[parsed_length])
        for (size_t i = 0; i < ARRAY_SIZE(VERBS); i++)
            if (!strcmp(VERBS[i], name))
                verb = VERBS[i];
    if (verb != fault.verb || call_number != fault.call_number)
        fault.call_count = 0;
    fault.verb = verb;
    fault.call_number = call_number;
    return verb || !*text;
}

/* Counts a call of `verb`. Returns EIO if the call must fail, otherwise 0. */
int inject_fault(const char *verb)
{
    if (!fault.verb || (fault.verb != VERBS[0] && strcmp(fault.verb, verb)) ||
        ++fault.call_count != fault.call_number)
        return 0;
    fprintf(stderr, "emu0: injected EIO in %s (EMU0_FAIL)\n", verb);
    return EIO;
}

/* An application can call librdmacm before it opens a device. */
__attribute__((constructor)) static void configure_initial_fault(void)
{
    configure_fault(getenv("EMU0_FAIL") ?: "");
}
