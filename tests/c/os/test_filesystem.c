/* Where a folder's files are kept, on made-up mounts. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/vfs.h>

#include "mock_root.h"
#include "os/filesystem.h"
#include "testing.h"

#define FUSE 0x65735546
#define NINE_P 0x01021997

static uint32_t seeming_type;

int __wrap_statfs64(const char *path, struct statfs *filesystem) {
    (void)path;
    *filesystem = (struct statfs){.f_type = seeming_type};
    return 0;
}

/* Of the folder "my home/user". `mount` is the end of the line for `point`, beside that home. */
static ebb_medium medium_of(uint32_t type, const char *point, const char *mount) {
    mock_root root;
    char top[PATH_MAX];
    char text[2 * PATH_MAX];
    assert_true(mock_root_create(&root) && realpath(root.path, top));
    if (strpbrk(top, " \t\n\\")) {
        mock_root_remove(&root);
        skip();
    }
    (void)snprintf(text, sizeof text, "2 1 0:2 / %s/%s rw - %s\n1 0 0:1 / / rw - 9p none rw\n", top,
                   point, mount);
    assert_true(mock_root_write(&root, "proc/self/mountinfo", text, strlen(text)));
    assert_true(mock_root_write(&root, "my home/user/file", "", 0));
    (void)snprintf(text, sizeof text, "%s/my home/user", root.path);
    seeming_type = type;
    ebb_medium medium = ebb_os_folder_medium(root.path, text);
    mock_root_remove(&root);
    return medium;
}

static void the_type_tells_most_media(void **state) {
    (void)state;
    assert_int_equal(medium_of(0xEF53, "", "ext4 /dev/a rw"), EBB_MEDIUM_DISK);
    assert_int_equal(medium_of(0x6969, "", "nfs4 a:/ rw"), EBB_MEDIUM_NETWORK);
    assert_int_equal(medium_of(0xFF534D42, "", "cifs //a/b rw"), EBB_MEDIUM_NETWORK);
    assert_int_equal(medium_of(0x0BD00BD0, "", "lustre a:/b rw"), EBB_MEDIUM_NETWORK);
    assert_int_equal(medium_of(0x858458F6, "", "ramfs none rw"), EBB_MEDIUM_MEMORY);
}

static void a_relayed_folder_is_remote_only_if_its_own_mount_says_so(void **state) {
    (void)state;
    const char *home = "my\\040home";
    assert_int_equal(medium_of(FUSE, home, "fuse.sshfs a: rw"), EBB_MEDIUM_NETWORK);
    assert_int_equal(medium_of(NINE_P, home, "9p a rw,trans=tcp"), EBB_MEDIUM_NETWORK);
    assert_int_equal(medium_of(FUSE, home, "fuse.fuse-overlayfs a rw"), EBB_MEDIUM_RELAYED);
    assert_int_equal(medium_of(NINE_P, home, "9p none rw,trans=fd"), EBB_MEDIUM_RELAYED);
    assert_int_equal(medium_of(NINE_P, "my", "fuse.sshfs a: rw"), EBB_MEDIUM_RELAYED);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_type_tells_most_media),
        cmocka_unit_test(a_relayed_folder_is_remote_only_if_its_own_mount_says_so)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
