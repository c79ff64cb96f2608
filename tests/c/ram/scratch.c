#include "scratch.h"

ebb_queue_options scratch_disk(void) {
    static const char *const folder = ".";
    return (ebb_queue_options){.struct_size = sizeof(ebb_queue_options),
                               .folders = &folder,
                               .folder_count = 1,
                               .engine = EBB_ENGINE_THREADS};
}

/* A word in every half page is enough to notice a page that is lost or misplaced. */
enum {
    STRIDE_WORDS = 256
};

void fill_pattern(void *bytes, size_t size_bytes, uint64_t seed) {
    for (size_t i = 0; i < size_bytes / sizeof seed; i += STRIDE_WORDS) {
        ((uint64_t *)bytes)[i] = seed << 32 | i;
    }
}

bool has_pattern(const void *bytes, size_t size_bytes, uint64_t seed) {
    for (size_t i = 0; i < size_bytes / sizeof seed; i += STRIDE_WORDS) {
        if (((const uint64_t *)bytes)[i] != (seed << 32 | i)) {
            return false;
        }
    }
    return true;
}
