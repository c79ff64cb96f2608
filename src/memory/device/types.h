/* A device's data.
 *
 * A block is made of pieces, which leave the device and come back as a whole: one for a tensor, and
 * a slice each for optimizer state. A piece's copy off the device is made of segments, each in a
 * pinned buffer, on disk, or both. So a piece may be larger than all of pinned memory. */
#ifndef EBB_DEVICE_TYPES_H
#define EBB_DEVICE_TYPES_H

#include "memory/device/advice.h"
#include "memory/device/device.h"
#include "sched/memory.h"
#include "swap/space.h"

typedef struct ebb_device_piece ebb_device_piece;
typedef struct ebb_segment ebb_segment;

/* Every buffer lies on one rack, oldest first. */
typedef enum ebb_rack {
    EBB_RACK_DOWNLOADING, /* these five are in use by the device or the disk */
    EBB_RACK_UPLOADING,
    EBB_RACK_MAPPED,
    EBB_RACK_WRITING,
    EBB_RACK_READING,
    EBB_RACK_HELD,      /* the host is at work in it */
    EBB_RACK_KEPT,      /* the only copy */
    EBB_RACK_DUE,       /* the only copy, and bound for disk */
    EBB_RACK_AHEAD,     /* filled for a use to come, from a copy that still exists */
    EBB_RACK_REDUNDANT, /* the device has the same bytes, and is keeping them */
    EBB_RACK_CACHED,    /* the disk has the same bytes */
    EBB_RACK_FREE,
    EBB_RACK_COUNT
} ebb_rack;

/* One pinned range. Its buffers cover it without a gap, in the order of their addresses. */
typedef struct ebb_slab {
    ebb_link link;
    char *address;
    size_t size_bytes;
    bool pinned; /* unless the driver refused */
    struct ebb_buffer *first;
} ebb_slab;

/* A transfer belongs to its buffer, so a segment can let go of one that is still in use. */
typedef struct ebb_buffer {
    ebb_link link;
    ebb_rack rack;
    char *address;
    size_t size_bytes;
    ebb_slab *slab;
    struct ebb_buffer *next_in_slab;
    ebb_segment *segment;
    ebb_device_event event; /* the end of the device's use, on `stream` */
    ebb_device_stream stream;
    ebb_device_piece *piece; /* whose device memory that uses */
    ebb_ticket ticket;       /* the disk's use, of `extent` */
    ebb_extent *extent;
} ebb_buffer;

struct ebb_segment {
    ebb_device_piece *piece;
    size_t offset_bytes;
    size_t size_bytes;
    ebb_buffer *buffer; /* has the current bytes, or will when its transfer ends */
    ebb_extent *extent;
    uint32_t checksum;
    bool on_disk;
    bool damaged; /* there, by the latest read */
    bool blank;   /* all zeros, which need no place */
    bool wanted;  /* soon, in RAM */
    unsigned holds;
};

/* AWAY --> ARRIVING --> USABLE --> AWAY, in pieces.c. A fetch may also be given up. */
typedef enum ebb_residence {
    EBB_AWAY,
    EBB_ARRIVING, /* it has memory, which no stream but the inward one may use yet */
    EBB_USABLE
} ebb_residence;

/*   residence == AWAY      =>  address == 0, transfers == 0, and each segment has a copy
 *   line == receiving      =>  ARRIVING
 *   line == sending        =>  outbound
 *   outbound               =>  USABLE, and once it is in no line each segment has a copy
 *   summed                 =>  not USABLE */
struct ebb_device_piece {
    ebb_piece base;
    void *owner; /* of its block */
    ebb_segment *segments;
    size_t segment_count;

    ebb_residence residence;
    ebb_device_address address;
    ebb_device_stream home;   /* the allocator orders its memory by this stream */
    ebb_device_stream user;   /* the last to use it */
    ebb_device_event arrival; /* the end of its latest fetch; NULL for one of zeros */
    size_t transfers;         /* buffers whose copy may be using its memory */
    ebb_list *line;           /* while some segment has yet to be sent, from `next_segment` on */
    ebb_link line_link;
    size_t next_segment;
    bool has_stale_downloads; /* they were under way when it lost its copy */
    bool outbound;            /* it is resident, and a whole copy has been asked for */
    bool to_disk;             /* the copy goes on to disk */
    bool summed;              /* a gradient whose squares were summed as it left */
    uint64_t user_turn;       /* the device's, at its last use */
};

/* The pace of one direction of the link, from one copy at a time. */
typedef struct ebb_probe {
    ebb_device_event start;
    ebb_device_event end;
    size_t pending_bytes;
    uint64_t total_bytes;
    uint64_t total_ns;
} ebb_probe;

typedef struct ebb_lane {
    ebb_device_stream stream;
    ebb_probe probe;
} ebb_lane;

typedef struct ebb_pinned_pool {
    ebb_list slabs;
    ebb_list spare_buffers; /* with no memory: they keep their events for the next use */
    ebb_list racks[EBB_RACK_COUNT];
    size_t rack_bytes[EBB_RACK_COUNT];
    size_t held_bytes;
    size_t pageable_bytes;
    size_t unit_bytes;  /* sizes are multiples of this: a page, or the disk's alignment */
    size_t cap_bytes;   /* from the options */
    size_t share_bytes; /* what the budget leaves for it */
    size_t limit_bytes; /* it grows up to here, a little below that */
    bool fell_short;    /* the share, of the fewest buffers that will do, since the last check */
} ebb_pinned_pool;

/* A stretch is the time between two calls, in which only the caller allocates. */
typedef struct ebb_device_budget {
    size_t total_bytes;
    size_t margin_bytes;
    bool default_margin;
    size_t page_bytes;     /* the allocator's; 0 if what it reserves is not capped */
    size_t reserved_bytes; /* by the allocator, at most */
    uint64_t returned_bytes;
    size_t waste_bytes;     /* the most that was free on pages which it could not give back */
    size_t resident_bytes;  /* of movable pieces */
    size_t unmovable_bytes; /* all else, as last seen */
    size_t headroom_bytes;  /* what that may grow by before the next point */
    size_t stretch_resident_bytes;
    size_t stretch_fixed_bytes;
    ebb_blame stretch_blame; /* of those bytes */
    uint64_t stretch_place;
    size_t idle_unmovable_bytes; /* when the user's code last ran between steps */
    size_t point_unmovable_bytes;
    size_t largest_growth_bytes;
    size_t need_bytes; /* the most that could not move at once, since the last check */
    size_t need_peak_bytes;
    bool stirred; /* we have obtained or given back memory in this call */
} ebb_device_budget;

typedef struct ebb_timer {
    ebb_list marks; /* points that the device may not have passed, oldest first */
    ebb_list spare_marks;
    size_t mark_count;
    struct ebb_mark *open_mark;
    uint64_t mapped_bytes; /* updated in host memory, and how long that took */
    uint64_t mapped_ns;
} ebb_timer;

struct ebb_device {
    ebb_sched sched;
    ebb_device_callbacks callbacks;
    bool pages_on; /* after closing, since the device cannot hold everything */

    ebb_driver *driver;
    ebb_lane outward;
    ebb_lane inward;
    ebb_device_event fence; /* orders one stream after another, and is free again at once */
    ebb_list sending;       /* the two lines of pieces */
    ebb_list receiving;
    ebb_timer timer;

    ebb_ram *host;
    ebb_pinned_pool pool;
    ebb_space space;
    size_t segment_bytes;
    ebb_device_budget budget;

    bool usable_copies; /* some tensor that the user can reach may have a copy */
    uint64_t user_turn; /* counts the times that the user's code has had a turn */

    ebb_update_load load;
    ebb_update_load last_load;
    uint64_t host_updated_count;
    uint64_t host_update_ns;
    ebb_report report; /* the counts; the rest is filled in on demand */
};

#endif
