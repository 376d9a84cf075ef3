/* Address vectors and address handles. */
#include <arpa/inet.h>

#include "verbs.h"

int make_address(struct context *context, const struct ibv_ah_attr *attr, struct address *address)
{
    bool is_ethernet = context->port->is_ethernet;
    if (attr->port_num != PORT_NUMBER || attr->sl > 15 ||
        !(is_ethernet ? attr->is_global : attr->dlid))
        return EINVAL;
    *address = (struct address){.dlid = attr->dlid, .sl = attr->sl, .is_global = attr->is_global};
    if (!attr->is_global)
        return 0;
    const struct gid_entry *source =
        get_gid_entry(&context->verbs.context, PORT_NUMBER, attr->grh.sgid_index);
    if (!source || source->type == GID_NONE)
        return source ? ENODATA : EINVAL;
    if (is_ethernet && gid_is_ipv4(&source->gid) != gid_is_ipv4(&attr->grh.dgid))
        return ENETUNREACH;
    address->sgid = source->gid;
    address->gid_type = source->type;
    address->dgid = attr->grh.dgid;
    address->flow_label = attr->grh.flow_label & 0xfffff;
    address->traffic_class = attr->grh.traffic_class;
    address->hop_limit = attr->grh.hop_limit;
    return 0;
}

static void release_ah(struct object *object)
{
    OBJECT_OF(((struct ah *)object)->verbs.pd, pd)->object.use_count--;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
    struct context *context = get_context(pd->context);
    struct address address;
    int error = inject_fault("ibv_create_ah")
                    ?: has_feature(context, HAS_UD) ? make_address(context, attr, &address)
                                                    : EOPNOTSUPP;
    if (error)
        return fail_with_null(error);
    CONTROL_SECTION;
    struct ah *ah = object_create(sizeof *ah, pd->context, release_ah);
    if (!ah)
        return NULL;
    ah->verbs = (struct ibv_ah){pd->context, pd, ah->object.handle};
    ah->address = address;
    OBJECT_OF(pd, pd)->object.use_count++;
    return &ah->verbs;
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
    return object_destroy(&OBJECT_OF(ah, ah)->object);
}

int ibv_init_ah_from_wc(struct ibv_context *context, uint8_t port, struct ibv_wc *wc,
                        struct ibv_grh *grh, struct ibv_ah_attr *attr)
{
    *attr = (struct ibv_ah_attr){.dlid = wc->slid, .sl = wc->sl, .port_num = port};
    if (!(wc->wc_flags & IBV_WC_GRH))
        return 0;
    uint32_t flow = ntohl(grh->version_tclass_flow);
    enum gid_type type = grh->next_hdr == IPPROTO_UDP ? GID_ROCE_V2 : GID_ROCE_V1;
    const struct gid_entry *entry;
    for (uint8_t index = 0; (entry = get_gid_entry(context, port, index)); index++)
        if ((entry->type == type || entry->type == GID_IB) &&
            !memcmp(&entry->gid, &grh->dgid, sizeof entry->gid)) {
            attr->is_global = 1;
            attr->grh =
                (struct ibv_global_route){grh->sgid, flow & 0xfffff, index, 0xff, flow >> 20};
            return 0;
        }
    return -1;
}

struct ibv_ah *ibv_create_ah_from_wc(struct ibv_pd *pd, struct ibv_wc *wc, struct ibv_grh *grh,
                                     uint8_t port)
{
    struct ibv_ah_attr attr;
    return ibv_init_ah_from_wc(pd->context, port, wc, grh, &attr) ? NULL : ibv_create_ah(pd, &attr);
}
