/* Device profiles. They model a driver's features and limits, not its performance. */
#include "core.h"

#define ALL_FEATURES                                                                               \
    .features = ~HAS_SRD, .max_sge = MAX_SGE, .max_sge_rd = MAX_SGE, .device_memory = 128 << 10
#define NVIDIA                                                                                     \
    ALL_FEATURES, .max_inline = 828, .models_hardware = true, .notifies_on_arm = true,             \
        .models_libmlx5 = true
#define INFINIBAND .link_type = LINK_INFINIBAND, .mtu = IBV_MTU_4096, .gids = "0=ib/link"

static const struct profile PROFILES[] = {
    {.name = "default", INFINIBAND, ALL_FEATURES, .max_inline = 512},
    {.name = "null", INFINIBAND, ALL_FEATURES, .max_inline = 512, .discards_data = true},
    {.name = "nvidia-ib", INFINIBAND, NVIDIA},
    {
        .name = "nvidia-roce",
        .link_type = LINK_ROCE,
        NVIDIA,
        .mtu = IBV_MTU_4096,
        .gids = "0=v1/link,1=v2/link,4=v1/ipv4,5=v2/ipv4,8=v1/ipv6,9=v2/ipv6",
        .ece_options = 0x3,
    },
    {
        .name = "broadcom",
        .link_type = LINK_ROCE,
        .features = HAS_UD | HAS_SRQ | HAS_IMMEDIATES,
        .max_inline = 96,
        .max_sge = 6,
        .max_sge_rd = 6,
        .mtu = IBV_MTU_1024,
        .gids = "0=v1/link,1=v2/link,2=v1/ipv4,3=v2/ipv4",
        .models_hardware = true,
    },
    {
        .name = "intel",
        .link_type = LINK_ROCE,
        .features = HAS_UD | HAS_IMMEDIATES,
        .max_inline = 101,
        .max_sge = 13,
        .max_sge_rd = 13,
        .mtu = IBV_MTU_1024,
        .gids = "0=v2/link,1=v2/ipv4",
        .models_hardware = true,
    },
    {
        .name = "iwarp",
        .link_type = LINK_IWARP,
        .max_inline = 48,
        .max_sge = 3,
        .max_sge_rd = 1,
        .mtu = IBV_MTU_1024,
        .gids = "0=ib/mac",
        .socket_buffer_bytes = 1 << 20,
        .models_hardware = true,
    },
    {
        .name = "efa",
        .link_type = LINK_EFA,
        .features = HAS_UD | HAS_SRD | HAS_IMMEDIATES | HAS_WR_API,
        .max_inline = 32,
        .max_sge = 2,
        .max_sge_rd = 1,
        .mtu = IBV_MTU_4096,
        .gids = "0=ib/link",
        .models_hardware = true,
    },
};

const struct profile *find_profile(const char *name)
{
    for (size_t i = 0; i < ARRAY_SIZE(PROFILES); i++)
        if (!strcmp(PROFILES[i].name, name))
            return &PROFILES[i];
    return NULL;
}
