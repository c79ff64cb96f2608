#include "os/process.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/error.h"
#include "base/numbers.h"
#include "os/memory.h"
#include "os/text_file.h"

/* Bits of a pagemap entry. A page being migrated shows as swapped. */
#define PAGE_PRESENT (1ULL << 63)
#define PAGE_SWAPPED (1ULL << 62)
#define PAGE_OF_FILE (1ULL << 61)

/* Entries read at once. */
enum {
    BATCH = 512
};

static bool read_page_entries(const ebb_process *process, const void *address, uint64_t *entries,
                              size_t count) {
    size_t offset = (uintptr_t)address / ebb_os_memory_page_bytes() * sizeof *entries;
    size_t size_bytes = count * sizeof *entries;
    return pread(process->pagemap, entries, size_bytes, (off_t)offset) == (ssize_t)size_bytes;
}

static void close_if_open(int *descriptor) {
    if (*descriptor >= 0) {
        (void)close(*descriptor);
        *descriptor = -1;
    }
}

ebb_status ebb_os_process_open(ebb_process *process) {
    process->pagemap = -1;
    process->statm = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    if (process->statm < 0) {
        return ebb_fail_errno(EBB_UNSUPPORTED, errno,
                              "a budget needs /proc/self/statm to measure the process");
    }
    process->pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    /* A sandbox may offer the file with nothing in it. Our own stack must show. */
    uint64_t entry = 0;
    if (!read_page_entries(process, &entry, &entry, 1) || !(entry & PAGE_PRESENT)) {
        close_if_open(&process->pagemap);
    }
    return EBB_OK;
}

void ebb_os_process_close(ebb_process *process) {
    close_if_open(&process->statm);
    close_if_open(&process->pagemap);
}

static bool read_usage(const ebb_process *process, ebb_usage *usage) {
    char text[160];
    ssize_t length = pread(process->statm, text, sizeof text - 1, 0);
    struct rusage resources;
    if (length <= 0 || getrusage(RUSAGE_SELF, &resources) != 0) {
        return false;
    }
    text[length] = '\0';
    char *field = text;
    (void)strtoull(field, &field, 10); /* the address space */
    usage->resident_bytes = strtoull(field, &field, 10) * ebb_os_memory_page_bytes();
    usage->file_bytes = strtoull(field, &field, 10) * ebb_os_memory_page_bytes();
    usage->major_faults = (uint64_t)resources.ru_majflt;
    return true;
}

ebb_status ebb_os_process_usage(const ebb_process *process, ebb_usage *usage) {
    if (!read_usage(process, usage)) {
        return ebb_fail_errno(EBB_UNSUPPORTED, errno, "cannot measure the process's memory");
    }
    return EBB_OK;
}

/* The count is read on both sides, so that what other threads take or free meanwhile is no lag. */
size_t ebb_os_process_lag_bytes(const ebb_process *process) {
    ebb_usage before;
    ebb_usage after;
    if (!read_usage(process, &before)) {
        return 0;
    }
    size_t exact_bytes = ebb_os_text_number("/proc/self", "smaps_rollup", "Rss:", 0) * EBB_KIB;
    if (!read_usage(process, &after)) {
        return 0;
    }
    return ebb_excess(exact_bytes, ebb_max(before.resident_bytes, after.resident_bytes));
}

static bool is_own(uint64_t entry) {
    return (entry & (PAGE_PRESENT | PAGE_SWAPPED)) && !(entry & PAGE_OF_FILE);
}

bool ebb_os_process_presence(const ebb_process *process, const void *address, size_t size_bytes,
                             ebb_presence *presence) {
    size_t page_bytes = ebb_os_memory_page_bytes();
    *presence = (ebb_presence){0};
    for (size_t at = 0; at < size_bytes; at += BATCH * page_bytes) {
        uint64_t entries[BATCH];
        size_t count = ebb_min(BATCH, (size_bytes - at) / page_bytes);
        if (!read_page_entries(process, (const char *)address + at, entries, count)) {
            return false;
        }
        for (size_t i = 0; i < count; i++) {
            presence->own_bytes += is_own(entries[i]) ? page_bytes : 0;
            presence->file_bytes += entries[i] & PAGE_OF_FILE ? page_bytes : 0;
        }
    }
    return true;
}

bool ebb_os_process_copy_own_pages(const ebb_process *process, const char *from, char *to,
                                   size_t size_bytes, bool *touched) {
    size_t page_bytes = ebb_os_memory_page_bytes();
    bool changed = false;
    for (size_t at = 0; at < size_bytes;) {
        uint64_t entries[BATCH];
        size_t count = ebb_min(BATCH, (size_bytes - at) / page_bytes);
        bool known = read_page_entries(process, from + at, entries, count);
        for (size_t i = 0; i < count; i++, at += page_bytes) {
            *touched |= !known || (entries[i] & (PAGE_PRESENT | PAGE_SWAPPED));
            if ((!known || is_own(entries[i])) && memcmp(to + at, from + at, page_bytes) != 0) {
                memcpy(to + at, from + at, page_bytes);
                changed = true;
            }
        }
    }
    return changed;
}

bool ebb_os_process_is_file_page(const ebb_process *process, const void *address) {
    uint64_t entry = 0;
    return read_page_entries(process, address, &entry, 1) && (entry & PAGE_OF_FILE);
}

/* A private page that was written to is anonymous by now, and must stay. */
static void drop_file_runs(char *start, const uint64_t *entries, size_t count) {
    size_t page_bytes = ebb_os_memory_page_bytes();
    for (size_t first = 0, end = 0; first < count; first = ++end) {
        while (end < count && (entries[end] & PAGE_OF_FILE)) {
            end++;
        }
        if (end > first) {
            ebb_os_memory_drop(start + first * page_bytes, (end - first) * page_bytes);
        }
    }
}

void ebb_os_process_shed_file_pages(const ebb_process *process, const void *address,
                                    size_t size_bytes) {
    size_t page_bytes = ebb_os_memory_page_bytes();
    const char *end = (const char *)address + size_bytes;
    char *at = (char *)address - (uintptr_t)address % page_bytes;
    for (; at < end; at += BATCH * page_bytes) {
        uint64_t entries[BATCH];
        size_t count = ebb_min(BATCH, ebb_divide_up((size_t)(end - at), page_bytes));
        if (read_page_entries(process, at, entries, count)) {
            drop_file_runs(at, entries, count);
        }
    }
}

size_t ebb_os_mapping_limit(void) {
    const size_t usual_limit = 65530;
    return ebb_os_text_number("/proc/sys/vm", "max_map_count", "", usual_limit);
}

bool ebb_os_child_watch_open(ebb_child_watch *watch) {
    *watch = (ebb_child_watch){{-1, -1}};
    return pipe2(watch->ends, O_CLOEXEC) == 0;
}

void ebb_os_child_watch_arm(ebb_child_watch *watch) {
    close_if_open(&watch->ends[1]);
}

bool ebb_os_child_watch_ended(const ebb_child_watch *watch) {
    struct pollfd reader = {.fd = watch->ends[0]};
    return poll(&reader, 1, 0) == 1 && (reader.revents & POLLHUP);
}

void ebb_os_child_watch_close(ebb_child_watch *watch) {
    close_if_open(&watch->ends[0]);
}
