/* A job of a few milliseconds in which every role moves, and a tensor spans two chunks. */
#ifndef EBB_TEST_SMALL_JOB_H
#define EBB_TEST_SMALL_JOB_H

#include "ram/job.h"

/* Not yet open. `*folder` outlives it. */
job small_job(const char *const *folder, ebb_engine engine);

/* After so many steps with ample memory. */
uint32_t small_job_digest(uint64_t steps);

/* For tests that move too often to wait for a disk: /dev/shm, or else the working folder. */
const char *const *quick_folder(void);

#endif
