/* Raising errors: every failure sets the message that ebb_last_error() returns. */
#ifndef EBB_BASE_ERROR_H
#define EBB_BASE_ERROR_H

#include "ebbtide/status.h"

enum {
    EBB_MESSAGE_BYTES = 768
};

/* An error kept to be raised later, or on another thread. */
typedef struct ebb_error {
    ebb_status status;
    char message[EBB_MESSAGE_BYTES];
} ebb_error;

/* Sets the message; with a nonzero `errnum` the system's words for it follow a colon. The
 * arguments may include ebb_last_error() itself. */
void ebb_set_message(int errnum, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Macros, so that static analysis sees which status a failing path returns. */
#define ebb_fail(status, ...) (ebb_set_message(0, __VA_ARGS__), (status))
#define ebb_fail_errno(status, errnum, ...) (ebb_set_message((errnum), __VA_ARGS__), (status))
#define ebb_out_of_memory(what) ebb_fail(EBB_NO_MEMORY, "out of memory for %s", (what))

static inline ebb_status ebb_check_given(const void *pointer, const char *name) {
    return pointer ? EBB_OK : ebb_fail(EBB_INVALID, "%s is NULL", name);
}

/* Returns a failure to the caller. For functions with nothing to clean up. */
#define EBB_TRY(call)                     \
    do {                                  \
        ebb_status tried_status = (call); \
        if (tried_status != EBB_OK) {     \
            return tried_status;          \
        }                                 \
    } while (0)

/* Keeps `status` and this thread's message in `error`, unless it already holds a failure. */
void ebb_error_keep(ebb_error *error, ebb_status status);

/* Makes the kept failure this thread's, empties `error`, and returns the status. */
ebb_status ebb_error_raise(ebb_error *error);

#endif
