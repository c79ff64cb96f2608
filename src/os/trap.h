/* Write traps: how a range is watched, or remapped, without losing what another thread writes.
 *
 * A trap makes its range read-only. The first write to it clears the trap, in a handler of SIGSEGV,
 * and then goes ahead. So while a trap is still set, nobody has written. A system call that writes
 * there fails with EFAULT instead. Reading is never held up.
 *
 * Faults that are not a trap's go to whoever handled them before. */
#ifndef EBB_OS_TRAP_H
#define EBB_OS_TRAP_H

#include <stdbool.h>

#include "base/list.h"
#include "ebbtide/status.h"

/* All zeros is a trap that is not set. One that is set must be cleared before its range goes. */
typedef struct ebb_trap {
    ebb_link link;
    char *address;
    size_t size_bytes;
    _Atomic bool set;
} ebb_trap;

ebb_status ebb_os_trap_set(ebb_trap *trap, void *address, size_t size_bytes);
void ebb_os_trap_clear(ebb_trap *trap);
void ebb_os_trap_clear_all(void);

/* Makes writers wait until ebb_os_trap_thaw(); meanwhile the caller may use no other trap. The
 * first sets the trap as well. The second does nothing, and is false, unless it is still set. */
ebb_status ebb_os_trap_freeze(ebb_trap *trap, void *address, size_t size_bytes);
bool ebb_os_trap_freeze_if_set(ebb_trap *trap);

/* Clears the trap, and lets writers go on. With `remapped` its range is writable already. */
void ebb_os_trap_thaw(ebb_trap *trap, bool remapped);

/* No trap was set or frozen at the fork. */
void ebb_os_trap_in_forked_child(void);

#endif
