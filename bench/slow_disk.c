/* A library to preload, which makes swap space as slow as one disk of BYTES_PER_S. Reads and writes
 * take turns on that disk, and each call returns when its turn would have ended. It sees only the
 * thread engine's transfers. slow_disk.py builds it. */
#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#ifndef BYTES_PER_S
#define BYTES_PER_S 1e9
#endif
#define NS_PER_S 1000000000

static _Atomic int64_t free_at_ns;

/* No other file of a training run lacks a name. */
static bool is_swap_file(int descriptor) {
    struct stat facts;
    return fstat(descriptor, &facts) == 0 && S_ISREG(facts.st_mode) && facts.st_nlink == 0;
}

static int64_t end_of_next_turn_ns(size_t size_bytes) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    int64_t now_ns = now.tv_sec * NS_PER_S + now.tv_nsec;
    int64_t length_ns = (int64_t)((double)size_bytes / BYTES_PER_S * NS_PER_S);
    int64_t seen_ns = atomic_load(&free_at_ns);
    int64_t end_ns;
    do {
        end_ns = (seen_ns > now_ns ? seen_ns : now_ns) + length_ns;
    } while (!atomic_compare_exchange_weak(&free_at_ns, &seen_ns, end_ns));
    return end_ns;
}

static ssize_t slowly(long call, int descriptor, const void *buffer, size_t size_bytes,
                      off64_t offset) {
    int64_t end_ns = is_swap_file(descriptor) ? end_of_next_turn_ns(size_bytes) : 0;
    ssize_t result = syscall(call, descriptor, buffer, size_bytes, offset);
    struct timespec end = {end_ns / NS_PER_S, end_ns % NS_PER_S};
    while (end_ns && clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL) == EINTR) {
    }
    return result;
}

ssize_t pread64(int fd, void *buf, size_t nbytes, off64_t offset) {
    return slowly(SYS_pread64, fd, buf, nbytes, offset);
}

ssize_t pwrite64(int fd, const void *buf, size_t n, off64_t offset) {
    return slowly(SYS_pwrite64, fd, buf, n, offset);
}
