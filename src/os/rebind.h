/* Redirects what one loaded library imports, leaving the rest of the process alone. */
#ifndef EBB_OS_REBIND_H
#define EBB_OS_REBIND_H

#include "ebbtide/status.h"

typedef void (*ebb_function)(void);

/* Points every slot through which the library with this file name reaches `symbol` at
 * `replacement`. Fails if the library is not loaded or has no such slot. */
ebb_status ebb_os_rebind(const char *library, const char *symbol, ebb_function replacement);

/* The function that the loader binds that library's `symbol` to, whatever its slots hold now. */
ebb_status ebb_os_find_import(const char *library, const char *symbol, ebb_function *found);

#endif
