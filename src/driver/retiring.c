#include "driver/retiring.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/list.h"

/* An event of the driver's. It is spare, or has users, or is retired. */
typedef struct recording {
    ebb_link link;
    ebb_device_event event;
    bool timed;
    bool is_pending; /* it is recorded, and nobody has seen that happen */
    size_t users;    /* the event that holds it, and each wait for it that may be unfinished */
    /* A receipt is recorded straight after a stream's wait, and so tells when that has passed. */
    struct recording *awaited;
    ebb_device_stream stream;
} recording;

/* What the table's callers have as an event. */
struct ebb_driver_event {
    bool timed;
    recording *latest; /* NULL until it is recorded */
};

typedef struct ebb_retiring {
    ebb_driver_table table;
    const ebb_driver_table *own; /* the back end's */
    pthread_mutex_t lock;
    ebb_list spare[2]; /* untimed and timed */
    ebb_list retired;  /* oldest first */
    ebb_list lost;     /* receipts that could not be recorded: only their streams can tell */
} ebb_retiring;

static ebb_retiring *lock(ebb_driver *device) {
    pthread_mutex_lock(&device->retiring->lock);
    return device->retiring;
}

static ebb_status unlock(ebb_retiring *self, ebb_status status) {
    pthread_mutex_unlock(&self->lock);
    return status;
}

static void let_go(ebb_retiring *self, recording *used) {
    if (used && --used->users == 0) {
        ebb_list_append(used->is_pending ? &self->retired : &self->spare[used->timed], &used->link);
    }
}

static void make_spare(ebb_retiring *self, ebb_list *from, recording *past) {
    ebb_list_remove(from, &past->link);
    ebb_list_append(&self->spare[past->timed], &past->link);
    let_go(self, past->awaited);
    past->awaited = NULL;
    past->is_pending = false;
}

/* Only until there is a spare, and never past one that is pending: so it asks about once a call. */
static ebb_status collect(ebb_driver *device, bool timed) {
    ebb_retiring *self = device->retiring;
    bool done = true;
    while (done && self->retired.first && !self->spare[timed].first) {
        recording *oldest = EBB_ITEM(self->retired.first, recording, link);
        EBB_TRY(self->own->event_query(device, oldest->event, &done));
        if (done) {
            make_spare(self, &self->retired, oldest);
        }
    }
    return EBB_OK;
}

static ebb_status make_recording(ebb_driver *device, bool timed, recording **made) {
    recording *fresh = malloc(sizeof *fresh);
    if (!fresh) {
        return ebb_out_of_memory("an event");
    }
    *fresh = (recording){.timed = timed, .users = 1};
    ebb_status status = device->retiring->own->event_create(device, timed, &fresh->event);
    if (status == EBB_OK) {
        *made = fresh;
    } else {
        free(fresh);
    }
    return status;
}

/* An idle one, whose only user is the caller. */
static ebb_status take(ebb_driver *device, bool timed, recording **taken) {
    ebb_list *spares = &device->retiring->spare[timed];
    EBB_TRY(collect(device, timed));
    recording *spare = EBB_ITEM(spares->first, recording, link);
    if (!spare) {
        return make_recording(device, timed, taken);
    }
    ebb_list_remove(spares, &spare->link);
    spare->users = 1;
    *taken = spare;
    return EBB_OK;
}

static ebb_status event_create(ebb_driver *device, bool timed, ebb_device_event *event) {
    (void)device;
    *event = malloc(sizeof **event);
    if (!*event) {
        return ebb_out_of_memory("an event");
    }
    **event = (struct ebb_driver_event){.timed = timed};
    return EBB_OK;
}

static ebb_status event_destroy(ebb_driver *device, ebb_device_event event) {
    ebb_retiring *self = lock(device);
    let_go(self, event->latest);
    free(event);
    return unlock(self, EBB_OK);
}

static ebb_status event_record(ebb_driver *device, ebb_device_event event,
                               ebb_device_stream stream) {
    ebb_retiring *self = lock(device);
    recording *next = NULL;
    ebb_status status = take(device, event->timed, &next);
    if (status == EBB_OK) {
        status = self->own->event_record(device, next->event, stream);
    }
    if (status != EBB_OK) {
        let_go(self, next);
        return unlock(self, status);
    }
    next->is_pending = true;
    let_go(self, event->latest);
    event->latest = next;
    return unlock(self, EBB_OK);
}

static ebb_status wait_with_receipt(ebb_driver *device, ebb_device_stream stream,
                                    recording *awaited) {
    ebb_retiring *self = device->retiring;
    recording *receipt = NULL;
    EBB_TRY(take(device, false, &receipt));
    ebb_status status = self->own->stream_wait_event(device, stream, awaited->event);
    if (status != EBB_OK) {
        let_go(self, receipt);
        return status;
    }
    awaited->users++;
    status = self->own->event_record(device, receipt->event, stream);
    *receipt = (recording){.event = receipt->event, .awaited = awaited, .stream = stream};
    ebb_list_append(status == EBB_OK ? &self->retired : &self->lost, &receipt->link);
    return status;
}

static ebb_status stream_wait_event(ebb_driver *device, ebb_device_stream stream,
                                    ebb_device_event event) {
    ebb_retiring *self = lock(device);
    return unlock(self, event->latest ? wait_with_receipt(device, stream, event->latest) : EBB_OK);
}

static ebb_status event_query(ebb_driver *device, ebb_device_event event, bool *done) {
    ebb_retiring *self = lock(device);
    recording *latest = event->latest;
    ebb_status status = EBB_OK;
    *done = true;
    if (latest) {
        status = self->own->event_query(device, latest->event, done);
        latest->is_pending &= !*done;
    }
    return unlock(self, status);
}

/* Other threads go on meanwhile. */
static ebb_status event_synchronize(ebb_driver *device, ebb_device_event event) {
    ebb_retiring *self = lock(device);
    recording *awaited = event->latest;
    if (!awaited) {
        return unlock(self, EBB_OK);
    }
    awaited->users++;
    (void)unlock(self, EBB_OK);
    ebb_status status = self->own->event_synchronize(device, awaited->event);
    (void)lock(device);
    awaited->is_pending &= status != EBB_OK;
    let_go(self, awaited);
    return unlock(self, status);
}

static ebb_status event_elapsed(ebb_driver *device, ebb_device_event start, ebb_device_event end,
                                uint64_t *elapsed_ns) {
    ebb_retiring *self = lock(device);
    if (!start->latest || !end->latest) {
        return unlock(self, ebb_fail(EBB_INVALID, "an event that was never recorded has no time"));
    }
    return unlock(self, self->own->event_elapsed(device, start->latest->event, end->latest->event,
                                                 elapsed_ns));
}

/* In these two, a second failure means a dead device, on which nothing runs any more. */
static void finish_stream(ebb_driver *device, ebb_device_stream stream, ebb_error *first) {
    ebb_status status = device->retiring->own->stream_synchronize(device, stream);
    if (status != EBB_OK) {
        ebb_error_keep(first, status);
        (void)device->retiring->own->stream_synchronize(device, stream);
    }
}

static void finish_event(ebb_driver *device, ebb_device_event event, ebb_error *first) {
    ebb_status status = device->retiring->own->event_synchronize(device, event);
    if (status != EBB_OK) {
        ebb_error_keep(first, status);
        (void)device->retiring->own->event_synchronize(device, event);
    }
}

static ebb_status stream_destroy(ebb_driver *device, ebb_device_stream stream) {
    ebb_error first = {0};
    finish_stream(device, stream, &first);
    ebb_retiring *self = lock(device);
    EBB_EACH (recording, receipt, self->lost, link) {
        if (receipt->stream == stream) {
            make_spare(self, &self->lost, receipt);
        }
    }
    ebb_error_keep(&first, self->own->stream_destroy(device, stream));
    return unlock(self, ebb_error_raise(&first));
}

static ebb_status close_device(ebb_driver *device) {
    ebb_retiring *self = device->retiring;
    ebb_error first = {0};
    EBB_EACH (recording, receipt, self->lost, link) {
        finish_stream(device, receipt->stream, &first);
        make_spare(self, &self->lost, receipt);
    }
    while (self->retired.first) {
        recording *oldest = EBB_ITEM(self->retired.first, recording, link);
        finish_event(device, oldest->event, &first);
        make_spare(self, &self->retired, oldest);
    }
    for (size_t timed = 0; timed < 2; timed++) {
        EBB_EACH (recording, spare, self->spare[timed], link) {
            ebb_error_keep(&first, self->own->event_destroy(device, spare->event));
            free(spare);
        }
    }
    ebb_error_keep(&first, self->own->close(device));
    pthread_mutex_destroy(&self->lock);
    free(self);
    return ebb_error_raise(&first);
}

bool ebb_retiring_install(ebb_driver *device) {
    ebb_retiring *self = malloc(sizeof *self);
    if (!self) {
        return false;
    }
    *self = (ebb_retiring){.table = *device->table, .own = device->table};
    pthread_mutex_init(&self->lock, NULL);
    self->table.close = close_device;
    self->table.stream_destroy = stream_destroy;
    self->table.stream_wait_event = stream_wait_event;
    self->table.event_create = event_create;
    self->table.event_destroy = event_destroy;
    self->table.event_record = event_record;
    self->table.event_query = event_query;
    self->table.event_synchronize = event_synchronize;
    self->table.event_elapsed = event_elapsed;
    device->retiring = self;
    device->table = &self->table;
    return true;
}
