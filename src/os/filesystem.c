#include "os/filesystem.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/vfs.h>

#include "os/mounts.h"
#include "os/text_file.h"

/* Numbers, because many of these are not in the kernel's tree, and so not in its headers. */
ebb_filesystem ebb_os_filesystem_of_type(uint32_t type) {
    switch (type) {
    case 0x01021994: /* tmpfs */
    case 0x858458F6: /* ramfs */
        return (ebb_filesystem){.medium = EBB_MEDIUM_MEMORY};
    case 0x00006969: /* NFS */
    case 0x0000517B: /* SMB */
    case 0xFE534D42: /* SMB 2 */
    case 0xFF534D42: /* CIFS */
    case 0x0BD00BD0: /* Lustre */
    case 0x47504653: /* GPFS */
    case 0x19830326: /* BeeGFS */
    case 0x00C36400: /* Ceph */
    case 0x18031977: /* Weka */
    case 0xAAD7AAEA: /* PanFS */
    case 0x20030528: /* OrangeFS */
    case 0x5346414F: /* OpenAFS */
    case 0x6B414653: /* the kernel's AFS */
    case 0x73757245: /* Coda */
    case 0x01161970: /* GFS2 */
    case 0x7461636F: /* OCFS2 */
        return (ebb_filesystem){.medium = EBB_MEDIUM_NETWORK};
    case 0x65735546: /* FUSE and virtiofs */
    case 0x01021997: /* 9p */
    case 0x786F4256: /* VirtualBox's shared folders */
        return (ebb_filesystem){.medium = EBB_MEDIUM_RELAYED};
    case 0x9123683E: /* btrfs */
    case 0x2FC12FC1: /* ZFS */
    case 0xCA451A4E: /* bcachefs */
        return (ebb_filesystem){.medium = EBB_MEDIUM_DISK, .copies_on_write = true};
    default:
        return (ebb_filesystem){.medium = EBB_MEDIUM_DISK};
    }
}

/* Every program behind FUSE has the same type. Only the table of mounts names it. */
static bool is_network_client(const ebb_mount *mount) {
    static const char *const clients[] = {"fuse.sshfs",     "fuse.rclone",  "fuse.s3fs",
                                          "fuse.gcsfuse",   "fuse.juicefs", "fuse.glusterfs",
                                          "fuse.ceph-fuse", "fuse.daos"};
    for (size_t i = 0; i < sizeof clients / sizeof *clients; i++) {
        if (strcmp(mount->filesystem, clients[i]) == 0) {
            return true;
        }
    }
    return strstr(mount->options, "trans=tcp") || strstr(mount->options, "trans=rdma"); /* 9p */
}

static bool is_within(const char *path, const char *folder) {
    size_t length = strcmp(folder, "/") == 0 ? 0 : strlen(folder);
    return strncmp(path, folder, length) == 0 && (path[length] == '/' || path[length] == '\0');
}

/* The deepest mount above the folder counts, and of several at one point the last. */
static bool is_relayed_over_network(const char *root, const char *folder) {
    char path[PATH_MAX];
    char *mounts = realpath(folder, path) ? ebb_os_text_read(root, "proc/self/mountinfo") : NULL;
    size_t longest = 0;
    bool over_network = false;
    ebb_mount mount;
    for (char *rest = mounts; ebb_os_mounts_next(&rest, &mount);) {
        if (is_within(path, mount.point) && strlen(mount.point) >= longest) {
            longest = strlen(mount.point);
            over_network = is_network_client(&mount);
        }
    }
    free(mounts);
    return over_network;
}

ebb_medium ebb_os_folder_medium(const char *root, const char *folder) {
    struct statfs filesystem;
    uint32_t type = statfs(folder, &filesystem) == 0 ? (uint32_t)filesystem.f_type : 0;
    ebb_medium medium = ebb_os_filesystem_of_type(type).medium;
    bool is_remote = medium == EBB_MEDIUM_RELAYED && is_relayed_over_network(root, folder);
    return is_remote ? EBB_MEDIUM_NETWORK : medium;
}
