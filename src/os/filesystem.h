/* What kind of filesystem a folder is on, as far as that matters to swap space. */
#ifndef EBB_OS_FILESYSTEM_H
#define EBB_OS_FILESYSTEM_H

#include <stdbool.h>
#include <stdint.h>

/* Where files are kept, from the best place for swap space to the worst. */
typedef enum ebb_medium {
    EBB_MEDIUM_DISK,
    EBB_MEDIUM_RELAYED, /* a program or the host of a virtual machine serves them, from anywhere */
    EBB_MEDIUM_NETWORK,
    EBB_MEDIUM_MEMORY
} ebb_medium;

typedef struct ebb_filesystem {
    ebb_medium medium;
    bool copies_on_write; /* so an overwrite takes new space, whatever was reserved */
} ebb_filesystem;

/* By the type that statfs() gives. An unknown one passes for an ordinary disk. */
ebb_filesystem ebb_os_filesystem_of_type(uint32_t type);

/* Of a folder that exists. `root` is the folder that holds /proc: "" but in tests. */
ebb_medium ebb_os_folder_medium(const char *root, const char *folder);

#endif
