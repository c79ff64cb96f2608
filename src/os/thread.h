/* Background threads, and OpenMP's team, which is one thread in a build without it. */
#ifndef EBB_OS_THREAD_H
#define EBB_OS_THREAD_H

#include <pthread.h>
#include <stdint.h>

#ifdef _OPENMP
#include <omp.h>
#define EBB_HAS_OPENMP 1
#else
#define EBB_HAS_OPENMP 0
#define omp_get_max_threads() 1
#define omp_in_parallel() 0
#define omp_set_num_threads(count) (void)(count)
#define omp_get_max_active_levels() 0
#define omp_set_max_active_levels(depth) (void)(depth)
#endif

/* Starts a thread with every signal blocked, so that the program's handlers never run on it.
 * `name` has at most 15 characters. Returns 0 or a negated errno. */
int ebb_os_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);

/* Sleeps for about a millisecond, before trying again what the system could not do just now. */
void ebb_os_thread_nap(void);

/* A condition that can be waited for with a time limit, whatever is done to the time of day. */
void ebb_os_thread_init_condition(pthread_cond_t *condition);
void ebb_os_thread_wait(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t most_ns);

/* Sets how deeply this thread's OpenMP teams may nest, and returns the depth before. With 0 it runs
 * every parallel region alone, even one that asks for a number of threads. */
int ebb_os_thread_limit_teams(int depth);

#endif
