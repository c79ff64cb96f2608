#include "os/thread.h"

#include <signal.h>
#include <time.h>

#include "os/clock.h"

int ebb_os_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument) {
    sigset_t all;
    sigset_t previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int errnum = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (errnum == 0) {
        (void)pthread_setname_np(*thread, name);
    }
    return -errnum;
}

void ebb_os_thread_nap(void) {
    nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
}

void ebb_os_thread_init_condition(pthread_cond_t *condition) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

void ebb_os_thread_wait(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t most_ns) {
    const uint64_t second_ns = 1000000000;
    uint64_t end_ns = ebb_os_now_ns() + most_ns;
    struct timespec end = {(time_t)(end_ns / second_ns), (long)(end_ns % second_ns)};
    (void)pthread_cond_timedwait(condition, lock, &end);
}

int ebb_os_thread_limit_teams(int depth) {
    int before = omp_get_max_active_levels();
    omp_set_max_active_levels(depth);
    return before;
}
