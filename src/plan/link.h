/* The simulator's model of the way to a lower tier: a line of reads and a line of writes, each
 * first in, first out. While both are busy, each has the link for half of the time, unless it is
 * duplex. */
#ifndef EBB_PLAN_LINK_H
#define EBB_PLAN_LINK_H

#include <stdbool.h>

#include "ebbtide/queue.h"

/* Work is counted in the nanoseconds that it would take with the link to itself. */
typedef struct ebb_tier_link {
    double queued_ns[2];
    double done_ns[2];
    bool is_duplex;
} ebb_tier_link;

/* Returns a ticket: the transfer is complete once its line has done that much. */
static inline double ebb_link_queue(ebb_tier_link *link, ebb_direction line, double work_ns) {
    return link->queued_ns[line] += work_ns;
}

static inline double ebb_link_backlog_ns(const ebb_tier_link *link, int line) {
    return link->queued_ns[line] - link->done_ns[line];
}

/* What the other line has to do, as far as that takes time from this one. */
static inline double ebb_link_rival_ns(const ebb_tier_link *link, int line) {
    return link->is_duplex ? 0 : ebb_link_backlog_ns(link, !line);
}

/* How long until `ticket` is complete, if nothing else is queued meanwhile. */
static inline double ebb_link_wait_ns(const ebb_tier_link *link, ebb_direction line,
                                      double ticket) {
    double own_ns = ticket - link->done_ns[line];
    double other_ns = ebb_link_rival_ns(link, (int)line);
    /* Rounding must not leave a transfer forever just short of complete. */
    return own_ns < 0.5 ? 0 : own_ns + (other_ns < own_ns ? other_ns : own_ns);
}

static inline void ebb_link_run(ebb_tier_link *link, double time_ns) {
    double rival_ns[2] = {ebb_link_rival_ns(link, 0), ebb_link_rival_ns(link, 1)};
    for (int line = 0; line < 2; line++) {
        double share_ns = time_ns - (rival_ns[line] < time_ns / 2 ? rival_ns[line] : time_ns / 2);
        link->done_ns[line] = share_ns < ebb_link_backlog_ns(link, line)
                                  ? link->done_ns[line] + share_ns
                                  : link->queued_ns[line];
    }
}

#endif
