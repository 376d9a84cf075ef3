/* IP addresses and their GIDs. The device accepts every address of this host and every address in
 * its GID table. */
#include <netdb.h>
#include <stdio.h>

#include "cm.h"

socklen_t get_sockaddr_length(const struct sockaddr *address)
{
    if (address && address->sa_family == AF_INET)
        return sizeof(struct sockaddr_in);
    return address && address->sa_family == AF_INET6 ? sizeof(struct sockaddr_in6) : 0;
}

static union ibv_gid convert_to_gid(const union ip_address *address)
{
    union ibv_gid gid = {.raw = {[10] = 0xff, [11] = 0xff}};
    if (address->any.sa_family == AF_INET)
        memcpy(&gid.raw[12], &address->v4.sin_addr, sizeof address->v4.sin_addr);
    else
        memcpy(&gid, &address->v6.sin6_addr, sizeof gid);
    return gid;
}

static bool matches_gid(const union ip_address *address, const union ibv_gid *gid)
{
    union ibv_gid address_gid = convert_to_gid(address);
    return !memcmp(&address_gid, gid, sizeof address_gid);
}

bool ip_is_equal(const union ip_address *first, const union ip_address *second)
{
    union ibv_gid gid = convert_to_gid(second);
    return matches_gid(first, &gid);
}

bool ip_is_wildcard(const union ip_address *address)
{
    return address->any.sa_family == AF_INET ? !address->v4.sin_addr.s_addr
                                             : IN6_IS_ADDR_UNSPECIFIED(&address->v6.sin6_addr);
}

bool ip_is_loopback(const union ip_address *address)
{
    return address->any.sa_family == AF_INET
               ? ntohl(address->v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET
               : IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
}

static bool is_host_address(union ip_address address)
{
    if (ip_is_wildcard(&address) || ip_is_loopback(&address))
        return true;
    address.v4.sin_port = 0; /* sin_port and sin6_port have the same offset */
    int fd = socket(address.any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return false;
    bool local = !bind(fd, &address.any, get_sockaddr_length(&address.any));
    close(fd);
    return local;
}

bool cm_is_local_address(const struct cm_id *id, const union ip_address *address)
{
    const struct gid_entry *gids = id->device->context->settings.gids;
    for (int index = 0; index < MAX_GIDS; index++)
        if (gids[index].type != GID_NONE && matches_gid(address, &gids[index].gid))
            return true;
    return is_host_address(*address);
}

static int compute_gid_score(const struct gid_entry *entry, const union ip_address *source)
{
    bool link_local = entry->gid.raw[0] == 0xfe;
    bool same_family = gid_is_ipv4(&entry->gid) == (source->any.sa_family == AF_INET);
    return 1 + 8 * matches_gid(source, &entry->gid) + 4 * same_family + 2 * !link_local +
           (entry->type == GID_ROCE_V2);
}

/* Selects the best GID for the source address. The passive side passes `peer_gid`, whose type and
 * address family must match. */
int cm_select_gid(struct cm_id *id, const struct gid_entry *peer_gid)
{
    const struct settings *settings = &id->device->context->settings;
    int best_score = 0;
    for (int index = 0; index < MAX_GIDS; index++) {
        const struct gid_entry *entry = &settings->gids[index];
        bool usable = peer_gid ? entry->type == peer_gid->type &&
                                     gid_is_ipv4(&entry->gid) == gid_is_ipv4(&peer_gid->gid)
                               : entry->type != GID_NONE;
        if (usable && compute_gid_score(entry, &id->local.source) > best_score) {
            best_score = compute_gid_score(entry, &id->local.source);
            id->gid_index = index;
            id->local.gid = *entry;
        }
    }
    return best_score && settings->port_state == IBV_PORT_ACTIVE ? 0 : ENETUNREACH;
}

/* Replaces a wildcard source with the address that routing would select. */
void cm_select_source_address(struct cm_id *id)
{
    union ip_address *source = &id->local.source;
    const union ibv_gid *gid = &id->local.gid.gid;
    if (!ip_is_wildcard(source))
        return;
    in_port_t port = source->v4.sin_port;
    *source = id->local.destination;
    source->v4.sin_port = port;
    if (is_host_address(*source))
        return;
    if (source->any.sa_family == AF_INET)
        memcpy(&source->v4.sin_addr, &gid->raw[12], sizeof source->v4.sin_addr);
    else
        memcpy(&source->v6.sin6_addr, gid, sizeof *gid);
}

/* Copies the current addresses and path to the public `verbs.route`. */
void cm_publish_route(struct cm_id *id)
{
    struct rdma_route *route = &id->verbs.route;
    route->addr.src_sin6 = id->local.source.v6;
    route->addr.dst_sin6 = id->local.destination.v6;
    route->addr.addr.ibaddr = (struct rdma_ib_addr){id->local.gid.gid, id->remote.gid.gid, 0xffff};
    if (id->state < STATE_ROUTE_RESOLVED || id->state == STATE_LISTENING ||
        cm_get_link_type(id) == LINK_IWARP)
        return;
    id->path = (struct ibv_sa_path_rec){.sgid = id->local.gid.gid,
                                        .dgid = id->remote.gid.gid,
                                        .slid = htons(id->local.lid),
                                        .dlid = htons(id->remote.lid),
                                        .reversible = 1,
                                        .pkey = 0xffff,
                                        .mtu = id->local.mtu};
    route->path_rec = &id->path;
    route->num_paths = 1;
}

socklen_t cm_build_socket_address(struct sockaddr_un *name, const struct cm_id *id, uint16_t port)
{
    char prefix[16];
    snprintf(prefix, sizeof prefix, "cm-%x", id->verbs.ps);
    return build_socket_address(name, prefix, port);
}

__be16 rdma_get_src_port(struct rdma_cm_id *id)
{
    return id->route.addr.src_sin.sin_port;
}

__be16 rdma_get_dst_port(struct rdma_cm_id *id)
{
    return id->route.addr.dst_sin.sin_port;
}

/* One allocation holds a result and its addresses. */
struct address_info {
    struct rdma_addrinfo verbs;
    union ip_address source, destination;
};

static int resolve_name(const char *node, const char *service, const struct rdma_addrinfo *hints,
                        union ip_address *address)
{
    struct addrinfo *results,
        socket_hints = {
            .ai_flags = (hints->ai_flags & RAI_PASSIVE ? AI_PASSIVE : 0) |
                        (hints->ai_flags & RAI_NUMERICHOST ? AI_NUMERICHOST : 0),
            .ai_family = hints->ai_family,
            .ai_socktype = SOCK_STREAM,
        };
    int error = getaddrinfo(node, service, &socket_hints, &results);
    if (error)
        return error;
    memcpy(address, results->ai_addr, get_sockaddr_length(results->ai_addr));
    freeaddrinfo(results);
    return 0;
}

static void set_address_pointers(struct address_info *info)
{
    struct rdma_addrinfo *verbs = &info->verbs;
    if ((verbs->ai_src_len = get_sockaddr_length(&info->source.any)))
        verbs->ai_src_addr = &info->source.any;
    if ((verbs->ai_dst_len = get_sockaddr_length(&info->destination.any)))
        verbs->ai_dst_addr = &info->destination.any;
    verbs->ai_family = info->destination.any.sa_family ?: info->source.any.sa_family;
}

int rdma_getaddrinfo(const char *node, const char *service, const struct rdma_addrinfo *hints,
                     struct rdma_addrinfo **result)
{
    if (!node && !service && !hints)
        return fail_with_minus_one(EINVAL);
    static const struct rdma_addrinfo no_hints;
    hints = hints ?: &no_hints;
    struct address_info *info = calloc(1, sizeof *info);
    if (!info)
        return -1;
    if (hints->ai_src_len)
        memcpy(&info->source, hints->ai_src_addr, get_sockaddr_length(hints->ai_src_addr));
    if (hints->ai_dst_len)
        memcpy(&info->destination, hints->ai_dst_addr, get_sockaddr_length(hints->ai_dst_addr));
    union ip_address *lookup_target =
        hints->ai_flags & RAI_PASSIVE ? &info->source : &info->destination;
    int error = node || service ? resolve_name(node, service, hints, lookup_target) : 0;
    if (error) {
        free(info);
        return error;
    }
    bool datagram = hints->ai_qp_type == IBV_QPT_UD || hints->ai_port_space == RDMA_PS_UDP;
    info->verbs.ai_flags = hints->ai_flags & RAI_PASSIVE;
    info->verbs.ai_qp_type = hints->ai_qp_type ?: datagram ? IBV_QPT_UD : IBV_QPT_RC;
    info->verbs.ai_port_space = hints->ai_port_space ?: datagram ? RDMA_PS_UDP : RDMA_PS_TCP;
    set_address_pointers(info);
    *result = &info->verbs;
    return 0;
}

void rdma_freeaddrinfo(struct rdma_addrinfo *info)
{
    free(info);
}
