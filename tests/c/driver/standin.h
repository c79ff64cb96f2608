/* A stand-in for libcuda.so.1, and what tests can ask of it. With fronts/ it stands in for HIP's
 * and ACL's libraries too. Link the target ebb_opened, and see opened.h.
 *
 * Each stream runs on a thread of its own. Device addresses are not host addresses, and are never
 * used twice. Fresh and freed device memory holds STANDIN_POISON.
 *
 * Besides running the work, it checks its order. Two accesses to the same bytes of device or pinned
 * memory, one of them a write, must be ordered by a stream, an event wait, or the host's having
 * seen the first one end. If not, that is a *violation*, however they happened to run. So is
 * freeing or unpinning what a stream may still use, and any use of a dead handle or address.
 * All of the host's threads count as one.
 *
 * Events tell a simulated time, so that measured rates are the same in every run. */
#ifndef EBB_STANDIN_H
#define EBB_STANDIN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)

enum {
    STANDIN_POISON = 0xFF /* a NaN in every floating-point type */
};

typedef enum standin_schedule {
    STANDIN_RANDOM, /* work starts after seeded random delays */
    STANDIN_LAZY,   /* only once something waits for it, or keeps asking whether it is done */
    STANDIN_EAGER   /* before its call returns, after what it waits for and nothing else */
} standin_schedule;

/* Zeros give a working device. */
typedef struct standin_options {
    standin_schedule schedule;
    uint64_t seed;
    uint64_t memory_bytes;     /* 0 is 1 GiB */
    uint64_t pin_limit_bytes;  /* pinning more than this is refused; 0 is no limit, 1 refuses all */
    uint64_t link_bytes_per_s; /* in simulated time, each way; 0 is 10 GB/s */
    bool cannot_map;
    bool no_device;
    bool queues_on_host; /* to ACL, launched work is not on its stream until standin_submit() */
} standin_options;

typedef struct standin_counts {
    uint64_t device_bytes, peak_device_bytes;
    uint64_t pinned_bytes, peak_pinned_bytes;
    uint64_t to_host_bytes, to_device_bytes;
    uint64_t pageable_copies;
    uint64_t streams, events, context_holds; /* alive now */
    uint64_t violations;
} standin_counts;

/* A range of device memory, or of mapped host memory by its device address. */
typedef struct standin_access {
    uint64_t address;
    size_t size_bytes;
    bool writes;
} standin_access;

/* Drops all work not yet begun, frees everything, forgets failures and counts, and starts anew. */
void standin_configure(const standin_options *options);

/* Gives one stream a schedule of its own: an eager stream among lazy ones is as early as can be. */
void standin_schedule_stream(void *stream, standin_schedule schedule);

/* Puts a computation on a stream. `run`, which may be NULL, is called on the stream's thread, and
 * `argument` must last until then. `accesses` are copied. */
void standin_launch(void *stream, void (*run)(void *), void *argument,
                    const standin_access *accesses, size_t count);

void standin_submit(void);

/* For a computation: where the bytes at a device address are. A bad range is a violation, and gets
 * poison. */
void *standin_resolve(uint64_t address, size_t size_bytes);

/* The stream is busy for so long in simulated time. */
void standin_busy(void *stream, uint64_t duration_ns);

/* Says that the host reads or writes these bytes now. Only pinned ones are checked. */
void standin_host_access(const void *address, size_t size_bytes, bool writes);

/* The `nth` call from now, counting from 1, of the function `call` (named without its suffix; NULL
 * is any) does nothing and returns `result`, which is given in CUDA's terms. With a result of 0 it
 * is silently left out. standin_break() fails all later ones too, as a real device does after a
 * fault. */
void standin_fail(const char *call, uint64_t nth, unsigned int result);
void standin_break(const char *call, uint64_t nth, unsigned int result);

/* The name of the function that was made to fail, or NULL if its turn has not come. */
const char *standin_failed_call(void);

/* How often a function was called; NULL is all but those that describe an error. */
uint64_t standin_calls(const char *call);

void standin_count(standin_counts *counts);

/* The first violation in words, or NULL. */
const char *standin_violation(void);

/* How many contexts the calling thread has pushed and not popped. */
int standin_context_depth(void);

/* What HIP and ACL keep for the calling thread. To launch with an error there is a violation. */
int standin_thread_device(void);
bool standin_thread_has_error(void);

#pragma GCC visibility pop

#endif
