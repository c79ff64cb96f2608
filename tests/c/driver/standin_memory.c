/* Device memory, pinned memory, and the copies and computations that use them. */
#include <stdlib.h>
#include <string.h>

#include "standin_internal.h"

/* No process has memory at such an address, so a host that follows one crashes. */
#define FIRST_ADDRESS ((uint64_t)0x00DE << 48)
#define ADDRESS_STEP ((uint64_t)1 << 20)

typedef enum region_kind {
    ALLOCATED,
    PINNED,
    SCRATCH /* poison that stands for a bad range */
} region_kind;

typedef struct region {
    struct region *next;
    region_kind kind;
    uint64_t address; /* the device's; 0 if it has none */
    unsigned char *bytes;
    size_t size_bytes;
    bool dead;
    history past;
} region;

/* One side of a copy. Pageable memory has no region. */
typedef struct place {
    region *region;
    unsigned char *bytes;
} place;

typedef struct copy {
    place to, from; /* from nowhere, it fills with `value` */
    size_t size_bytes;
    unsigned char value;
    unsigned char staged[];
} copy;

static region *living;
static region *retired; /* kept until no stream has work, which might still point at them */
static uint64_t next_address = FIRST_ADDRESS;

static void free_regions(region **list) {
    while (*list) {
        region *gone = *list;
        *list = gone->next;
        if (gone->kind == ALLOCATED || gone->kind == SCRATCH) {
            free(gone->bytes);
        }
        free(gone->past.accesses);
        free(gone);
    }
}

void memory_reset(void) {
    free_regions(&living);
    free_regions(&retired);
}

static void count_in(uint64_t *now, uint64_t *peak, size_t size_bytes) {
    *now += size_bytes;
    *peak = *now > *peak ? *now : *peak;
}

static region *add_region(region **list, region_kind kind, uint64_t address, void *bytes,
                          size_t size_bytes) {
    region *added = must_allocate(sizeof *added);
    *added = (region){
        .next = *list, .kind = kind, .address = address, .bytes = bytes, .size_bytes = size_bytes};
    *list = added;
    if (kind == PINNED) {
        count_in(&counted.pinned_bytes, &counted.peak_pinned_bytes, size_bytes);
    } else if (kind != SCRATCH) {
        count_in(&counted.device_bytes, &counted.peak_device_bytes, size_bytes);
    }
    return added;
}

static void retire(region *gone) {
    region **link = &living;
    while (*link != gone) {
        link = &(*link)->next;
    }
    *link = gone->next;
    *(gone->kind == PINNED ? &counted.pinned_bytes : &counted.device_bytes) -= gone->size_bytes;
    gone->dead = true;
    gone->next = retired;
    retired = gone;
    if (streams_idle()) {
        free_regions(&retired);
    }
}

static uint64_t fresh_address(size_t size_bytes) {
    uint64_t address = next_address;
    next_address += (size_bytes / ADDRESS_STEP + 2) * ADDRESS_STEP;
    return address;
}

static void *poison(size_t size_bytes) {
    return memset(must_allocate(size_bytes + 1), STANDIN_POISON, size_bytes);
}

static bool within(uint64_t address, size_t size_bytes, uint64_t start, size_t limit_bytes) {
    return address >= start && address - start < limit_bytes &&
           size_bytes <= limit_bytes - (address - start);
}

/* Its region is NULL, and that is a violation, unless the range lies in one that is alive. */
static place on_device(uint64_t address, size_t size_bytes, const char *what) {
    for (region *each = living; each; each = each->next) {
        if (each->address && within(address, size_bytes, each->address, each->size_bytes)) {
            return (place){each, each->bytes + (address - each->address)};
        }
    }
    violate("%s uses %zu bytes at %#llx, which are freed or were never the device's", what,
            size_bytes, (unsigned long long)address);
    return (place){0};
}

bool memory_is_mapped(uint64_t address) {
    for (const region *each = living; each; each = each->next) {
        if (each->kind == PINNED && each->address &&
            within(address, 1, each->address, each->size_bytes)) {
            return true;
        }
    }
    return false;
}

static region *pinned_overlap(const void *address, size_t size_bytes) {
    uintptr_t begin = (uintptr_t)address;
    for (region *each = living; each; each = each->next) {
        uintptr_t start = (uintptr_t)each->bytes;
        if (each->kind == PINNED && begin < start + each->size_bytes &&
            start < begin + size_bytes) {
            return each;
        }
    }
    return NULL;
}

static void note(place where, const queue *stream, size_t size_bytes, bool writes,
                 const char *what) {
    if (where.region) {
        size_t begin = (size_t)(where.bytes - where.region->bytes);
        history_add(&where.region->past, stream, begin, begin + size_bytes, writes, what);
    }
}

static void note_all(region *whole, const queue *stream, const char *what) {
    history_add(&whole->past, stream, 0, whole->size_bytes, true, what);
}

/* Under the lock, so that neither side can go in the middle. */
static void run_copy(void *argument) {
    const copy *job = argument;
    pthread_mutex_lock(&standin_lock);
    bool to_gone = job->to.region && job->to.region->dead;
    bool from_gone = job->from.region && job->from.region->dead;
    if (!to_gone && job->from.bytes && !from_gone) {
        memcpy(job->to.bytes, job->from.bytes, job->size_bytes);
    } else if (!to_gone) {
        memset(job->to.bytes, from_gone ? STANDIN_POISON : job->value, job->size_bytes);
    }
    pthread_mutex_unlock(&standin_lock);
}

static void submit_copy(queue *stream, copy *job, uint64_t duration_ns, const char *what) {
    stream_advance(stream, duration_ns);
    note(job->from, stream, job->size_bytes, false, what);
    note(job->to, stream, job->size_bytes, true, what);
    stream_submit(stream, run_copy, job, true);
}

static uint64_t link_ns(size_t size_bytes) {
    return (uint64_t)((double)size_bytes * 1e9 / (double)settings.link_bytes_per_s);
}

/* Pageable memory gets the worst that the driver may do. A source is read during the call. A
 * destination is written whenever the stream gets there, and the call promises nothing. */
static ebb_cu_result transfer(bool to_host, void *host, uint64_t address, size_t size_bytes,
                              void *handle) {
    const char *what = to_host ? "a copy to the host" : "a copy to the device";
    queue *stream = stream_find(handle);
    if (!stream || size_bytes == 0) {
        return stream ? EBB_CUDA_SUCCESS : EBB_CUDA_ERROR_INVALID_HANDLE;
    }
    place there = on_device(address, size_bytes, what);
    place here = {pinned_overlap(host, size_bytes), host};
    if (here.region && !within((uintptr_t)host, size_bytes, (uintptr_t)here.region->bytes,
                               here.region->size_bytes)) {
        violate("%s crosses the edge of a pinned range", what);
        return EBB_CUDA_ERROR_INVALID_VALUE;
    }
    if (!there.region || !host) {
        return EBB_CUDA_ERROR_INVALID_VALUE;
    }
    bool stages = !here.region && !to_host;
    copy *job = must_allocate(sizeof *job + (stages ? size_bytes : 0));
    *job = (copy){
        .to = to_host ? here : there, .from = to_host ? there : here, .size_bytes = size_bytes};
    if (stages) {
        job->from.bytes = memcpy(job->staged, host, size_bytes);
    }
    counted.pageable_copies += !here.region;
    *(to_host ? &counted.to_host_bytes : &counted.to_device_bytes) += size_bytes;
    submit_copy(stream, job, link_ns(size_bytes), what);
    return EBB_CUDA_SUCCESS;
}

ebb_cu_result cuMemcpyDtoHAsync_v2(void *to, ebb_cu_address from, size_t size_bytes,
                                   ebb_cu_stream stream) {
    BEGIN_CALL(cuMemcpyDtoHAsync, true)
    return call_end(transfer(true, to, from, size_bytes, stream));
}

ebb_cu_result cuMemcpyHtoDAsync_v2(ebb_cu_address to, const void *from, size_t size_bytes,
                                   ebb_cu_stream stream) {
    BEGIN_CALL(cuMemcpyHtoDAsync, true)
    return call_end(transfer(false, (void *)from, to, size_bytes, stream));
}

ebb_cu_result cuMemsetD8Async(ebb_cu_address to, unsigned char value, size_t size_bytes,
                              ebb_cu_stream stream) {
    BEGIN_CALL(cuMemsetD8Async, true)
    queue *found = stream_find(stream);
    if (!found) {
        return call_end(EBB_CUDA_ERROR_INVALID_HANDLE);
    }
    place there = on_device(to, size_bytes, "a fill");
    if (!there.region) {
        return call_end(EBB_CUDA_ERROR_INVALID_VALUE);
    }
    copy *job = must_allocate(sizeof *job);
    *job = (copy){.to = there, .size_bytes = size_bytes, .value = value};
    submit_copy(found, job, 0, "a fill");
    return call_end(EBB_CUDA_SUCCESS);
}

ebb_cu_result cuMemAlloc_v2(ebb_cu_address *address, size_t size_bytes) {
    BEGIN_CALL(cuMemAlloc, true)
    if (size_bytes == 0) {
        return call_end(EBB_CUDA_ERROR_INVALID_VALUE);
    }
    if (size_bytes > settings.memory_bytes ||
        counted.device_bytes > settings.memory_bytes - size_bytes) {
        return call_end(EBB_CUDA_ERROR_OUT_OF_MEMORY);
    }
    *address =
        add_region(&living, ALLOCATED, fresh_address(size_bytes), poison(size_bytes), size_bytes)
            ->address;
    return call_end(EBB_CUDA_SUCCESS);
}

/* The region of that kind which starts at a device address. */
static region *starting_at(uint64_t address, region_kind kind, const char *what) {
    region *found = on_device(address, 1, what).region;
    if (found && (found->kind != kind || found->address != address)) {
        violate("%s is not given the start of an allocation", what);
        return NULL;
    }
    return found;
}

/* The real call may wait for the device, but does not promise to. */
ebb_cu_result cuMemFree_v2(ebb_cu_address address) {
    BEGIN_CALL(cuMemFree, true)
    region *gone = starting_at(address, ALLOCATED, "freeing");
    if (!gone) {
        return call_end(EBB_CUDA_ERROR_INVALID_VALUE);
    }
    note_all(gone, NULL, "freeing");
    memset(gone->bytes, STANDIN_POISON, gone->size_bytes);
    retire(gone);
    return call_end(EBB_CUDA_SUCCESS);
}

ebb_cu_result cuMemHostRegister_v2(void *address, size_t size_bytes, unsigned int flags) {
    BEGIN_CALL(cuMemHostRegister, true)
    if (!address || size_bytes == 0) {
        return call_end(EBB_CUDA_ERROR_INVALID_VALUE);
    }
    if (pinned_overlap(address, size_bytes)) {
        violate("memory is pinned twice");
        return call_end(EBB_CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    }
    if (settings.pin_limit_bytes && counted.pinned_bytes + size_bytes > settings.pin_limit_bytes) {
        return call_end(EBB_CUDA_ERROR_OUT_OF_MEMORY);
    }
    bool maps = (flags & EBB_CU_MEMHOSTREGISTER_DEVICEMAP) && !settings.cannot_map;
    add_region(&living, PINNED, maps ? fresh_address(size_bytes) : 0, address, size_bytes);
    return call_end(EBB_CUDA_SUCCESS);
}

ebb_cu_result cuMemHostUnregister(void *address) {
    BEGIN_CALL(cuMemHostUnregister, true)
    region *gone = pinned_overlap(address, 1);
    if (!gone || gone->bytes != address) {
        violate("unpinning is not given the start of a pinned range");
        return call_end(EBB_CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    }
    note_all(gone, NULL, "unpinning");
    retire(gone);
    return call_end(EBB_CUDA_SUCCESS);
}

ebb_cu_result cuMemHostGetDevicePointer_v2(ebb_cu_address *mapped, void *address,
                                           unsigned int flags) {
    BEGIN_CALL(cuMemHostGetDevicePointer, true)
    const region *found = pinned_overlap(address, 1);
    if (!found || !found->address || flags != 0) {
        return call_end(EBB_CUDA_ERROR_INVALID_VALUE);
    }
    *mapped = found->address + (uint64_t)((unsigned char *)address - found->bytes);
    return call_end(EBB_CUDA_SUCCESS);
}

static queue *launch(void *handle, void (*run)(void *), void *argument,
                     const standin_access *accesses, size_t count) {
    queue *stream = stream_find(handle);
    if (!stream) {
        return NULL;
    }
    stream_note_launch(stream);
    stream_advance(stream, 0);
    for (size_t i = 0; i < count; i++) {
        size_t size_bytes = accesses[i].size_bytes;
        if (size_bytes) {
            place there = on_device(accesses[i].address, size_bytes, "a computation");
            note(there, stream, size_bytes, accesses[i].writes, "a computation");
        }
    }
    stream_submit(stream, run, argument, false);
    return stream;
}

void standin_launch(void *stream, void (*run)(void *), void *argument,
                    const standin_access *accesses, size_t count) {
    pthread_mutex_lock(&standin_lock);
    launch(stream, run, argument, accesses, count);
    pthread_mutex_unlock(&standin_lock);
}

void *standin_resolve(uint64_t address, size_t size_bytes) {
    pthread_mutex_lock(&standin_lock);
    void *bytes = on_device(address, size_bytes, "a computation").bytes;
    if (!bytes) {
        bytes = add_region(&retired, SCRATCH, 0, poison(size_bytes), size_bytes)->bytes;
    }
    pthread_mutex_unlock(&standin_lock);
    return bytes;
}

void standin_host_access(const void *address, size_t size_bytes, bool writes) {
    pthread_mutex_lock(&standin_lock);
    uintptr_t begin = (uintptr_t)address;
    for (region *each = living; each; each = each->next) {
        uintptr_t start = (uintptr_t)each->bytes;
        if (each->kind == PINNED && begin + size_bytes > start) {
            history_add(&each->past, NULL, begin > start ? begin - start : 0,
                        begin + size_bytes - start, writes, "an access");
        }
    }
    pthread_mutex_unlock(&standin_lock);
}
