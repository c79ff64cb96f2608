#include "os/text_file.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

char *ebb_os_text_read(const char *folder, const char *name) {
    char path[PATH_MAX];
    FILE *file =
        snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX ? fopen(path, "re") : NULL;
    if (!file) {
        return NULL;
    }
    char *text = NULL;
    size_t capacity = 0;
    if (getdelim(&text, &capacity, '\0', file) < 0) {
        free(text);
        text = NULL;
    }
    (void)fclose(file);
    return text;
}

uint64_t ebb_os_text_number(const char *folder, const char *name, const char *prefix,
                            uint64_t otherwise) {
    char *text = ebb_os_text_read(folder, name);
    char *line = text;
    while (line && strncmp(line, prefix, strlen(prefix)) != 0) {
        (void)strsep(&line, "\n");
    }
    const char *digits = line ? line + strcspn(line, "\n-0123456789") : "";
    uint64_t number = isdigit((unsigned char)*digits) ? strtoull(digits, NULL, 10) : otherwise;
    free(text);
    return number;
}
