/* What the kernel knows about this process's memory, and about its children. */
#ifndef EBB_OS_PROCESS_H
#define EBB_OS_PROCESS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "ebbtide/status.h"

/* Files of /proc, kept open because they are read at every hook. */
typedef struct ebb_process {
    int statm;
    int pagemap; /* -1 where the kernel does not show page tables */
} ebb_process;

typedef struct ebb_usage {
    size_t resident_bytes;
    size_t file_bytes; /* the part of that which files back */
    uint64_t major_faults;
} ebb_usage;

ebb_status ebb_os_process_open(ebb_process *process);
void ebb_os_process_close(ebb_process *process);
ebb_status ebb_os_process_usage(const ebb_process *process, ebb_usage *usage);

/* By how much that resident size falls short now, or 0 where there is no telling. Each processor
 * holds back part of the kernel's count. This walks all page tables, and so is slow. */
size_t ebb_os_process_lag_bytes(const ebb_process *process);

/* What of a range is mapped in. A page of a private mapping is the process's own once it has been
 * written to, even while it is swapped out. */
typedef struct ebb_presence {
    size_t file_bytes;
    size_t own_bytes;
} ebb_presence;

/* False where there is no telling. */
bool ebb_os_process_presence(const ebb_process *process, const void *address, size_t size_bytes,
                             ebb_presence *presence);

/* Copies the process's own pages of a range, and all where there is no telling. True if that
 * changed `to`. `*touched` is set if the range has pages of either kind. */
bool ebb_os_process_copy_own_pages(const ebb_process *process, const char *from, char *to,
                                   size_t size_bytes, bool *touched);

/* Whether the page at an address is mapped in from a file. */
bool ebb_os_process_is_file_page(const ebb_process *process, const void *address);

/* Takes the file pages of a range out of the resident size, and keeps their contents. Unlike paging
 * out, it also works on those that another mapping shares. Nobody may be writing there. */
void ebb_os_process_shed_file_pages(const ebb_process *process, const void *address,
                                    size_t size_bytes);

size_t ebb_os_mapping_limit(void);

/* A pipe whose writing end only a forked child keeps: it hangs up when that child and its own
 * children have all ended or called exec. Open it before the fork, and arm it in the parent. */
typedef struct ebb_child_watch {
    int ends[2];
} ebb_child_watch;

bool ebb_os_child_watch_open(ebb_child_watch *watch);
void ebb_os_child_watch_arm(ebb_child_watch *watch);
bool ebb_os_child_watch_ended(const ebb_child_watch *watch);

/* Closes the reading end. In the child the other stays open, which is what the parent watches. */
void ebb_os_child_watch_close(ebb_child_watch *watch);

#endif
