#include "os/capacity.h"

#include <dirent.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/numbers.h"
#include "os/mounts.h"
#include "os/text_file.h"

enum {
    MOST_GENERATIONS = 16
};

typedef struct cgroup_version {
    const char *filesystem;
    const char *controller; /* as /proc/self/cgroup and the mount's options name it, if they do */
    const char *limit_file;
    const char *throttle_file; /* above this limit nothing is killed, but the group crawls */
    const char *usage_file;
    const char *reclaimable_row;
} cgroup_version;

static const cgroup_version versions[] = {
    {"cgroup", "memory", "memory.limit_in_bytes", NULL, "memory.usage_in_bytes",
     "total_inactive_file "},
    {"cgroup2", "", "memory.max", "memory.high", "memory.current", "inactive_file "}};

static bool lists(const char *words, const char *wanted) {
    while (words) {
        size_t length = strcspn(words, ",");
        if (length == strlen(wanted) && strncmp(words, wanted, length) == 0) {
            return true;
        }
        words = words[length] ? words + length + 1 : NULL;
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

static bool is_self_or_descendant(const char *root, uint64_t process) {
    for (int generation = 0; generation < MOST_GENERATIONS && process != 0; generation++) {
        if (process == (uint64_t)getpid()) {
            return true;
        }
        char status[48];
        (void)snprintf(status, sizeof status, "proc/%llu/status", (unsigned long long)process);
        process = ebb_os_text_number(root, status, "PPid:", 0);
    }
    return false;
}

static size_t subgroup_count(const char *folder) {
    DIR *entries = opendir(folder);
    if (!entries) {
        return SIZE_MAX;
    }
    size_t count = 0;
    for (const struct dirent *entry; (entry = readdir(entries));) {
        count += entry->d_type == DT_DIR && strcmp(entry->d_name, ".") != 0 &&
                 strcmp(entry->d_name, "..") != 0;
    }
    (void)closedir(entries);
    return count;
}

/* Whether a group has nothing but this process and its descendants, or an ancestor nothing but the
 * way down to it. A launcher in the group counts as company: its other ranks may be yet to start.
 */
static bool is_ours_alone(const char *root, const char *folder, bool is_ancestor) {
    char *processes = ebb_os_text_read(folder, "cgroup.procs");
    bool alone = (processes || is_ancestor) && subgroup_count(folder) == (is_ancestor ? 1 : 0);
    for (char *rest = processes; alone && rest && *rest;) {
        alone = is_self_or_descendant(root, strtoull(strsep(&rest, "\n"), NULL, 10));
    }
    free(processes);
    return alone;
}

static void heed_limit(ebb_capacity *capacity, const cgroup_version *version, const char *folder,
                       bool is_shared) {
    size_t limit_bytes = ebb_os_text_number(folder, version->limit_file, "", UINT64_MAX);
    if (version->throttle_file) {
        limit_bytes = ebb_min(limit_bytes,
                              ebb_os_text_number(folder, version->throttle_file, "", UINT64_MAX));
    }
    size_t used_bytes = ebb_os_text_number(folder, version->usage_file, "", 0);
    size_t reclaimable_bytes =
        ebb_os_text_number(folder, "memory.stat", version->reclaimable_row, 0);
    size_t left_bytes = ebb_excess(limit_bytes, ebb_excess(used_bytes, reclaimable_bytes));
    capacity->total_bytes = ebb_min(capacity->total_bytes, limit_bytes);
    capacity->available_bytes = ebb_min(capacity->available_bytes, left_bytes);
    if (is_shared) {
        capacity->shared_bytes = ebb_min(capacity->shared_bytes, limit_bytes);
    }
}

/* A container mounts only its own part of the tree. For a group outside that, the top must do. */
static const char *below(const char *group, const char *top) {
    size_t length = strcmp(top, "/") == 0 ? 0 : strlen(top);
    bool inside = strncmp(group, top, length) == 0 && group[length] == '/';
    return inside && group[length + 1] != '\0' && !strstr(group, "/..") ? group + length : "";
}

/* Heeds the group and its ancestors, if this mount is their tree. */
static void heed_mount(ebb_capacity *capacity, const cgroup_version *version, const char *root,
                       const char *group, const ebb_mount *mount) {
    if (strcmp(mount->filesystem, version->filesystem) != 0 ||
        (version->controller[0] != '\0' && !lists(mount->options, version->controller))) {
        return;
    }
    char folder[PATH_MAX];
    const char *inside = below(group, mount->top);
    if (snprintf(folder, PATH_MAX, "%s%s%s", root, mount->point, inside) >= PATH_MAX) {
        return;
    }
    char *groups = folder + strlen(root) + strlen(mount->point);
    char *own_end = groups + strlen(groups);
    bool is_shared = false;
    for (char *end = own_end; end; end = strrchr(groups, '/')) {
        *end = '\0';
        is_shared = is_shared || !is_ours_alone(root, folder, end != own_end);
        heed_limit(capacity, version, folder, is_shared);
    }
}

ebb_capacity ebb_os_capacity(const char *root) {
    size_t machine_bytes = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    uint64_t available_kib = ebb_os_text_number(root, "proc/meminfo", "MemAvailable:", 0);
    ebb_capacity capacity = {.total_bytes = machine_bytes,
                             .available_bytes =
                                 ebb_min(available_kib, machine_bytes / EBB_KIB) * EBB_KIB,
                             .shared_bytes = machine_bytes};
    for (size_t i = 0; i < sizeof versions / sizeof *versions; i++) {
        char *groups = ebb_os_text_read(root, "proc/self/cgroup");
        char *mounts = ebb_os_text_read(root, "proc/self/mountinfo");
        const char *group = find_group(groups, &versions[i]);
        ebb_mount mount;
        for (char *rest = mounts; ebb_os_mounts_next(&rest, &mount);) {
            heed_mount(&capacity, &versions[i], root, group, &mount);
        }
        free(mounts);
        free(groups);
    }
    return capacity;
}

size_t ebb_capacity_per_rank(ebb_capacity capacity, size_t rank_count) {
    return ebb_min(capacity.total_bytes, capacity.shared_bytes / ebb_max(rank_count, 1));
}
