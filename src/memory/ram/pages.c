#include "memory/ram/pages.h"

#include <string.h>

#include "base/error.h"
#include "os/memory.h"

#define VACANT_STRIP_BYTES (128 * EBB_MIB)

/* How far down a stack a row is looked for. */
enum {
    MOST_SEARCHED = 32
};

static void *pop_idle(ebb_pages *pages, size_t size_bytes) {
    void **stack = &pages->idle[ebb_class_index(size_bytes)];
    void *run = *stack;
    if (run) {
        *stack = *(void **)run;
        pages->idle_bytes -= size_bytes;
    }
    return run;
}

ebb_status ebb_pages_take(ebb_pages *pages, size_t size_bytes, void **run) {
    *run = pop_idle(pages, size_bytes);
    if (!*run) {
        EBB_TRY(ebb_os_memory_reserve(size_bytes, run));
        ebb_pages_populate(pages, *run, size_bytes);
    }
    return EBB_OK;
}

/* Runs are given back in the order of their addresses, so a row lies on its stack last run first.
 * Returns the link to the one that ends at `end`, if `count` follow each other from there. */
static void **find_row(void **link, const char *end, size_t run_bytes, size_t count) {
    for (int depth = 0; *link && (char *)*link + run_bytes != end; link = *link) {
        if (++depth == MOST_SEARCHED) {
            return NULL;
        }
    }
    for (char *run = *link; count > 0; count--, end = run, run = *(void **)run) {
        if (!run || run + run_bytes != end) {
            return NULL;
        }
    }
    return link;
}

void *ebb_pages_take_row(ebb_pages *pages, size_t run_bytes, size_t size_bytes) {
    size_t leading_count = (size_bytes - 1) / run_bytes;
    size_t last_bytes = size_bytes - leading_count * run_bytes;
    if (leading_count == 0) {
        return pop_idle(pages, last_bytes);
    }
    void **link = &pages->idle[ebb_class_index(last_bytes)];
    for (int depth = 0; *link && depth < MOST_SEARCHED; depth++, link = *link) {
        char *last = *link;
        void **stack = last_bytes == run_bytes ? *link : &pages->idle[ebb_class_index(run_bytes)];
        void **leading = find_row(stack, last, run_bytes, leading_count);
        if (leading) {
            char *first = last - leading_count * run_bytes;
            *leading = *(void **)first;
            *link = *(void **)last;
            pages->idle_bytes -= size_bytes;
            return first;
        }
    }
    return NULL;
}

ebb_status ebb_pages_fill(ebb_pages *pages, void *address, size_t size_bytes) {
    void *run = pop_idle(pages, size_bytes);
    if (!run) {
        ebb_pages_populate(pages, address, size_bytes);
        return EBB_OK;
    }
    ebb_status status = ebb_pages_place(run, address, size_bytes);
    if (status != EBB_OK) {
        ebb_pages_give(pages, run, size_bytes);
    }
    return status;
}

void ebb_pages_populate(ebb_pages *pages, void *address, size_t size_bytes) {
    ebb_pages_trim(pages, ebb_excess(pages->limit_bytes, size_bytes));
    ebb_os_memory_populate(address, size_bytes);
    pages->held_bytes += size_bytes;
    pages->run_count++;
}

ebb_status ebb_pages_place(void *run, void *address, size_t size_bytes) {
    if (!ebb_os_memory_move(run, address, size_bytes, false)) {
        EBB_TRY(ebb_os_memory_map_zeros(address, size_bytes));
        memcpy(address, run, size_bytes);
        ebb_os_memory_unmap(run, size_bytes);
    }
    return EBB_OK;
}

static void give_up_vacant(ebb_pages *pages) {
    ebb_os_memory_unmap(pages->vacant, pages->vacant_bytes);
    pages->vacant_bytes = 0;
}

/* Aligning a range for huge pages takes four system calls, so many are cut from one strip. Runs
 * that are lifted one after another then also form a row. */
static void *vacant_range(ebb_pages *pages, size_t size_bytes) {
    void *range = NULL;
    if (size_bytes % EBB_HUGE_PAGE_BYTES != 0 || size_bytes > VACANT_STRIP_BYTES) {
        return ebb_os_memory_reserve(size_bytes, &range) == EBB_OK ? range : NULL;
    }
    if (pages->vacant_bytes < size_bytes) {
        give_up_vacant(pages);
        if (ebb_os_memory_reserve(VACANT_STRIP_BYTES, &range) != EBB_OK) {
            return NULL;
        }
        pages->vacant = range;
        pages->vacant_bytes = VACANT_STRIP_BYTES;
    }
    pages->vacant += size_bytes;
    pages->vacant_bytes -= size_bytes;
    return pages->vacant - size_bytes;
}

void *ebb_pages_lift(ebb_pages *pages, void *address, size_t size_bytes) {
    void *run = vacant_range(pages, size_bytes);
    if (run && !ebb_os_memory_move(address, run, size_bytes, true)) {
        ebb_os_memory_unmap(run, size_bytes);
        return NULL;
    }
    return run;
}

void ebb_pages_give(ebb_pages *pages, void *run, size_t size_bytes) {
    void **stack = &pages->idle[ebb_class_index(size_bytes)];
    *(void **)run = *stack;
    *stack = run;
    pages->idle_bytes += size_bytes;
    ebb_pages_trim(pages, pages->limit_bytes);
}

void ebb_pages_forget(ebb_pages *pages, size_t size_bytes) {
    pages->held_bytes -= size_bytes;
    pages->run_count--;
}

/* The largest go first: they are huge pages, the cheapest to get again. */
void ebb_pages_trim(ebb_pages *pages, size_t held_bytes) {
    size_t index = EBB_CLASS_COUNT - 1;
    while (pages->held_bytes > held_bytes && pages->idle_bytes > 0) {
        while (!pages->idle[index]) {
            index--;
        }
        size_t size_bytes = ebb_class_bytes(index);
        ebb_os_memory_unmap(pop_idle(pages, size_bytes), size_bytes);
        ebb_pages_forget(pages, size_bytes);
    }
    if (held_bytes == 0) {
        give_up_vacant(pages);
    }
}
