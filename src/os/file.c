#include "os/file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "base/numbers.h"
#include "os/filesystem.h"

static int64_t or_errno(int64_t result) {
    return result < 0 ? -errno : result;
}

#define UNINTERRUPTED(call) ((int)or_errno(TEMP_FAILURE_RETRY(call)))

static int close_after_failure(int descriptor) {
    int failure = -errno;
    close(descriptor);
    return failure;
}

int ebb_os_file_open_unnamed(const char *folder) {
    /* O_EXCL: nobody can link it into a folder later. */
    return UNINTERRUPTED(open(folder, O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600));
}

int ebb_os_file_create_and_unlink(const char *folder) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/.ebbtide-XXXXXX", folder) >= (int)sizeof path) {
        return -ENAMETOOLONG;
    }
    int descriptor = (int)or_errno(mkostemp(path, O_CLOEXEC));
    return descriptor >= 0 && unlink(path) != 0 ? close_after_failure(descriptor) : descriptor;
}

int ebb_os_file_create(const char *path) {
    return UNINTERRUPTED(open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
}

int ebb_os_file_open(const char *path, uint64_t *size_bytes) {
    /* O_NONBLOCK: a pipe in the file's place must not hang us. */
    int descriptor = UNINTERRUPTED(open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC));
    struct stat file;
    if (descriptor < 0) {
        return descriptor;
    }
    if (fstat(descriptor, &file) != 0) {
        return close_after_failure(descriptor);
    }
    *size_bytes = (uint64_t)file.st_size;
    (void)posix_fadvise(descriptor, 0, 0, POSIX_FADV_SEQUENTIAL);
    return descriptor;
}

int ebb_os_file_duplicate(int descriptor) {
    return (int)or_errno(fcntl(descriptor, F_DUPFD_CLOEXEC, 0));
}

void ebb_os_file_close(int descriptor) {
    close(descriptor);
}

int ebb_os_file_inspect(int descriptor, ebb_os_file_facts *facts) {
    struct stat file;
    struct statfs filesystem;
    if (fstat(descriptor, &file) != 0 || fstatfs(descriptor, &filesystem) != 0) {
        return -errno;
    }
    ebb_filesystem kind = ebb_os_filesystem_of_type((uint32_t)filesystem.f_type);
    uint64_t free_bytes = (uint64_t)filesystem.f_bavail * (uint64_t)filesystem.f_frsize;
    *facts = (ebb_os_file_facts){
        .free_bytes = filesystem.f_blocks == 0 ? UINT64_MAX : free_bytes,
        .allocated_bytes = (uint64_t)file.st_blocks * 512,
        .device = file.st_dev,
        .in_memory = kind.medium == EBB_MEDIUM_MEMORY,
        .copies_on_write = kind.copies_on_write,
    };
    return 0;
}

void ebb_os_file_prefer_overwriting(int descriptor) {
    int flags = 0;
    (void)ioctl(descriptor, FS_IOC_GETFLAGS, &flags);
    flags = (flags | FS_NOCOW_FL) & ~FS_COMPR_FL; /* btrfs refuses the two together */
    (void)ioctl(descriptor, FS_IOC_SETFLAGS, &flags);
}

/* 1 where the kernel does not tell. 0 on a filesystem that takes O_DIRECT and then uses the page
 * cache anyway. */
static size_t direct_alignment_bytes(int descriptor) {
#ifdef STATX_DIOALIGN
    struct statx file;
    if (statx(descriptor, "", AT_EMPTY_PATH, STATX_DIOALIGN, &file) == 0 &&
        (file.stx_mask & STATX_DIOALIGN)) {
        size_t offset_bytes = file.stx_dio_offset_align;
        return offset_bytes ? ebb_max(file.stx_dio_mem_align, offset_bytes) : 0;
    }
#endif
    (void)descriptor;
    return 1;
}

size_t ebb_os_file_alignment_bytes(int descriptor) {
    return ebb_max((size_t)getpagesize(), direct_alignment_bytes(descriptor));
}

int ebb_os_file_set_direct(int descriptor, bool direct) {
    if (!direct) {
        (void)posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM);
    } else if (direct_alignment_bytes(descriptor) == 0) {
        return -EINVAL;
    }
    return UNINTERRUPTED(fcntl(descriptor, F_SETFL, direct ? O_DIRECT : 0));
}

uint64_t ebb_os_file_limit_bytes(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) {
        return UINT64_MAX;
    }
    return limit.rlim_cur;
}

int ebb_os_file_allocate(int descriptor, uint64_t offset, uint64_t size_bytes) {
    if (offset + size_bytes > ebb_os_file_limit_bytes()) {
        return -EFBIG;
    }
    return UNINTERRUPTED(fallocate(descriptor, 0, (off_t)offset, (off_t)size_bytes));
}

int ebb_os_file_resize(int descriptor, uint64_t size_bytes) {
    if (size_bytes > ebb_os_file_limit_bytes()) {
        return -EFBIG;
    }
    return UNINTERRUPTED(ftruncate(descriptor, (off_t)size_bytes));
}

int ebb_os_file_punch(int descriptor, uint64_t offset, uint64_t size_bytes) {
    int mode = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
    return UNINTERRUPTED(fallocate(descriptor, mode, (off_t)offset, (off_t)size_bytes));
}

int64_t ebb_os_file_read(int descriptor, void *buffer, size_t size_bytes, uint64_t offset) {
    return or_errno(pread(descriptor, buffer, size_bytes, (off_t)offset));
}

int64_t ebb_os_file_write(int descriptor, const void *buffer, size_t size_bytes, uint64_t offset) {
    if (offset + size_bytes > ebb_os_file_limit_bytes()) {
        return -EFBIG;
    }
    return or_errno(pwrite(descriptor, buffer, size_bytes, (off_t)offset));
}

/* sync_file_range() succeeds there without reaching the file underneath. */
static bool is_on_overlay(int descriptor) {
    struct statfs filesystem;
    return fstatfs(descriptor, &filesystem) == 0 && filesystem.f_type == OVERLAYFS_SUPER_MAGIC;
}

int ebb_os_file_write_out(int descriptor, uint64_t offset, uint64_t size_bytes) {
    if (!is_on_overlay(descriptor)) {
        unsigned flags =
            SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
        int result =
            UNINTERRUPTED(sync_file_range(descriptor, (off_t)offset, (off_t)size_bytes, flags));
        if (result != -ENOSYS && result != -EPERM && result != -EOPNOTSUPP) {
            return result;
        }
    }
    return UNINTERRUPTED(fdatasync(descriptor));
}

void ebb_os_file_start_write_out(int descriptor, uint64_t offset, uint64_t size_bytes) {
    (void)sync_file_range(descriptor, (off_t)offset, (off_t)size_bytes, SYNC_FILE_RANGE_WRITE);
}

int ebb_os_file_sync(int descriptor) {
    return UNINTERRUPTED(fsync(descriptor));
}

void ebb_os_file_drop_cache(int descriptor, uint64_t offset, uint64_t size_bytes) {
    (void)posix_fadvise(descriptor, (off_t)offset, (off_t)size_bytes, POSIX_FADV_DONTNEED);
}
