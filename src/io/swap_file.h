/* One swap file: making it, setting space aside in it, and putting its failures into words. */
#ifndef EBB_IO_SWAP_FILE_H
#define EBB_IO_SWAP_FILE_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "ebbtide/status.h"

typedef struct ebb_swap_file {
    char *folder;
    int descriptor;
    uint64_t device;
    size_t alignment_bytes;
    bool direct;
    bool in_memory;
    bool copies_on_write;
    /* Nothing is reserved, written or being written past this, so setting the file's size to it
     * loses nothing. It grows only under `growth`. */
    _Atomic uint64_t end_offset;
    pthread_mutex_t growth;
} ebb_swap_file;

/* On failure there is nothing to close. */
ebb_status ebb_swap_file_open(ebb_swap_file *file, const char *folder, bool try_direct);
void ebb_swap_file_close(ebb_swap_file *file);

ebb_status ebb_swap_file_reserve(ebb_swap_file *file, uint64_t offset, uint64_t size_bytes);

/* Must come before any write that ends at `end_offset`. */
void ebb_swap_file_expect_write(ebb_swap_file *file, uint64_t end_offset);

/* Writes out what the page cache holds of the file, and drops what is not mapped. */
ebb_status ebb_swap_file_drop_cache(const ebb_swap_file *file);

/* How many more bytes could be reserved now, were there `sharers` such files on its filesystem.
 * More than any disk has if there is no telling. */
uint64_t ebb_swap_file_free_bytes(const ebb_swap_file *file, size_t sharers);

/* A filesystem that copies on write honors no reservation. Fails with EBB_DISK_FULL if this is one,
 * and has no room to overwrite `size_bytes`, with some to spare. */
ebb_status ebb_swap_file_check_room(const ebb_swap_file *file, uint64_t size_bytes);

/* Raises the error for `errnum`, met on trying to `verb` so many bytes. */
ebb_status ebb_swap_file_fail(const ebb_swap_file *file, int errnum, const char *verb,
                              uint64_t size_bytes);

#endif
