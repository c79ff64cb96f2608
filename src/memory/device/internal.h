/* What the files of a device share. Every function here needs the lock, and most keep their failure
 * in the scheduler. Those that take a scheduler are described in sched/memory.h. */
#ifndef EBB_DEVICE_INTERNAL_H
#define EBB_DEVICE_INTERNAL_H

#include "memory/device/types.h"
#include "memory/device/waits.h"

#define EBB_UNLIMITED_BYTES (SIZE_MAX / 4)

/* An update on the host holds up to seven, and transfers need some more. */
enum {
    EBB_FEWEST_BUFFERS = 8
};

#define EBB_EACH_DEVICE_PIECE(piece, block)                     \
    for (ebb_device_piece * (piece) = ebb_device_pieces(block); \
         (piece) < ebb_device_pieces(block) + (block)->piece_count; (piece)++)

#define EBB_EACH_SEGMENT(segment, piece)              \
    for (ebb_segment * (segment) = (piece)->segments; \
         (segment) < (piece)->segments + (piece)->segment_count; (segment)++)

/* Calls the driver, and says whether all is still well with it. */
#define EBB_DRIVE(device, function, ...) \
    (!ebb_device_is_broken(device) &&    \
     ebb_device_driver_ok((device),      \
                          (device)->driver->table->function((device)->driver, __VA_ARGS__)))

static inline ebb_device *ebb_device_of(const ebb_sched *sched) {
    return (ebb_device *)sched;
}

static inline ebb_device_piece *ebb_device_pieces(const ebb_block *block) {
    return (ebb_device_piece *)block->pieces;
}

static inline bool ebb_device_is_broken(const ebb_device *device) {
    return device->sched.lasting_error.status != EBB_OK;
}

/* Both keep a failure, and return whether there was none. */
static inline bool ebb_device_ok(ebb_device *device, ebb_status status) {
    return ebb_sched_ok(&device->sched, status);
}

static inline bool ebb_device_driver_ok(ebb_device *device, ebb_status status) {
    ebb_error_keep(&device->sched.lasting_error, status);
    return status == EBB_OK;
}

/* For a call that moves nothing. False if it must do nothing but unlock, which raises a failure. */
static inline bool ebb_device_lock(ebb_device *device) {
    ebb_sched_lock(&device->sched);
    return !ebb_sched_has_failed(&device->sched);
}

static inline ebb_status ebb_device_unlock(ebb_device *device) {
    return ebb_sched_unlock(&device->sched, ebb_sched_raise(&device->sched));
}

static inline bool ebb_device_has_budget(const ebb_device *device) {
    return device->sched.is_open || device->pages_on;
}

/* Whether the user's code can get at it while it is resident. */
static inline bool ebb_device_is_reachable(const ebb_block *block) {
    return block->role == EBB_ROLE_PARAMETER || block->role == EBB_ROLE_GRADIENT;
}

static inline ebb_role_counts *ebb_device_counts(ebb_device *device,
                                                 const ebb_device_piece *piece) {
    return &device->report.roles[piece->base.block->role];
}

extern const ebb_memory ebb_device_table;

/* lanes.c: the side streams */

bool ebb_device_open_lanes(ebb_device *device);
void ebb_device_close_lanes(ebb_device *device);

/* Comes before anything is put on one of the caller's streams. An event would otherwise miss work
 * that the host has queued, and a wait would hold that work up. */
bool ebb_device_submit(ebb_device *device, ebb_device_stream stream);

/* The event holds all the work that is meant for `stream` so far. */
bool ebb_device_record(ebb_device *device, ebb_device_event event, ebb_device_stream stream);

/* Later work on `later` waits for all that is on `earlier` now. */
bool ebb_device_order(ebb_device *device, ebb_wait reason, ebb_device_stream later,
                      ebb_device_stream earlier);

/* Starts to copy part of a segment between its buffer and its piece. True if the copy may run. */
bool ebb_device_copy(ebb_device *device, ebb_lane *lane, const ebb_segment *segment,
                     size_t offset_bytes, size_t size_bytes);

/* Bytes per second, or 0 while unknown. */
double ebb_device_lane_rate(ebb_device *device, ebb_lane *lane);

/* These three work even after the driver has failed. The first takes no event too. */
void ebb_device_destroy_event(ebb_device *device, ebb_device_event *event);

/* Waits without the help of events: for one stream, or for each that a buffer is in use by. */
void ebb_device_drain(ebb_device *device, ebb_device_stream stream);
void ebb_device_quiesce(ebb_device *device);

/* slabs.c: pinned memory, and the buffers that it is cut into */

void ebb_device_put_on(ebb_device *device, ebb_buffer *buffer, ebb_rack rack);

/* All of it is one free buffer. */
void ebb_device_add_slab(ebb_device *device, size_t size_bytes);

/* A free buffer of just this size, from the smallest gap that will do. NULL if there is none. */
ebb_buffer *ebb_device_carve(ebb_device *device, size_t size_bytes);

/* Nothing uses the buffers of what these remove. The second is false if no slab is empty. */
void ebb_device_remove_slab(ebb_device *device, ebb_slab *slab);
bool ebb_device_remove_empty_slab(ebb_device *device);
void ebb_device_free_slabs(ebb_device *device);

/* pinned.c: the pool of buffers */

static inline ebb_buffer *ebb_device_first_on(const ebb_device *device, ebb_rack rack) {
    return EBB_ITEM(device->pool.racks[rack].first, ebb_buffer, link);
}

static inline bool ebb_buffer_is_busy(const ebb_buffer *buffer) {
    return buffer->rack <= EBB_RACK_READING;
}

/* A free buffer. Without `wait`, NULL unless one is to be had at once. */
ebb_buffer *ebb_device_take_buffer(ebb_device *device, size_t size_bytes, bool wait);

/* Asks the host what the pool may hold, with `coming_bytes` more about to be taken. */
void ebb_device_learn_share(ebb_device *device, size_t coming_bytes);

/* The same at a point, where the process also counts against the host's budget. */
void ebb_device_watch_host(ebb_sched *sched);

/* The part of pinned memory that copies may fill. The rest is for those on their way. */
static inline size_t ebb_device_ram_bytes(const ebb_device *device) {
    return device->pool.limit_bytes - device->pool.limit_bytes / 4;
}

/* Keeps the pool within its share, and the disk busy with what must go there. */
void ebb_device_tend_pool(ebb_device *device);

/* segments.c: copies between the device, buffers and the disk */

static inline bool ebb_segment_has_copy(const ebb_segment *segment) {
    return segment->buffer || segment->on_disk || segment->blank;
}

/* Puts a segment's buffer, unless it is busy, on the rack that its state calls for. */
void ebb_device_rerack(ebb_device *device, ebb_segment *segment);

/* Takes the buffer from a segment that has another copy. */
void ebb_device_drop_buffer(ebb_device *device, ebb_segment *segment);

/* The segment has changed on the device, or is gone. */
void ebb_device_drop_copy(ebb_device *device, ebb_segment *segment);

/* The caller has ordered the outward stream after the piece's user. */
bool ebb_device_download(ebb_device *device, ebb_segment *segment, bool wait);

/* From a buffer that is not busy. The caller has ordered the inward stream. */
bool ebb_device_upload(ebb_device *device, ebb_segment *segment, size_t offset_bytes,
                       size_t size_bytes);

void ebb_device_spill(ebb_device *device, ebb_buffer *buffer);

/* Starts to bring a segment to RAM, from wherever it is. False if that would have to wait. */
bool ebb_device_stage(ebb_device *device, ebb_segment *segment);

/* Whether the segment is now in a buffer that is not busy. */
bool ebb_device_load(ebb_device *device, ebb_segment *segment, bool wait);

/* Keeps a segment in such a buffer. Unless `keep_bytes`, the caller replaces all of them. */
bool ebb_device_hold_segment(ebb_device *device, ebb_segment *segment, bool keep_bytes);
void ebb_device_release_segment(ebb_device *device, ebb_segment *segment);

/* The bytes in a held segment's buffer have changed, or will by work on the current stream. */
void ebb_device_note_change(ebb_device *device, ebb_segment *segment);
void ebb_device_lend(ebb_device *device, ebb_segment *segment, size_t used_bytes);

/* Waits for a busy buffer. */
void ebb_device_finish(ebb_device *device, ebb_buffer *buffer);

/* Finishes the transfers that have ended. */
void ebb_device_collect(ebb_device *device);

/* pieces.c: a piece's way off the device and back */

bool ebb_device_is_all_zeros(const ebb_device_piece *piece);
void ebb_device_rerack_piece(ebb_device *device, ebb_device_piece *piece);

/* Work on the current stream may use a resident piece from now on. */
void ebb_device_use(ebb_device *device, ebb_device_piece *piece);

/* A resident piece changes, or any piece is gone. */
void ebb_device_invalidate(ebb_device *device, ebb_device_piece *piece);

/* Asks for a whole copy of a resident piece. */
void ebb_device_write_out(ebb_device *device, ebb_device_piece *piece);

/* Sends what segments it can of a piece in a line. True once the piece is in none. */
bool ebb_device_advance(ebb_device *device, ebb_device_piece *piece, bool wait);

/* Waits until no copy reads the piece's memory, or until none uses it at all. */
void ebb_device_finish_downloads(ebb_device *device, ebb_device_piece *piece);
void ebb_device_finish_transfers(ebb_device *device, ebb_device_piece *piece);

/* Before its memory goes: the allocator knows only of the stream that it was obtained on. */
bool ebb_device_order_home(ebb_device *device, const ebb_device_piece *piece);

/* To AWAY, from USABLE with a whole copy or from ARRIVING. No copy uses its memory. */
bool ebb_device_give_back(ebb_device *device, ebb_device_piece *piece);

/* AWAY to ARRIVING. Returns the allocator's failure without keeping it. */
ebb_status ebb_device_start_fetch(ebb_device *device, ebb_device_piece *piece);
void ebb_device_give_up_fetch(ebb_device *device, ebb_device_piece *piece);

/* ARRIVING to USABLE. */
bool ebb_device_arrive(ebb_device *device, ebb_device_piece *piece);

/* Counts a movable piece's device memory, or stops. */
void ebb_device_count_resident(ebb_device *device, const ebb_device_piece *piece, bool add);

/* blocks.c: blocks from adoption to destruction */

void ebb_device_count_block(ebb_sched *sched, ebb_block *block);
bool ebb_device_retire(ebb_sched *sched, ebb_block *block);
bool ebb_device_destroy_block(ebb_sched *sched, ebb_block *block, bool wait);

/* A dying one, whose memory has been seen to. */
void ebb_device_free_block(ebb_device *device, ebb_block *block);

/* budget.c: the device's budget */

void ebb_device_open_budget(ebb_device *device, const ebb_device_options *options);

/* The one that was set, and what the allocator has been found to waste. */
static inline size_t ebb_device_margin_bytes(const ebb_device *device) {
    return device->budget.margin_bytes + device->budget.waste_bytes;
}

/* Also brings the budget's own figures up to date. */
bool ebb_device_ask_usage(ebb_device *device, ebb_device_usage *usage);

void ebb_device_note_peak(ebb_device *device, size_t peak_bytes);
void ebb_device_end_stretch(ebb_device *device);
void ebb_device_begin_stretch(ebb_device *device);

size_t ebb_device_workable_bytes(const ebb_device *device, size_t need_bytes);

void ebb_device_set_headroom(ebb_sched *sched);
ebb_occupancy ebb_device_occupancy(const ebb_sched *sched);
ebb_status ebb_device_check_budgets(ebb_sched *sched);

/* reserve.c: keeping the allocator's cache within the budget too */

/* Sees to it that allocating `size_bytes` does not take what is reserved over the budget. False if
 * blocks must leave first: the margin has then grown by as much. */
bool ebb_device_try_reserve(ebb_device *device, size_t size_bytes);

/* The same, sending blocks away for as long as that helps. */
void ebb_device_reserve(ebb_device *device, size_t size_bytes);

/* timer.c: the device's own time for each point */

/* Brackets our work at the current point. */
void ebb_device_open_mark(ebb_sched *sched, bool traced);
void ebb_device_close_mark(ebb_device *device);

/* The current point updates so much in mapped memory, which shows the link's rate too. */
void ebb_device_time_mapped(ebb_device *device, size_t size_bytes);

/* Lets the device get one point closer, if it is more than `lead` behind. */
bool ebb_device_catch_up(ebb_device *device, size_t lead);
void ebb_device_take_all_times(ebb_sched *sched);

/* Takes the times of the points that the device has passed. */
void ebb_device_read_marks(ebb_device *device);

/* The current trace is about to become the previous one. */
void ebb_device_age_marks(ebb_device *device);

void ebb_device_free_marks(ebb_device *device);

/* staging.c: reading ahead from disk */

/* False once enough is on its way. */
bool ebb_device_stage_piece(ebb_device *device, ebb_device_piece *piece);

/* For the fetches that are under way, wanted or planned. */
void ebb_device_stage_fetches(ebb_device *device);

/* For the operands of the next slices that are worked on in host memory. */
void ebb_device_stage_slices(ebb_device *device, const ebb_job *job, const ebb_slice *slice);

/* What was read ahead for a use that never came must not keep others from being read. */
void ebb_device_forget_wants(ebb_device *device);

/* access.c: the host's way to a block's bytes */

/* A byte of a block. */
typedef struct ebb_spot {
    ebb_segment *segment;
    size_t offset_bytes; /* within the segment */
} ebb_spot;

ebb_spot ebb_device_spot(const ebb_device *device, const ebb_block *block, size_t offset_bytes);

/* Leaves a piece away, or usable on the current stream. */
bool ebb_device_finish_arriving(ebb_device *device, ebb_device_piece *piece);

/* Releases a held segment, and sends the bytes that have changed on to the device if the piece is
 * there. */
void ebb_device_commit(ebb_device *device, ebb_spot spot, size_t size_bytes);

/* slices.c */

size_t ebb_device_batch_bytes(const ebb_sched *sched);
void ebb_device_begin_slice(ebb_sched *sched, const ebb_job *job, ebb_slice *slice);
bool ebb_device_finish_batch(ebb_sched *sched, ebb_slice *batch, bool held, ebb_error *error);

/* norm.c */

/* Has the squares of a usable gradient summed. */
bool ebb_device_sum(ebb_device *device, ebb_device_piece *piece);

/* report.c */

ebb_plan_options ebb_device_describe(ebb_sched *sched);
void ebb_device_report(ebb_sched *sched, ebb_report *report);

#endif
