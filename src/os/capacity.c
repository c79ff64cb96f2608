#include "os/capacity.h"

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/numbers.h"
#include "os/text_file.h"

typedef struct cgroup_version {
    const char *filesystem;
    const char *controller; /* as /proc/self/cgroup and the mount's options name it, if they do */
    const char *limit_file;
    const char *usage_file;
    const char *reclaimable_row;
} cgroup_version;

static const cgroup_version versions[] = {
    {"cgroup", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file "},
    {"cgroup2", "", "memory.max", "memory.current", "inactive_file "}};

static bool lists(char *words, const char *wanted) {
    while (words) {
        if (strcmp(strsep(&words, ","), wanted) == 0) {
            return true;
        }
    }
    return false;
}

/* The process's group, or "". A line is NUMBER:CONTROLLERS:GROUP. */
static const char *find_group(char *lines, const cgroup_version *version) {
    for (char *line; (line = strsep(&lines, "\n"));) {
        (void)strsep(&line, ":");
        if (lists(strsep(&line, ":"), version->controller) && line) {
            return line;
        }
    }
    return "";
}

static void heed_limit(ebb_capacity *capacity, const cgroup_version *version, const char *folder) {
    size_t limit_bytes = ebb_os_text_number(folder, version->limit_file, "", UINT64_MAX);
    size_t used_bytes = ebb_os_text_number(folder, version->usage_file, "", 0);
    size_t reclaimable_bytes =
        ebb_os_text_number(folder, "memory.stat", version->reclaimable_row, 0);
    size_t left_bytes = ebb_excess(limit_bytes, ebb_excess(used_bytes, reclaimable_bytes));
    capacity->total_bytes = ebb_min(capacity->total_bytes, limit_bytes);
    capacity->available_bytes = ebb_min(capacity->available_bytes, left_bytes);
}

/* The table of mounts spells white space and backslashes in octal. */
static char *unescape(char *field) {
    char *to = field;
    for (const char *from = field; *from; to++) {
        if (from[0] == '\\' && strspn(from + 1, "01234567") >= 3) {
            *to = (char)((from[1] - '0') << 6 | (from[2] - '0') << 3 | (from[3] - '0'));
            from += 4;
        } else {
            *to = *from++;
        }
    }
    *to = '\0';
    return field;
}

/* A container mounts only its own part of the tree. For a group outside that, the top must do. */
static const char *below(const char *group, const char *top) {
    size_t length = strcmp(top, "/") == 0 ? 0 : strlen(top);
    bool inside = strncmp(group, top, length) == 0 && group[length] == '/';
    return inside && !strstr(group, "/..") ? group + length : "";
}

/* Heeds the group and its ancestors, if this line of the table of mounts is their tree. A line is
 * ID PARENT DEVICE TOP MOUNT_POINT ... - FILESYSTEM SOURCE OPTIONS. */
static void heed_mount(ebb_capacity *capacity, const cgroup_version *version, const char *root,
                       const char *group, char *line) {
    char *kind = strstr(line, " - ");
    if (!kind) {
        return;
    }
    *kind = '\0';
    kind += strlen(" - ");
    const char *filesystem = strsep(&kind, " ");
    (void)strsep(&kind, " ");
    for (int field = 0; field < 3; field++) {
        (void)strsep(&line, " ");
    }
    char *top = strsep(&line, " ");
    char *mount_point = strsep(&line, " ");
    if (!mount_point || strcmp(filesystem, version->filesystem) != 0 ||
        (version->controller[0] != '\0' && !lists(kind, version->controller))) {
        return;
    }
    char folder[PATH_MAX];
    const char *inside = below(group, unescape(top));
    if (snprintf(folder, PATH_MAX, "%s%s%s", root, unescape(mount_point), inside) >= PATH_MAX) {
        return;
    }
    char *groups = folder + strlen(root) + strlen(mount_point);
    for (char *end = groups + strlen(groups); end; end = strrchr(groups, '/')) {
        *end = '\0';
        heed_limit(capacity, version, folder);
    }
}

ebb_capacity ebb_os_capacity(const char *root) {
    size_t machine_bytes = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    uint64_t available_kib = ebb_os_text_number(root, "proc/meminfo", "MemAvailable:", 0);
    ebb_capacity capacity = {machine_bytes,
                             ebb_min(available_kib, machine_bytes / EBB_KIB) * EBB_KIB};
    for (size_t i = 0; i < sizeof versions / sizeof *versions; i++) {
        char *groups = ebb_os_text_read(root, "proc/self/cgroup");
        char *mounts = ebb_os_text_read(root, "proc/self/mountinfo");
        const char *group = find_group(groups, &versions[i]);
        for (char *rest = mounts; rest;) {
            heed_mount(&capacity, &versions[i], root, group, strsep(&rest, "\n"));
        }
        free(mounts);
        free(groups);
    }
    return capacity;
}
