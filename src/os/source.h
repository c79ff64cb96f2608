/* The source of a long copy. If it is a mapping of a file, each page that is read joins the
 * resident size. So such pages are shed behind the copy, and keep their contents. Nobody may be
 * writing there, or changing what is mapped there. */
#ifndef EBB_OS_SOURCE_H
#define EBB_OS_SOURCE_H

#include "os/process.h"

/* What /proc/self/maps says of the mapping that the copy has reached. */
typedef struct ebb_source_mapping {
    uintptr_t start;
    uintptr_t end;
    uint64_t offset;
    bool of_file;
    bool shared;
    int descriptor; /* of a private mapping's file, or -1 */
} ebb_source_mapping;

typedef struct ebb_source {
    const ebb_process *process;
    uintptr_t start;
    uintptr_t copied_end;
    /* These two are needed only where the kernel does not show page tables. */
    ebb_source_mapping mapping;
    uintptr_t clean_start; /* from here to `copied_end`, no page differs from its file */
} ebb_source;

ebb_source ebb_os_source_open(const ebb_process *process, const void *address);

/* The first `copied_bytes` have been read by now. */
void ebb_os_source_shed(ebb_source *source, size_t copied_bytes);

void ebb_os_source_close(ebb_source *source);

#endif
