/* A job whose swap folder seems to be on btrfs or ZFS, on a disk that another program fills. */
#include <errno.h>
#include <linux/fs.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "small_job.h"
#include "testing.h"

#define BTRFS 0x9123683E
#define ZFS 0x2FC12FC1
#define EXT4 0xEF53
#define SPARE_BYTES (256 * EBB_MIB)

enum {
    STEPS = 3
};

static uint32_t seeming_type;
static _Atomic uint64_t free_bytes;
static int flags_of_empty_file;
static job current;

int __real_fstatfs64(int file, struct statfs *filesystem);
int __wrap_fstatfs64(int file, struct statfs *filesystem) {
    int result = __real_fstatfs64(file, filesystem);
    filesystem->f_type = seeming_type;
    filesystem->f_frsize = 1;
    filesystem->f_bavail = free_bytes;
    return result;
}

/* The file has inherited two flags from its folder. */
int __wrap_ioctl(int file, unsigned long request, int *flags) {
    struct stat facts;
    if (seeming_type == ZFS || fstat(file, &facts) != 0) {
        errno = EOPNOTSUPP;
        return -1;
    }
    if (request == FS_IOC_GETFLAGS) {
        *flags = FS_COMPR_FL | FS_NOATIME_FL;
    } else if (request == FS_IOC_SETFLAGS && facts.st_size == 0) {
        flags_of_empty_file = *flags;
    }
    return 0;
}

static void open_on(uint32_t type) {
    seeming_type = type;
    free_bytes = 100 * EBB_GIB;
    flags_of_empty_file = 0;
    current = small_job(quick_folder(), EBB_ENGINE_THREADS);
}

static uint32_t close_and_digest(void) {
    assert_ok(ebb_ram_close(current.ram));
    uint32_t digest = job_digest(&current);
    job_destroy(&current);
    return digest;
}

static void btrfs_is_asked_to_overwrite_in_place(void **state) {
    (void)state;
    open_on(BTRFS);
    assert_ok(job_open(&current));
    assert_int_equal(flags_of_empty_file, FS_NOCOW_FL | FS_NOATIME_FL);
    (void)close_and_digest();
}

static void a_step_ends_with_an_error_before_the_disk_is_full(void **state) {
    (void)state;
    const uint32_t types[] = {BTRFS, ZFS};
    for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
        open_on(types[i]);
        uint32_t right_digest = small_job_digest(STEPS);
        assert_ok(job_open(&current));
        assert_ok(job_step(&current));
        free_bytes = SPARE_BYTES - 1;
        assert_fails(job_step(&current), EBB_DISK_FULL, "copies on write");
        free_bytes = EBB_GIB;
        assert_ok(job_step(&current));
        assert_int_equal(close_and_digest(), right_digest);
    }
}

static void little_room_is_no_error_where_it_is_reserved_or_not_needed(void **state) {
    (void)state;
    for (int swaps = 0; swaps < 2; swaps++) {
        open_on(swaps ? EXT4 : ZFS);
        free_bytes = SPARE_BYTES / 2;
        current.options.budget_bytes = swaps ? current.options.budget_bytes : EBB_GIB;
        assert_ok(job_open(&current));
        assert_ok(job_step(&current));
        assert_int_equal(flags_of_empty_file, 0);
        (void)close_and_digest();
    }
}

static bool is_born_on_disk(void *address) {
    return ebb_store_find(&current.ram->store, address)->chunks->mapping == EBB_MAPPED_SHARED;
}

/* On ZFS the first takes no space until it is filled. */
static void blocks_start_on_disk_only_while_all_of_them_could_be_written(void **state) {
    (void)state;
    open_on(ZFS);
    assert_ok(job_open(&current));
    free_bytes = SPARE_BYTES + 3 * EBB_MIB;
    void *first = ebb_ram_allocate(current.ram, 2 * EBB_MIB);
    void *second = ebb_ram_allocate(current.ram, 2 * EBB_MIB);
    assert_true(is_born_on_disk(first));
    assert_false(is_born_on_disk(second));
    assert_fails(ebb_ram_vacate(current.ram, 0), EBB_DISK_FULL, "copies on write");
    assert_true(ebb_ram_free(current.ram, first) && ebb_ram_free(current.ram, second));
    void *third = ebb_ram_allocate(current.ram, 2 * EBB_MIB);
    assert_true(is_born_on_disk(third) && ebb_ram_free(current.ram, third));
    (void)close_and_digest();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(btrfs_is_asked_to_overwrite_in_place),
        cmocka_unit_test(a_step_ends_with_an_error_before_the_disk_is_full),
        cmocka_unit_test(little_room_is_no_error_where_it_is_reserved_or_not_needed),
        cmocka_unit_test(blocks_start_on_disk_only_while_all_of_them_could_be_written)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
