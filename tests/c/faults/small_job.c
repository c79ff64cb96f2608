#include "small_job.h"

#include <unistd.h>

#include "testing.h"

job small_job(const char *const *folder, ebb_engine engine) {
    return (job){.options = {.budget_bytes = 164 * EBB_KIB,
                             .disk = {.struct_size = sizeof(ebb_queue_options),
                                      .folders = folder,
                                      .folder_count = 1,
                                      .engine = engine,
                                      .threads = 2}},
                 .chunk_bytes = EBB_SMALLEST_BLOCK_BYTES,
                 .layer_count = 2,
                 .weight_counts = {9000, 8192},
                 .activation_bytes = 64 * EBB_KIB};
}

uint32_t small_job_digest(uint64_t steps) {
    job ample = small_job(quick_folder(), EBB_ENGINE_THREADS);
    ample.options.budget_bytes = EBB_GIB;
    assert_ok(job_open(&ample));
    while (ample.steps < steps) {
        assert_ok(job_step(&ample));
    }
    assert_ok(ebb_ram_close(ample.ram));
    uint32_t digest = job_digest(&ample);
    job_destroy(&ample);
    return digest;
}

const char *const *quick_folder(void) {
    static const char *const folders[] = {"/dev/shm", "."};
    return &folders[access(folders[0], W_OK) != 0];
}
