#include "base/options.h"

#include <string.h>

#include "base/error.h"
#include "base/numbers.h"

/* No option struct comes near this: a larger size is uninitialised memory. */
#define LARGEST_STRUCT_BYTES (4 * EBB_KIB)

static ebb_status check_prefix(const void *theirs, const char *type) {
    EBB_TRY(ebb_check_given(theirs, type));
    size_t their_bytes = *(const size_t *)theirs;
    if (their_bytes < sizeof their_bytes || their_bytes > LARGEST_STRUCT_BYTES) {
        return ebb_fail(EBB_INVALID, "set struct_size to sizeof(%s); it is %zu", type, their_bytes);
    }
    return EBB_OK;
}

ebb_status ebb_options_copy(void *ours, size_t our_bytes, const void *theirs, const char *type) {
    EBB_TRY(check_prefix(theirs, type));
    size_t their_bytes = *(const size_t *)theirs;
    for (size_t i = our_bytes; i < their_bytes; i++) {
        if (((const char *)theirs)[i] != 0) {
            return ebb_fail(EBB_UNSUPPORTED, "the %s sets options that need a newer Ebbtide", type);
        }
    }
    memset(ours, 0, our_bytes);
    memcpy(ours, theirs, ebb_min(our_bytes, their_bytes));
    return EBB_OK;
}

ebb_status ebb_options_fill(void *theirs, const void *ours, size_t our_bytes, const char *type) {
    EBB_TRY(check_prefix(theirs, type));
    size_t their_bytes = *(size_t *)theirs;
    memcpy(theirs, ours, ebb_min(our_bytes, their_bytes));
    *(size_t *)theirs = their_bytes;
    return EBB_OK;
}
