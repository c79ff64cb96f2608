/* Loads a vendor's library, and lists or opens its devices. */
#include "driver/back_end.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "driver/retiring.h"

static const ebb_back_end *const BACK_ENDS[] = {&ebb_cuda, &ebb_hip, &ebb_acl, NULL};

static ebb_status find_back_end(const char *name, const ebb_back_end **found) {
    for (const ebb_back_end *const *each = BACK_ENDS; *each; each++) {
        if (strcmp((*each)->name, name) == 0) {
            *found = *each;
            return EBB_OK;
        }
    }
    return ebb_fail(EBB_INVALID, "no back end is named %s", name);
}

static ebb_status load(const ebb_back_end *back_end, const char *library, ebb_driver *state,
                       int *count) {
    const char *file = library ? library : back_end->library;
    /* It is never closed, since it may have started threads. Loading it again is cheap. */
    void *loaded = dlopen(file, RTLD_NOW | RTLD_LOCAL);
    if (!loaded) {
        return ebb_fail(EBB_UNSUPPORTED, "no %s driver: %s", back_end->name, dlerror());
    }
    for (const ebb_symbol *symbol = back_end->symbols; symbol->name; symbol++) {
        void *function = dlsym(loaded, symbol->name);
        if (!function) {
            return ebb_fail(EBB_UNSUPPORTED,
                            "the %s driver %s has no %s: it must be for %s or later",
                            back_end->name, file, symbol->name, back_end->oldest);
        }
        memcpy((char *)state + symbol->offset_bytes, (const void *)&function, sizeof function);
    }
    return back_end->start(state, file, count);
}

static ebb_status describe(const ebb_back_end *back_end, ebb_driver *state, int ordinal,
                           ebb_device_facts *facts) {
    *facts = (ebb_device_facts){.ordinal = ordinal};
    return back_end->describe(state, facts);
}

ebb_status ebb_driver_list(ebb_driver_name name, ebb_device_facts *facts, int capacity,
                           int *count) {
    const ebb_back_end *back_end = NULL;
    *count = 0;
    EBB_TRY(find_back_end(name.back_end, &back_end));
    ebb_driver *state = calloc(1, back_end->state_bytes);
    if (!state) {
        return ebb_out_of_memory("a device");
    }
    ebb_status status = load(back_end, name.library, state, count);
    for (int ordinal = 0; status == EBB_OK && ordinal < *count && ordinal < capacity; ordinal++) {
        status = describe(back_end, state, ordinal, &facts[ordinal]);
    }
    free(state);
    return status;
}

static ebb_status join(const ebb_back_end *back_end, const char *library, int ordinal,
                       ebb_driver *state) {
    int count = 0;
    EBB_TRY(load(back_end, library, state, &count));
    if (ordinal < 0 || ordinal >= count) {
        return ebb_fail(EBB_UNSUPPORTED, "no %s device has the number %d: the driver sees %d",
                        back_end->name, ordinal, count);
    }
    EBB_TRY(describe(back_end, state, ordinal, &state->facts));
    state->table = back_end->table;
    return back_end->join ? back_end->join(state) : EBB_OK;
}

ebb_status ebb_driver_open(ebb_driver_name name, int ordinal, ebb_driver **device) {
    const ebb_back_end *back_end = NULL;
    *device = NULL;
    EBB_TRY(find_back_end(name.back_end, &back_end));
    ebb_driver *state = calloc(1, back_end->state_bytes);
    if (!state) {
        return ebb_out_of_memory("a device");
    }
    ebb_status status = join(back_end, name.library, ordinal, state);
    if (status != EBB_OK) {
        free(state);
        return status;
    }
    if (back_end->needs_retiring && !ebb_retiring_install(state)) {
        (void)state->table->close(state);
        return ebb_out_of_memory("a device");
    }
    *device = state;
    return EBB_OK;
}
