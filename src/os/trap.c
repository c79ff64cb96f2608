#include "os/trap.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/mman.h>
#include <time.h>

#include "base/error.h"

enum {
    MOST_RETRIERS = 1024,
    ENTRY_COUNT = 6
};

/* A signal handler has no context, so this state is global. The handler may not use thread-local
 * storage either, which a loaded library allocates on first use. */
static atomic_flag busy = ATOMIC_FLAG_INIT;
static ebb_list traps;
static pthread_t retriers[MOST_RETRIERS]; /* since a trap was last cleared */
static size_t retrier_count;
static struct sigaction displaced[ENTRY_COUNT];
static size_t displaced_count;

static void lock(void) {
    while (atomic_flag_test_and_set_explicit(&busy, memory_order_acquire)) {
        nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL);
    }
}

static void unlock(void) {
    atomic_flag_clear_explicit(&busy, memory_order_release);
}

static void forget(ebb_trap *trap) {
    ebb_list_remove(&traps, &trap->link);
    trap->set = false;
    retrier_count = 0;
}

static void clear(ebb_trap *trap) {
    (void)mprotect(trap->address, trap->size_bytes, PROT_READ | PROT_WRITE);
    forget(trap);
}

/* A fault in no trap may be that of one which was cleared a moment ago. It is a real one if the
 * thread has tried again, and none has been cleared since. */
static bool may_retry(void) {
    for (size_t i = 0; i < retrier_count; i++) {
        if (pthread_equal(retriers[i], pthread_self())) {
            return false;
        }
    }
    retrier_count %= MOST_RETRIERS;
    retriers[retrier_count++] = pthread_self();
    return true;
}

static bool resolve(const void *address) {
    EBB_EACH (ebb_trap, trap, traps, link) {
        if ((uintptr_t)address - (uintptr_t)trap->address < trap->size_bytes) {
            clear(trap);
            return true;
        }
    }
    return may_retry();
}

static void forward(const struct sigaction *action, siginfo_t *info, void *context) {
    bool was_sent = info->si_code <= 0;
    bool is_function = action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN;
    if (was_sent && action->sa_handler == SIG_IGN) {
        return;
    }
    if (!is_function || ((unsigned)action->sa_flags & SA_RESETHAND)) {
        (void)sigaction(SIGSEGV, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
    }
    if (is_function && (action->sa_flags & SA_SIGINFO)) {
        action->sa_sigaction(SIGSEGV, info, context);
    } else if (is_function) {
        action->sa_handler(SIGSEGV);
    } else if (was_sent) {
        (void)raise(SIGSEGV); /* a fault happens again by itself */
    }
}

static void handle(size_t entry, siginfo_t *info, void *context) {
    int errnum = errno;
    bool resolved = false;
    if (info->si_code == SEGV_ACCERR) {
        lock();
        resolved = resolve(info->si_addr);
        unlock();
    }
    errno = errnum;
    if (!resolved) {
        forward(&displaced[entry], info, context);
    }
}

/* A handler that is installed after ours, such as Python's faulthandler, passes faults back to
 * ours, which by then has displaced it in turn. With an entry point for each displaced handler,
 * that chain leads down to the first one, and not in a circle. */
#define ENTRY(n)                                                        \
    static void entry_##n(int number, siginfo_t *info, void *context) { \
        (void)number;                                                   \
        handle(n, info, context);                                       \
    }
ENTRY(0)
ENTRY(1)
ENTRY(2)
ENTRY(3)
ENTRY(4)
ENTRY(5)

static void (*const entries[ENTRY_COUNT])(int, siginfo_t *, void *) = {entry_0, entry_1, entry_2,
                                                                       entry_3, entry_4, entry_5};

static size_t entry_to_displace(const struct sigaction *action) {
    for (size_t entry = 0; entry < displaced_count; entry++) {
        if (displaced[entry].sa_handler == action->sa_handler) {
            return entry;
        }
    }
    displaced_count += displaced_count < ENTRY_COUNT;
    displaced[displaced_count - 1] = *action;
    return displaced_count - 1;
}

/* It stays when the last trap is cleared, since a fault may still be on its way. */
static bool install_handler(void) {
    struct sigaction action;
    if (sigaction(SIGSEGV, NULL, &action) != 0) {
        return false;
    }
    size_t entry = 0;
    while (entry < ENTRY_COUNT && action.sa_sigaction != entries[entry]) {
        entry++;
    }
    /* Whoever puts our handler back with signal() drops its flags. */
    if (entry < ENTRY_COUNT && (action.sa_flags & SA_SIGINFO)) {
        return true;
    }
    struct sigaction ours = {.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER | SA_RESTART};
    ours.sa_sigaction = entries[entry < ENTRY_COUNT ? entry : entry_to_displace(&action)];
    return sigaction(SIGSEGV, &ours, NULL) == 0;
}

ebb_status ebb_os_trap_freeze(ebb_trap *trap, void *address, size_t size_bytes) {
    lock();
    if (trap->set) {
        return EBB_OK;
    }
    if (!install_handler() || mprotect(address, size_bytes, PROT_READ) != 0) {
        int errnum = errno;
        unlock();
        return ebb_fail_errno(EBB_NO_MEMORY, errnum,
                              "cannot map %zu bytes read-only (out of memory, or at "
                              "vm.max_map_count)",
                              size_bytes);
    }
    trap->address = address;
    trap->size_bytes = size_bytes;
    trap->set = true;
    ebb_list_append(&traps, &trap->link);
    return EBB_OK;
}

bool ebb_os_trap_freeze_if_set(ebb_trap *trap) {
    lock();
    bool set = trap->set;
    if (!set) {
        unlock();
    }
    return set;
}

void ebb_os_trap_thaw(ebb_trap *trap, bool remapped) {
    (remapped ? forget : clear)(trap);
    unlock();
}

ebb_status ebb_os_trap_set(ebb_trap *trap, void *address, size_t size_bytes) {
    EBB_TRY(ebb_os_trap_freeze(trap, address, size_bytes));
    unlock();
    return EBB_OK;
}

void ebb_os_trap_clear(ebb_trap *trap) {
    if (trap->set && ebb_os_trap_freeze_if_set(trap)) {
        ebb_os_trap_thaw(trap, false);
    }
}

void ebb_os_trap_clear_all(void) {
    lock();
    while (traps.first) {
        clear(EBB_ITEM(traps.first, ebb_trap, link));
    }
    unlock();
}

void ebb_os_trap_in_forked_child(void) {
    unlock(); /* another thread may have been in the handler */
}
