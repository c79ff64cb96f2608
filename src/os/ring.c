#include "os/ring.h"

#ifdef EBB_HAVE_LIBURING

#include <errno.h>
#include <liburing.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

struct ebb_os_ring {
    struct io_uring uring;
    int doorbell;   /* an eventfd */
    bool listening; /* a poll of the doorbell, tagged NULL, is in the ring */
};

/* Linux 5.1 to 5.5 have rings without plain reads and writes, and a seccomp filter may allow
 * io_uring_setup but not io_uring_enter. */
static int prove(struct io_uring *uring) {
    if (!(uring->features & IORING_FEAT_RW_CUR_POS)) {
        return -EOPNOTSUPP;
    }
    io_uring_prep_nop(io_uring_get_sqe(uring));
    int result = io_uring_submit_and_wait(uring, 1);
    if (result < 0) {
        return result;
    }
    io_uring_cq_advance(uring, 1);
    return 0;
}

int ebb_os_ring_open(uint32_t depth, ebb_os_ring **ring) {
    ebb_os_ring *opened = calloc(1, sizeof *opened);
    if (!opened) {
        return -ENOMEM;
    }
    int result = io_uring_queue_init(depth + 1, &opened->uring, 0);
    if (result < 0) {
        free(opened);
        return result;
    }
    /* A child's copy of the mappings would keep the ring alive. */
    (void)io_uring_ring_dontfork(&opened->uring);
    opened->doorbell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    result = opened->doorbell < 0 ? -errno : prove(&opened->uring);
    if (result < 0) {
        ebb_os_ring_close(opened);
        return result;
    }
    *ring = opened;
    return 0;
}

void ebb_os_ring_close(ebb_os_ring *ring) {
    io_uring_queue_exit(&ring->uring);
    if (ring->doorbell >= 0) {
        close(ring->doorbell);
    }
    free(ring);
}

void ebb_os_ring_abandon(ebb_os_ring *ring) {
    close(ring->uring.ring_fd);
    close(ring->doorbell);
}

void ebb_os_ring_add(ebb_os_ring *ring, bool write, int descriptor, void *buffer, size_t size_bytes,
                     uint64_t offset, void *tag) {
    struct io_uring_sqe *entry = io_uring_get_sqe(&ring->uring);
    if (write) {
        io_uring_prep_write(entry, descriptor, buffer, (unsigned)size_bytes, offset);
    } else {
        io_uring_prep_read(entry, descriptor, buffer, (unsigned)size_bytes, offset);
    }
    io_uring_sqe_set_data(entry, tag);
}

int ebb_os_ring_enter(ebb_os_ring *ring) {
    if (!ring->listening) {
        struct io_uring_sqe *entry = io_uring_get_sqe(&ring->uring);
        io_uring_prep_poll_add(entry, ring->doorbell, POLLIN);
        io_uring_sqe_set_data(entry, NULL);
        ring->listening = true;
    }
    int result = io_uring_submit_and_wait(&ring->uring, 1);
    return result < 0 ? result : 0;
}

void *ebb_os_ring_retract(ebb_os_ring *ring) {
    /* The kernel looks at the submission ring only inside io_uring_enter, so its tail may move
     * back in between. */
    struct io_uring_sq *waiting = &ring->uring.sq;
    while (io_uring_sq_ready(&ring->uring) > 0) {
        unsigned last = --waiting->sqe_tail;
        waiting->sqe_head = *waiting->ktail = last;
        void *tag = (void *)(uintptr_t)waiting->sqes[last & *waiting->kring_mask].user_data;
        if (tag) {
            return tag;
        }
        ring->listening = false;
    }
    return NULL;
}

void *ebb_os_ring_reap(ebb_os_ring *ring, int64_t *result) {
    struct io_uring_cqe *completion = NULL;
    while (io_uring_peek_cqe(&ring->uring, &completion) == 0) {
        void *tag = io_uring_cqe_get_data(completion);
        *result = completion->res;
        io_uring_cqe_seen(&ring->uring, completion);
        if (tag) {
            return tag;
        }
        eventfd_t rings = 0;
        (void)eventfd_read(ring->doorbell, &rings);
        ring->listening = false;
    }
    return NULL;
}

void ebb_os_ring_wake(ebb_os_ring *ring) {
    (void)eventfd_write(ring->doorbell, 1);
}

#else

void ebb_os_ring_close(ebb_os_ring *ring) {
    (void)ring;
}

void ebb_os_ring_abandon(ebb_os_ring *ring) {
    (void)ring;
}

void ebb_os_ring_wake(ebb_os_ring *ring) {
    (void)ring;
}

#endif
