/* The layout of the descriptors that libefa and the device exchange. rdma-core installs no header.
 */
#pragma once

#include <stdint.h>

enum { INLINE_BYTES = 32, SEND_SEGMENTS = 2, KEY_MASK = 0xffffff };
enum { OPCODE_SEND = 0, OPCODE_READ = 1, OPCODE_MASK = 0xf };
enum { WQE_HAS_IMMEDIATE = 1 << 4, WQE_IS_INLINE = 1 << 5 };
enum { CQE_SEND = 1 << 1, CQE_RECEIVE = 2 << 1, CQE_HAS_IMMEDIATE = 1 << 3 };
#define RECEIVE_IS_LAST (1u << 31)

enum status {
    STATUS_OK = 0,
    STATUS_FLUSHED = 1,
    STATUS_UNSUPPORTED_OPCODE = 3,
    STATUS_INVALID_AH = 4,
    STATUS_INVALID_LKEY = 5,
    STATUS_LOCAL_LENGTH = 6,
    STATUS_REMOTE_ADDRESS = 7,
    STATUS_REMOTE_ABORT = 8,
    STATUS_INVALID_DESTINATION = 9,
    STATUS_RNR = 10,
    STATUS_REMOTE_LENGTH = 11,
    STATUS_UNKNOWN_PEER = 14,
};

struct segment {
    uint32_t length, key;
    uint64_t address;
};

struct send_wqe {
    uint16_t request_id;
    uint8_t control, ring_flags;
    uint16_t destination_qp;
    uint16_t length; /* bytes if inline, otherwise segments */
    uint32_t immediate;
    uint16_t ah, unused;
    uint32_t qkey, padding[3];
    union {
        struct segment segments[SEND_SEGMENTS];
        char inline_data[INLINE_BYTES];
        struct {
            struct segment remote, local;
        } read;
    };
};

/* One for each segment of a receive. Only the first has the request_id. */
struct receive_descriptor {
    uint64_t address;
    uint16_t request_id, length;
    uint32_t key_and_flags;
};

struct cqe {
    uint16_t request_id;
    uint8_t status, flags; /* bit 0 of flags is the phase */
    uint16_t qp_number, length, ah, source_qp;
    uint32_t immediate;
};

_Static_assert(sizeof(struct send_wqe) == 64 && sizeof(struct cqe) == 16, "descriptor sizes");
