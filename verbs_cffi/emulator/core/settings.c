/* Reads the EMU0_* environment variables, which docs/emulator.md describes. */
#include <arpa/inet.h>
#include <ctype.h>
#include <stdio.h>

#include "core.h"

#define ONE_HOUR_NS UINT64_C(3600000000000)

static const char *get_variable(const char *name, const char *fallback)
{
    const char *value = getenv(name);
    return value && *value ? value : fallback;
}

static bool report_invalid_value(const char *name, const char *expected)
{
    fprintf(stderr, "emu0: %s=%s: expected %s\n", name, get_variable(name, ""), expected);
    return false;
}

static int find_index(const char *name, const char *const *names, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (names[i] && !strcmp(names[i], name))
            return i;
    return -1;
}

static bool read_number(const char *name, const char *fallback, uint64_t max, uint64_t *number)
{
    const char *text = get_variable(name, fallback);
    char *end, expected[64];
    errno = 0;
    *number = strtoull(text, &end, 10);
    if (isdigit((unsigned char)*text) && !*end && !errno && *number <= max)
        return true;
    snprintf(expected, sizeof expected, "an integer from 0 to %llu", (unsigned long long)max);
    return report_invalid_value(name, expected);
}

static bool read_profile(struct settings *settings)
{
    settings->profile = find_profile(get_variable("EMU0_PROFILE", "default"));
    return settings->profile || report_invalid_value("EMU0_PROFILE", "the name of a profile");
}

static bool read_mtu(struct settings *settings)
{
    static const char *const sizes[] = {NULL, "256", "512", "1024", "2048", "4096"};
    int mtu = find_index(get_variable("EMU0_MTU", sizes[settings->profile->mtu]), sizes,
                         ARRAY_SIZE(sizes));
    settings->mtu = mtu;
    return mtu > 0 || report_invalid_value("EMU0_MTU", "256, 512, 1024, 2048 or 4096");
}

static bool read_port_state(struct settings *settings)
{
    static const char *const states[] = {NULL, "down", "init", "armed", "active"};
    int state = find_index(get_variable("EMU0_PORT_STATE", "active"), states, ARRAY_SIZE(states));
    settings->port_state = state;
    return state > 0 || report_invalid_value("EMU0_PORT_STATE", "down, init, armed or active");
}

/* A keyword expands to an address that contains the node id, in a range that no host uses. */
static bool parse_address(const char *text, union ibv_gid *gid)
{
    static const char *const keywords[] = {"link", "ipv4", "ipv6", "mac"};
    static const char *const prefixes[] = {"fe80::200:0:0:0", "::ffff:198.18.0.0",
                                           "2001:db8::", "200::"};
    int keyword = find_index(text, keywords, ARRAY_SIZE(keywords));
    if (keyword < 0) {
        gid->raw[10] = gid->raw[11] = 0xff;
        return inet_pton(AF_INET, text, &gid->raw[12]) == 1 || inet_pton(AF_INET6, text, gid) == 1;
    }
    inet_pton(AF_INET6, prefixes[keyword], gid);
    uint16_t id = htons(self.node->id);
    memcpy(&gid->raw[strcmp(text, "mac") ? 14 : 4], &id, sizeof id);
    return true;
}

static bool read_gids(struct settings *settings)
{
    static const char *const types[] = {
        [GID_IB] = "ib", [GID_ROCE_V1] = "v1", [GID_ROCE_V2] = "v2"};
    const char *text = get_variable("EMU0_GIDS", settings->profile->gids);
    if (!strcmp(text, "none"))
        return true;
    while (*text) {
        char digits[3], type_name[3], address[INET6_ADDRSTRLEN];
        int parsed_length = 0, type = -1, index = MAX_GIDS;
        if (sscanf(text, "%2[0-9]=%2[^/]/%45[^,]%n", digits, type_name, address, &parsed_length) ==
            3) {
            index = atoi(digits);
            type = find_index(type_name, types, ARRAY_SIZE(types));
        }
        if (type < 0 || index >= MAX_GIDS || !parse_address(address, &settings->gids[index].gid))
            return report_invalid_value("EMU0_GIDS",
                                        "entries such as 5=v2/192.0.2.1, with an index below 16");
        settings->gids[index].type = type;
        text += parsed_length + (text[parsed_length] == ',');
    }
    return true;
}

static bool read_fault(void)
{
    return configure_fault(get_variable("EMU0_FAIL", "")) ||
           report_invalid_value("EMU0_FAIL",
                                "VERB:N with a control-path verb, such as ibv_create_qp:2");
}

static bool read_disturbance(struct disturbance *disturbance)
{
    return read_number("EMU0_DISTURBANCE_PERIOD_NS", "0", ONE_HOUR_NS, &disturbance->period_ns) &&
           read_number("EMU0_DISTURBANCE_LENGTH_NS", "0", ONE_HOUR_NS, &disturbance->length_ns) &&
           read_number("EMU0_DISTURBANCE_RATE_PERCENT", "0", 100, &disturbance->rate_percent) &&
           (!disturbance->length_ns || disturbance->length_ns < disturbance->period_ns ||
            report_invalid_value("EMU0_DISTURBANCE_LENGTH_NS",
                                 "less than EMU0_DISTURBANCE_PERIOD_NS"));
}

int read_settings(struct settings *settings)
{
    memset(settings, 0, sizeof *settings);
    bool valid =
        read_profile(settings) && read_mtu(settings) && read_port_state(settings) &&
        read_gids(settings) && read_fault() && read_disturbance(&settings->disturbance) &&
        read_number("EMU0_PART_ID", "0", UINT16_MAX, &settings->part_id) &&
        read_number("EMU0_LINK_LIFE_NS", "0", INFINITE_NS / 4, &settings->link_lifetime_ns) &&
        read_number("EMU0_RATE_BPS", "0", 1000000000000000, &settings->rate_bps) &&
        read_number("EMU0_DELAY_NS", "0", ONE_HOUR_NS, &settings->delay_ns) &&
        read_number("EMU0_LOSS_PPB", "0", 1000000000, &settings->loss_ppb) &&
        read_number("EMU0_SEED", "1", UINT64_MAX, &settings->seed);
    return valid ? 0 : EINVAL;
}
