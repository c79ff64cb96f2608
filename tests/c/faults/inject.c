#include "inject.h"

#include <errno.h>
#include <pthread.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <unistd.h>

#include "base/error.h"
#include "base/numbers.h"
#include "io/transfer.h"
#include "os/file.h"
#include "os/process.h"
#include "os/ring.h"
#include "os/trap.h"

enum {
    MOST_HEAP_BLOCKS = 4096,
    DAMAGED_BYTES = 4096
};

static _Atomic fault_kind armed_kind;
static atomic_bool armed;
static atomic_bool persists;
static atomic_long calls_left;
static _Atomic int64_t mapped_bytes;
static pthread_mutex_t heap_lock = PTHREAD_MUTEX_INITIALIZER;
static void *heap_blocks[MOST_HEAP_BLOCKS];
static size_t heap_block_count;

void inject_arm(fault_kind kind, long nth, bool persistent) {
    armed_kind = kind;
    persists = persistent;
    calls_left = nth;
    armed = true;
}

void inject_heal(void) {
    armed = false;
}

bool inject_has_struck(void) {
    return calls_left <= 0;
}

int64_t inject_mapped_bytes(void) {
    return mapped_bytes;
}

size_t inject_heap_block_count(void) {
    return heap_block_count;
}

static bool strikes(fault_kind kind) {
    if (!armed || armed_kind != kind) {
        return false;
    }
    long left = --calls_left;
    return left == 0 || (left < 0 && persists);
}

bool inject_should_stop(void) {
    return strikes(FAULT_INTERRUPT);
}

/* WRAP(type, name, (parameters), (arguments), failure): `failure` is a condition that has set
 * `result` if it is true. */
#define WRAP(type, name, parameters, arguments, failure)     \
    type __real_##name parameters;                           \
    type __wrap_##name parameters {                          \
        type result = 0;                                     \
        return (failure) ? result : __real_##name arguments; \
    }

/* Allocations */

/* Swaps one entry of the table of what is allocated. The C library's own blocks are not in it. */
static void *replace_block(void *old, void *new) {
    pthread_mutex_lock(&heap_lock);
    for (size_t i = 0; old && i < heap_block_count; i++) {
        if (heap_blocks[i] == old) {
            heap_blocks[i] = heap_blocks[--heap_block_count];
            break;
        }
    }
    if (new &&heap_block_count < MOST_HEAP_BLOCKS) {
        heap_blocks[heap_block_count++] = new;
    }
    pthread_mutex_unlock(&heap_lock);
    return new;
}

#define WRAP_ALLOCATOR(name, parameters, arguments, old)     \
    void *__real_##name parameters;                          \
    void *__wrap_##name parameters {                         \
        if (strikes(FAULT_ALLOCATION)) {                     \
            return NULL;                                     \
        }                                                    \
        (void)replace_block((old), NULL);                    \
        return replace_block(NULL, __real_##name arguments); \
    }

WRAP_ALLOCATOR(malloc, (size_t size), (size), NULL)
WRAP_ALLOCATOR(calloc, (size_t count, size_t size), (count, size), NULL)
WRAP_ALLOCATOR(realloc, (void *old, size_t size), (old, size), old)
WRAP_ALLOCATOR(aligned_alloc, (size_t unit, size_t size), (unit, size), NULL)
WRAP_ALLOCATOR(strdup, (const char *text), (text), NULL)

void __real_free(void *block);
void __wrap_free(void *block) {
    (void)replace_block(block, NULL);
    __real_free(block);
}

WRAP(int, ebb_os_thread_start,
     (pthread_t * thread, const char *name, void *(*run)(void *), void *argument),
     (thread, name, run, argument), (result = -ENOMEM, strikes(FAULT_ALLOCATION)))

void __wrap_ebb_os_thread_nap(void) {
}

/* Mappings */

static ebb_status mapping_failure(void) {
    return strikes(FAULT_MAPPING) ? ebb_fail(EBB_NO_MEMORY, "cannot map: out of memory") : EBB_OK;
}

WRAP(ebb_status, ebb_os_memory_map_zeros, (void *address, size_t size), (address, size),
     result = mapping_failure())
WRAP(ebb_status, ebb_os_memory_map_file,
     (void *address, size_t size, int file, uint64_t offset, bool shared),
     (address, size, file, offset, shared), result = mapping_failure())
WRAP(ebb_status, ebb_os_trap_set, (ebb_trap * trap, void *address, size_t size),
     (trap, address, size), result = mapping_failure())
WRAP(ebb_status, ebb_os_trap_freeze, (ebb_trap * trap, void *address, size_t size),
     (trap, address, size), result = mapping_failure())

ebb_status __real_ebb_os_memory_reserve(size_t size_bytes, void **address);
ebb_status __wrap_ebb_os_memory_reserve(size_t size_bytes, void **address) {
    EBB_TRY(mapping_failure());
    EBB_TRY(__real_ebb_os_memory_reserve(size_bytes, address));
    mapped_bytes += (int64_t)size_bytes;
    return EBB_OK;
}

bool __real_ebb_os_memory_move(void *from, void *to, size_t size_bytes, bool keep_source);
bool __wrap_ebb_os_memory_move(void *from, void *to, size_t size_bytes, bool keep_source) {
    bool moved =
        !strikes(FAULT_MAPPING) && __real_ebb_os_memory_move(from, to, size_bytes, keep_source);
    mapped_bytes -= moved && !keep_source ? (int64_t)size_bytes : 0;
    return moved;
}

void __real_ebb_os_memory_unmap(void *address, size_t size_bytes);
void __wrap_ebb_os_memory_unmap(void *address, size_t size_bytes) {
    __real_ebb_os_memory_unmap(address, size_bytes);
    mapped_bytes -= (int64_t)size_bytes;
}

/* Files. These return a negated errno, or 0. */

static int file_failure(void) {
    return strikes(FAULT_EIO) ? -EIO : strikes(FAULT_ENOSPC) ? -ENOSPC : 0;
}

static int transfer_failure(void) {
    return strikes(FAULT_EINTR) ? -EINTR : file_failure();
}

#define WRAP_FILE(name, parameters, arguments) \
    WRAP(int, name, parameters, arguments, result = file_failure())

WRAP_FILE(ebb_os_file_open_unnamed, (const char *folder), (folder))
WRAP_FILE(ebb_os_file_create_and_unlink, (const char *folder), (folder))
WRAP_FILE(ebb_os_file_inspect, (int file, ebb_os_file_facts *facts), (file, facts))
WRAP_FILE(ebb_os_file_set_direct, (int file, bool direct), (file, direct))
WRAP_FILE(ebb_os_file_allocate, (int file, uint64_t at, uint64_t size), (file, at, size))
WRAP_FILE(ebb_os_file_resize, (int file, uint64_t size), (file, size))
WRAP_FILE(ebb_os_file_write_out, (int file, uint64_t at, uint64_t size), (file, at, size))
WRAP_FILE(ebb_os_file_create, (const char *path), (path))
WRAP_FILE(ebb_os_file_open, (const char *path, uint64_t *size), (path, size))
WRAP_FILE(ebb_os_file_sync, (int file), (file))
WRAP(ebb_status, ebb_os_process_open, (ebb_process * process), (process),
     strikes(FAULT_EIO) && (result = ebb_fail_errno(EBB_UNSUPPORTED, EIO, "no /proc")))

/* Transfers */

static size_t cut_short(size_t size_bytes) {
    size_t half_bytes = ebb_round_up(size_bytes / 2 + 1, (size_t)getpagesize());
    return strikes(FAULT_SHORT) ? ebb_min(half_bytes, size_bytes) : size_bytes;
}

static void flip(bool write, int file, char *buffer, int64_t moved_bytes, uint64_t offset) {
    if (moved_bytes < DAMAGED_BYTES || !strikes(FAULT_FLIP)) {
        return;
    }
    if (!write) {
        buffer[DAMAGED_BYTES - 1] ^= 4;
        return;
    }
    alignas(DAMAGED_BYTES) char damaged[DAMAGED_BYTES];
    for (size_t i = 0; i < sizeof damaged; i++) {
        damaged[i] = (char)(buffer[i] ^ (i == 10));
    }
    if (pwrite(file, damaged, sizeof damaged, (off_t)offset) != sizeof damaged) {
        _exit(1);
    }
}

int64_t __real_ebb_os_file_read(int file, void *buffer, size_t size_bytes, uint64_t offset);
int64_t __wrap_ebb_os_file_read(int file, void *buffer, size_t size_bytes, uint64_t offset) {
    int64_t result = transfer_failure();
    result = result ? result : __real_ebb_os_file_read(file, buffer, cut_short(size_bytes), offset);
    flip(false, file, buffer, result, offset);
    return result;
}

int64_t __real_ebb_os_file_write(int file, const void *buffer, size_t size_bytes, uint64_t offset);
int64_t __wrap_ebb_os_file_write(int file, const void *buffer, size_t size_bytes, uint64_t offset) {
    int64_t result = transfer_failure();
    result =
        result ? result : __real_ebb_os_file_write(file, buffer, cut_short(size_bytes), offset);
    flip(true, file, (char *)buffer, result, offset);
    return result;
}

#ifdef EBB_HAVE_LIBURING
WRAP_FILE(ebb_os_ring_open, (uint32_t depth, ebb_os_ring **ring), (depth, ring))
WRAP(int, ebb_os_ring_enter, (ebb_os_ring * ring), (ring), result = transfer_failure())

/* A transfer that is to fail gets no file, so that it really moves nothing. */
void __real_ebb_os_ring_add(ebb_os_ring *, bool, int, void *, size_t, uint64_t, void *);
void __wrap_ebb_os_ring_add(ebb_os_ring *ring, bool write, int file, void *buffer, size_t size,
                            uint64_t offset, void *tag) {
    file = transfer_failure() ? -1 : file;
    __real_ebb_os_ring_add(ring, write, file, buffer, cut_short(size), offset, tag);
}

void *__real_ebb_os_ring_reap(ebb_os_ring *ring, int64_t *result);
void *__wrap_ebb_os_ring_reap(ebb_os_ring *ring, int64_t *result) {
    ebb_transfer *done = __real_ebb_os_ring_reap(ring, result);
    if (done && *result == -EBADF) {
        *result = armed_kind == FAULT_EIO ? -EIO : armed_kind == FAULT_ENOSPC ? -ENOSPC : -EINTR;
    } else if (done) {
        flip(done->direction == EBB_WRITE, done->range.file->descriptor,
             done->buffer + done->moved_bytes, *result, done->range.offset + done->moved_bytes);
    }
    return done;
}
#endif
