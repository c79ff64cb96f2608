/* What the files of the device runtime share. Every function here needs the lock.
 *
 * Most return no status: they keep a failure in the runtime, which stops new work from starting,
 * and ebb_tier_leave() hands it to the caller. */
#ifndef EBB_TIER_INTERNAL_H
#define EBB_TIER_INTERNAL_H

#include "memory/device/types.h"
#include "memory/device/waits.h"

#define EBB_UNLIMITED_BYTES (SIZE_MAX / 4)

/* An update on the host holds six, and transfers need some more. */
enum {
    EBB_FEWEST_BUFFERS = 8
};

#define EBB_EACH_TIER_BLOCK(block, list)                                                    \
    for (ebb_tier_block * (block) = EBB_ITEM((list)->first, ebb_tier_block, link); (block); \
         (block) = EBB_ITEM((block)->link.next, ebb_tier_block, link))

#define EBB_EACH_PIECE(piece, block)                 \
    for (ebb_tier_piece * (piece) = (block)->pieces; \
         (piece) < (block)->pieces + (block)->piece_count; (piece)++)

#define EBB_EACH_SEGMENT(segment, piece)              \
    for (ebb_segment * (segment) = (piece)->segments; \
         (segment) < (piece)->segments + (piece)->segment_count; (segment)++)

/* Calls the device's table, and says whether all is still well with the driver. */
#define EBB_DRIVE(runtime, function, ...) \
    (!ebb_tier_is_broken(runtime) &&      \
     ebb_tier_driver_ok((runtime),        \
                        (runtime)->device->table->function((runtime)->device, __VA_ARGS__)))

static inline bool ebb_tier_is_broken(const ebb_tier_runtime *runtime) {
    return runtime->driver_error.status != EBB_OK;
}

static inline bool ebb_tier_has_failed(const ebb_tier_runtime *runtime) {
    return runtime->error.status != EBB_OK || ebb_tier_is_broken(runtime);
}

/* Both keep a failure, and return whether there was none. */
static inline bool ebb_tier_ok(ebb_tier_runtime *runtime, ebb_status status) {
    ebb_error_keep(&runtime->error, status);
    return status == EBB_OK;
}

static inline bool ebb_tier_driver_ok(ebb_tier_runtime *runtime, ebb_status status) {
    ebb_error_keep(&runtime->driver_error, status);
    return status == EBB_OK;
}

static inline bool ebb_tier_is_inside(const ebb_tier_runtime *runtime) {
    return runtime->activity >= EBB_EVALUATING;
}

static inline bool ebb_tier_is_recording(const ebb_tier_runtime *runtime) {
    return !runtime->closed && runtime->activity != EBB_IDLE && runtime->activity != EBB_EVALUATING;
}

static inline bool ebb_tier_has_budget(const ebb_tier_runtime *runtime) {
    return !runtime->closed || runtime->pages_on;
}

/* Whether the user's code can get at it while it is resident. */
static inline bool ebb_tier_is_reachable(const ebb_tier_block *block) {
    return block->role == EBB_ROLE_PARAMETER || block->role == EBB_ROLE_GRADIENT;
}

static inline ebb_tier_role_report *ebb_tier_counts(ebb_tier_runtime *runtime,
                                                    const ebb_tier_piece *piece) {
    return &runtime->report.roles[piece->block->role];
}

/* Adds bytes of a piece to a tier's count, or takes them out. */
static inline void ebb_tier_count(ebb_tier_runtime *runtime, const ebb_tier_piece *piece,
                                  ebb_level level, size_t size_bytes, bool add) {
    ebb_tier_role_report *counts = ebb_tier_counts(runtime, piece);
    counts->bytes[level] += add ? size_bytes : -size_bytes;
    counts->peak_bytes[level] = ebb_max(counts->peak_bytes[level], counts->bytes[level]);
}

static inline size_t ebb_tier_bytes_in(const ebb_tier_runtime *runtime, ebb_level level) {
    size_t size_bytes = 0;
    for (int role = 0; role < EBB_ROLE_COUNT; role++) {
        size_bytes += runtime->report.roles[role].bytes[level];
    }
    return size_bytes;
}

/* calls.c: what every public call does first and last, and the notices */

/* Takes the lock and hears the notices. False if the call must do nothing but leave. */
bool ebb_tier_lock(ebb_tier_runtime *runtime);

/* The same for a call that may move blocks: this ends the stretch as well. */
bool ebb_tier_enter(ebb_tier_runtime *runtime, ebb_device_stream stream);

/* Returns the call's status. Quietly, a failure is left for the next call. */
ebb_status ebb_tier_unlock(ebb_tier_runtime *runtime);
void ebb_tier_unlock_quietly(ebb_tier_runtime *runtime);

/* Concluding begins the next stretch, and may fail. Leaving concludes and unlocks. */
void ebb_tier_conclude(ebb_tier_runtime *runtime);
ebb_status ebb_tier_leave(ebb_tier_runtime *runtime);

/* lanes.c: the side streams */

bool ebb_tier_open_lanes(ebb_tier_runtime *runtime);
void ebb_tier_close_lanes(ebb_tier_runtime *runtime);

/* Later work on `later` waits for all that is on `earlier` now. */
bool ebb_tier_order(ebb_tier_runtime *runtime, ebb_wait reason, ebb_device_stream later,
                    ebb_device_stream earlier);

/* Starts to copy part of a segment between its buffer and its piece. True if the copy may run. */
bool ebb_tier_copy(ebb_tier_runtime *runtime, ebb_lane *lane, const ebb_segment *segment,
                   size_t offset_bytes, size_t size_bytes);

/* Bytes per second, or 0 while unknown. */
double ebb_tier_lane_rate(ebb_tier_runtime *runtime, ebb_lane *lane);

/* These three work even after the driver has failed. The first takes no event too. */
void ebb_tier_destroy_event(ebb_tier_runtime *runtime, ebb_device_event *event);

/* Waits without the help of events: for one stream, or for each that a buffer is in use by. */
void ebb_tier_drain(ebb_tier_runtime *runtime, ebb_device_stream stream);
void ebb_tier_quiesce(ebb_tier_runtime *runtime);

/* slabs.c: pinned memory, and the buffers that it is cut into */

void ebb_tier_put_on(ebb_tier_runtime *runtime, ebb_buffer *buffer, ebb_rack rack);

/* All of it is one free buffer. */
void ebb_tier_add_slab(ebb_tier_runtime *runtime, size_t size_bytes);

/* A free buffer of just this size, from the smallest gap that will do. NULL if there is none. */
ebb_buffer *ebb_tier_carve(ebb_tier_runtime *runtime, size_t size_bytes);

/* Nothing uses the buffers of what these remove. The second is false if no slab is empty. */
void ebb_tier_remove_slab(ebb_tier_runtime *runtime, ebb_slab *slab);
bool ebb_tier_remove_empty_slab(ebb_tier_runtime *runtime);
void ebb_tier_free_slabs(ebb_tier_runtime *runtime);

/* pinned.c: the pool of buffers */

static inline ebb_buffer *ebb_tier_first_on(const ebb_tier_runtime *runtime, ebb_rack rack) {
    return EBB_ITEM(runtime->pool.racks[rack].first, ebb_buffer, link);
}

static inline bool ebb_buffer_is_busy(const ebb_buffer *buffer) {
    return buffer->rack <= EBB_RACK_READING;
}

/* A free buffer. Without `wait`, NULL unless one is to be had at once. */
ebb_buffer *ebb_tier_take_buffer(ebb_tier_runtime *runtime, size_t size_bytes, bool wait);

/* Asks the host what the pool may hold, with `coming_bytes` more about to be taken. */
void ebb_tier_learn_share(ebb_tier_runtime *runtime, size_t coming_bytes);

/* The same at a point, where the process also counts against the host's budget. */
void ebb_tier_watch_host(ebb_tier_runtime *runtime);

/* Keeps the pool within its share, and the disk busy with what must go there. */
void ebb_tier_tend_pool(ebb_tier_runtime *runtime);

/* segments.c: copies between the device, buffers and the disk */

static inline bool ebb_segment_has_copy(const ebb_segment *segment) {
    return segment->buffer || segment->on_disk || segment->blank;
}

/* Puts a segment's buffer, unless it is busy, on the rack that its state calls for. */
void ebb_tier_rerack(ebb_tier_runtime *runtime, ebb_segment *segment);

/* Takes the buffer from a segment that has another copy. */
void ebb_tier_drop_buffer(ebb_tier_runtime *runtime, ebb_segment *segment);

/* The segment has changed on the device, or is gone. */
void ebb_tier_drop_copy(ebb_tier_runtime *runtime, ebb_segment *segment);

/* The caller has ordered the outward stream after the piece's user. */
bool ebb_tier_download(ebb_tier_runtime *runtime, ebb_segment *segment, bool wait);

/* From a buffer that is not busy. The caller has ordered the inward stream. */
bool ebb_tier_upload(ebb_tier_runtime *runtime, ebb_segment *segment, size_t offset_bytes,
                     size_t size_bytes);

void ebb_tier_spill(ebb_tier_runtime *runtime, ebb_buffer *buffer);

/* Starts to bring a segment to RAM, from wherever it is. False if that would have to wait. */
bool ebb_tier_stage(ebb_tier_runtime *runtime, ebb_segment *segment);

/* Whether the segment is now in a buffer that is not busy. */
bool ebb_tier_load(ebb_tier_runtime *runtime, ebb_segment *segment, bool wait);

/* Keeps a segment in such a buffer. Unless `keep_bytes`, the caller replaces all of them. */
bool ebb_tier_hold_segment(ebb_tier_runtime *runtime, ebb_segment *segment, bool keep_bytes);
void ebb_tier_release_segment(ebb_tier_runtime *runtime, ebb_segment *segment);

/* The bytes in a held segment's buffer have changed, or will by work on the current stream. */
void ebb_tier_note_change(ebb_tier_runtime *runtime, ebb_segment *segment);
void ebb_tier_lend(ebb_tier_runtime *runtime, ebb_segment *segment);

/* Waits for a busy buffer. */
void ebb_tier_finish(ebb_tier_runtime *runtime, ebb_buffer *buffer);

/* Finishes the transfers that have ended. */
void ebb_tier_collect(ebb_tier_runtime *runtime);

/* pieces.c: a piece's way off the device and back */

bool ebb_piece_is_blank(const ebb_tier_piece *piece);
void ebb_tier_rerack_piece(ebb_tier_runtime *runtime, ebb_tier_piece *piece);

/* Work on the current stream may use a resident piece from now on. */
void ebb_tier_use(ebb_tier_runtime *runtime, ebb_tier_piece *piece);

/* A resident piece changes, or any piece is gone. */
void ebb_tier_invalidate(ebb_tier_runtime *runtime, ebb_tier_piece *piece);

/* Asks for a whole copy of a resident piece. */
void ebb_tier_write_out(ebb_tier_runtime *runtime, ebb_tier_piece *piece);

/* Sends what segments it can of a piece in a queue. True once the piece is in none. */
bool ebb_tier_advance(ebb_tier_runtime *runtime, ebb_tier_piece *piece, bool wait);

/* Waits until no copy reads the piece's memory, or until none uses it at all. */
void ebb_tier_finish_downloads(ebb_tier_runtime *runtime, ebb_tier_piece *piece);
void ebb_tier_finish_transfers(ebb_tier_runtime *runtime, ebb_tier_piece *piece);

/* Before its memory goes: the allocator knows only of the stream that it was obtained on. */
bool ebb_tier_order_home(ebb_tier_runtime *runtime, const ebb_tier_piece *piece);

/* To ABSENT, from RESIDENT with a whole copy or from ARRIVING. No copy uses its memory. */
bool ebb_tier_give_back(ebb_tier_runtime *runtime, ebb_tier_piece *piece);

/* ABSENT to ARRIVING. Returns the allocator's failure without keeping it. */
ebb_status ebb_tier_start_fetch(ebb_tier_runtime *runtime, ebb_tier_piece *piece);
void ebb_tier_give_up_fetch(ebb_tier_runtime *runtime, ebb_tier_piece *piece);

/* ARRIVING to RESIDENT. */
bool ebb_tier_arrive(ebb_tier_runtime *runtime, ebb_tier_piece *piece);

/* Counts a movable piece's device memory, or stops. */
void ebb_tier_count_resident(ebb_tier_runtime *runtime, const ebb_tier_piece *piece, bool add);

/* traffic.c: the stands, and the moves between them */

/* Puts a piece at the end of the stand that its state calls for. */
void ebb_tier_restand(ebb_tier_runtime *runtime, ebb_tier_piece *piece);

/* Both leave alone a piece that is held. */
void ebb_tier_send_away(ebb_tier_runtime *runtime, ebb_tier_piece *piece);
void ebb_tier_call_back(ebb_tier_runtime *runtime, ebb_tier_piece *piece);

/* Frees `size_bytes` beside the headroom, or as much as it can, waiting if need be. */
void ebb_tier_clear(ebb_tier_runtime *runtime, size_t size_bytes);

/* Starts every transfer that can start. */
void ebb_tier_keep_moving(ebb_tier_runtime *runtime);

/* Before the user's code runs, and after it. */
void ebb_tier_settle(ebb_tier_runtime *runtime);
void ebb_tier_distrust_copies(ebb_tier_runtime *runtime);

/* blocks.c: blocks from adoption to destruction */

ebb_subject ebb_tier_subject(ebb_tier_piece *piece);

/* With 0, a name that no other step has. */
void ebb_tier_name_block(ebb_tier_runtime *runtime, ebb_tier_block *block, uint64_t name);

void ebb_tier_make_movable(ebb_tier_runtime *runtime, ebb_tier_block *block);
void ebb_tier_drop_reference(ebb_tier_runtime *runtime, ebb_tier_block *block);

/* Destroys the dying blocks that no copy uses, or with `wait` all. False if none. */
bool ebb_tier_bury(ebb_tier_runtime *runtime, bool wait);

/* A dying one, whose memory has been seen to. */
void ebb_tier_free_block(ebb_tier_runtime *runtime, ebb_tier_block *block);

/* placement.c */

/* Applies the policy to optimizer state, if either has changed. */
void ebb_tier_place_state(ebb_tier_runtime *runtime);

/* budget.c: the device's budget */

void ebb_tier_open_budget(ebb_tier_runtime *runtime, const ebb_tier_options *options);

/* The one that was set, and what the allocator has been found to waste. */
static inline size_t ebb_tier_margin_bytes(const ebb_tier_runtime *runtime) {
    return runtime->budget.margin_bytes + runtime->budget.waste_bytes;
}

/* Also brings the budget's own figures up to date. */
bool ebb_tier_ask_usage(ebb_tier_runtime *runtime, ebb_tier_usage *usage);

void ebb_tier_note_peak(ebb_tier_runtime *runtime, size_t peak_bytes);
void ebb_tier_end_stretch(ebb_tier_runtime *runtime);
void ebb_tier_begin_stretch(ebb_tier_runtime *runtime);

/* At a point, once the plan has been looked at. */
void ebb_tier_set_headroom(ebb_tier_runtime *runtime);

/* What movable pieces may take just now. */
size_t ebb_tier_allowance_bytes(const ebb_tier_runtime *runtime);

bool ebb_tier_is_pressed(const ebb_tier_runtime *runtime);
size_t ebb_tier_workable_bytes(const ebb_tier_runtime *runtime, size_t need_bytes);
void ebb_tier_check_budgets(ebb_tier_runtime *runtime);

/* reserve.c: keeping the allocator's cache within the budget too */

/* Sees to it that allocating `size_bytes` does not take what is reserved over the budget. False if
 * blocks must leave first: the margin has then grown by as much. */
bool ebb_tier_try_reserve(ebb_tier_runtime *runtime, size_t size_bytes);

/* The same, sending blocks away for as long as that helps. */
void ebb_tier_reserve(ebb_tier_runtime *runtime, size_t size_bytes);

/* timer.c: the device's own time for each point */

/* Brackets the runtime's work at the current point. */
void ebb_tier_open_mark(ebb_tier_runtime *runtime, bool recorded);
void ebb_tier_close_mark(ebb_tier_runtime *runtime);

/* The current point updates so much in mapped memory, which shows the link's rate too. */
void ebb_tier_time_mapped(ebb_tier_runtime *runtime, size_t size_bytes);

/* Lets the device get one point closer, if it is more than `lead` behind. */
bool ebb_tier_catch_up(ebb_tier_runtime *runtime, size_t lead);

/* Takes the times of the points that the device has passed. */
void ebb_tier_read_marks(ebb_tier_runtime *runtime);

/* The recording that was current is the previous one now. */
void ebb_tier_age_marks(ebb_tier_runtime *runtime);

void ebb_tier_free_marks(ebb_tier_runtime *runtime);

/* holds.c: pinning pieces, and fetching them on demand */

/* A hold with room for `count` pieces, and none yet. NULL on failure. */
ebb_tier_hold *ebb_tier_create_hold(ebb_tier_runtime *runtime, size_t count);
void ebb_tier_add_to_hold(ebb_tier_runtime *runtime, ebb_tier_hold *hold, ebb_tier_piece *piece,
                          bool write);

/* Starts to fetch what the hold lacks. True if the plan should have, or there is none. */
bool ebb_tier_request(ebb_tier_runtime *runtime, ebb_tier_hold *hold);

/* Makes all of it usable. */
void ebb_tier_await(ebb_tier_runtime *runtime, ebb_tier_hold *hold);

/* Takes NULL. */
void ebb_tier_end_hold(ebb_tier_runtime *runtime, ebb_tier_hold *hold);

/* events.c */

/* Has the squares of a resident gradient summed. */
bool ebb_tier_sum(ebb_tier_runtime *runtime, ebb_tier_piece *piece);

/* step.c: the timeline */

/* Returns the point's name, or 0 between steps. Saved tensors are named after the latest anchor. */
uint64_t ebb_tier_reach_point(ebb_tier_runtime *runtime, uint64_t key, bool is_anchor);

/* Takes over a hold, and ends it at the next point. Takes NULL. */
void ebb_tier_keep_briefly(ebb_tier_runtime *runtime, ebb_tier_hold *hold);

void ebb_tier_start_recording(ebb_tier_runtime *runtime);

/* guide.c: making and following the plan */

/* Performs the actions up to a point, and sets the headroom for the next stretch. */
void ebb_tier_follow(ebb_tier_runtime *runtime, uint64_t point_name);

/* Starts to read from disk what the plan will fetch next. */
void ebb_tier_stage_plan(ebb_tier_runtime *runtime);

/* With the step that just ended in `previous`. */
void ebb_tier_renew_plan(ebb_tier_runtime *runtime);

/* The part of pinned memory that copies may fill. The rest is for those on their way. */
size_t ebb_tier_ram_bytes(const ebb_tier_runtime *runtime);

/* lookahead.c: fetching ahead where no plan says what comes next */

/* Reads ahead for a piece, from a segment on. False once enough is on its way. */
bool ebb_tier_stage_piece(ebb_tier_runtime *runtime, ebb_tier_piece *piece, size_t first_segment);

void ebb_tier_look_past_parameter(ebb_tier_runtime *runtime, const ebb_tier_block *block);
void ebb_tier_look_past_saved(ebb_tier_runtime *runtime, const ebb_tier_saved *saved);

/* By policy: the activations of this layer, and of as many before it as the policy says. */
void ebb_tier_look_layers_ahead(ebb_tier_runtime *runtime, const ebb_tier_saved *saved);

/* What is updated off the device is always staged; the rest is called back only with `fetch`. */
void ebb_tier_look_past_update(ebb_tier_runtime *runtime, const ebb_tier_update *update,
                               bool fetch);

/* access.c: the host's way to a block's bytes */

/* A byte of a block. */
typedef struct ebb_spot {
    ebb_segment *segment;
    size_t offset_bytes; /* within the segment */
} ebb_spot;

ebb_spot ebb_tier_spot(const ebb_tier_runtime *runtime, ebb_tier_block *block, size_t offset_bytes);

/* Before the host changes a piece: leaves it absent, or usable on the current stream. */
bool ebb_tier_finish_arriving(ebb_tier_runtime *runtime, ebb_tier_piece *piece);

/* Releases a held segment, and sends the bytes that have changed on to the device if the piece is
 * there. */
void ebb_tier_commit(ebb_tier_runtime *runtime, ebb_spot spot, size_t size_bytes);

/* update.c */

/* Where an element of one of an update's arrays is. */
ebb_spot ebb_tier_element(const ebb_tier_runtime *runtime, const ebb_tier_task *task,
                          ebb_update_array array, size_t index);

/* report.c */

/* Fills in the four rates. */
void ebb_tier_measure_rates(ebb_tier_runtime *runtime, ebb_tier_report *report);

#endif
