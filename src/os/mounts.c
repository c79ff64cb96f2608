#include "os/mounts.h"

#include <string.h>

/* The table spells white space and backslashes in octal. */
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

/* A line is ID PARENT DEVICE TOP MOUNT_POINT ... - FILESYSTEM SOURCE OPTIONS. */
static bool parse(char *line, ebb_mount *mount) {
    char *kind = strstr(line, " - ");
    if (!kind) {
        return false;
    }
    *kind = '\0';
    kind += strlen(" - ");
    const char *filesystem = strsep(&kind, " ");
    (void)strsep(&kind, " ");
    for (int field = 0; field < 3; field++) {
        (void)strsep(&line, " ");
    }
    char *top = strsep(&line, " ");
    char *point = strsep(&line, " ");
    if (point) {
        *mount = (ebb_mount){unescape(top), unescape(point), filesystem, kind ? kind : ""};
    }
    return point != NULL;
}

bool ebb_os_mounts_next(char **table, ebb_mount *mount) {
    while (*table) {
        if (parse(strsep(table, "\n"), mount)) {
            return true;
        }
    }
    return false;
}
