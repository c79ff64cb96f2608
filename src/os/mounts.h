/* The table of mounts, /proc/self/mountinfo. */
#ifndef EBB_OS_MOUNTS_H
#define EBB_OS_MOUNTS_H

#include <stdbool.h>

typedef struct ebb_mount {
    const char *top; /* the folder of the filesystem that is mounted */
    const char *point;
    const char *filesystem;
    const char *options;
} ebb_mount;

/* Takes the next sound line off the table's text, which it cuts up. False at the end. */
bool ebb_os_mounts_next(char **table, ebb_mount *mount);

#endif
