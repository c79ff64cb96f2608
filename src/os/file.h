/* System calls on files. Those that can fail return a negated errno. None raises SIGXFSZ:
 * going past the file size limit is -EFBIG. */
#ifndef EBB_OS_FILE_H
#define EBB_OS_FILE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct ebb_os_file_facts {
    uint64_t free_bytes; /* on its filesystem; UINT64_MAX where that does not tell */
    uint64_t allocated_bytes;
    uint64_t device;
    bool in_memory;
    bool copies_on_write;
} ebb_os_file_facts;

/* Both return the descriptor of a private file with no name. The second gives it one briefly. */
int ebb_os_file_open_unnamed(const char *folder);
int ebb_os_file_create_and_unlink(const char *folder);

/* Returns the descriptor of a new file, for writing. Never opens one that exists. */
int ebb_os_file_create(const char *path);

/* Returns a descriptor for reading from start to end. */
int ebb_os_file_open(const char *path, uint64_t *size_bytes);

int ebb_os_file_duplicate(int descriptor);
void ebb_os_file_close(int descriptor);

int ebb_os_file_inspect(int descriptor, ebb_os_file_facts *facts);

/* Asks a filesystem that copies on write to overwrite this file in place. It must be empty. */
void ebb_os_file_prefer_overwriting(int descriptor);

/* What O_DIRECT needs of addresses and offsets, and at least a page. */
size_t ebb_os_file_alignment_bytes(int descriptor);

/* Switches O_DIRECT on, or else both it and read-ahead off. */
int ebb_os_file_set_direct(int descriptor, bool direct);

/* RLIMIT_FSIZE, or UINT64_MAX. */
uint64_t ebb_os_file_limit_bytes(void);

int ebb_os_file_allocate(int descriptor, uint64_t offset, uint64_t size_bytes);
int ebb_os_file_resize(int descriptor, uint64_t size_bytes);
int ebb_os_file_punch(int descriptor, uint64_t offset, uint64_t size_bytes);

/* One attempt each: they return the bytes moved, which may be too few. */
int64_t ebb_os_file_read(int descriptor, void *buffer, size_t size_bytes, uint64_t offset);
int64_t ebb_os_file_write(int descriptor, const void *buffer, size_t size_bytes, uint64_t offset);

/* Write a range's dirty pages and wait; drop its clean ones. A size of 0 reaches to the end. */
int ebb_os_file_write_out(int descriptor, uint64_t offset, uint64_t size_bytes);
void ebb_os_file_drop_cache(int descriptor, uint64_t offset, uint64_t size_bytes);

/* Starts writing a range's dirty pages, where the system can. Failures show when it is awaited. */
void ebb_os_file_start_write_out(int descriptor, uint64_t offset, uint64_t size_bytes);

/* Returns once the file would survive a loss of power. */
int ebb_os_file_sync(int descriptor);

#endif
