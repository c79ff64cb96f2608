#ifndef EBB_STORE_COUNTS_H
#define EBB_STORE_COUNTS_H

#include <stddef.h>
#include <stdint.h>

/* For the movable blocks of one role. */
typedef struct ebb_role_counts {
    size_t resident_bytes; /* with fetches under way */
    size_t absent_bytes;
    size_t peak_resident_bytes;
    size_t peak_absent_bytes;
    size_t peak_bytes;    /* of the two together */
    uint64_t total_bytes; /* all that ever became movable */
    uint64_t read_bytes;
    uint64_t written_bytes;
} ebb_role_counts;

#endif
