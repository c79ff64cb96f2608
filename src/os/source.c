#include "os/source.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/numbers.h"
#include "os/file.h"
#include "os/memory.h"
#include "os/text_file.h"

/* Read from the file at once. No page is larger. */
#define COMPARED_BYTES (256 * EBB_KIB)

static uintptr_t page_start(uintptr_t address) {
    return address - address % ebb_os_memory_page_bytes();
}

ebb_source ebb_os_source_open(const ebb_process *process, const void *address) {
    uintptr_t start = (uintptr_t)address;
    return (ebb_source){process, start, start, {.descriptor = -1}, 0};
}

void ebb_os_source_close(ebb_source *source) {
    if (source->mapping.descriptor >= 0) {
        ebb_os_file_close(source->mapping.descriptor);
    }
    source->mapping = (ebb_source_mapping){.descriptor = -1};
}

/* The name may belong to another file by now, or to a device. */
static int open_mapped_file(const char *path, uint64_t inode) {
    struct stat file;
    uint64_t size_bytes = 0;
    bool is_same = stat(path, &file) == 0 && S_ISREG(file.st_mode) && file.st_ino == inode;
    return is_same ? ebb_os_file_open(path, &size_bytes) : -1;
}

/* `rest` is what follows the range in a line: PERMISSIONS OFFSET DEVICE INODE PATH. */
static void describe_mapping(ebb_source_mapping *mapping, char *rest) {
    const char *permissions = strsep(&rest, " ");
    const char *offset = strsep(&rest, " ");
    (void)strsep(&rest, " ");
    uint64_t inode = rest ? strtoull(rest, &rest, 10) : 0;
    if (inode != 0) {
        mapping->of_file = true;
        mapping->shared = strchr(permissions, 's') != NULL;
        mapping->offset = strtoull(offset, NULL, 16);
        mapping->descriptor =
            mapping->shared ? -1 : open_mapped_file(rest + strspn(rest, " "), inode);
    }
}

/* Where there is no telling, all that follows counts as no file's. */
static ebb_source_mapping find_mapping(uintptr_t address) {
    ebb_source_mapping mapping = {.start = address, .end = UINTPTR_MAX, .descriptor = -1};
    char *table = ebb_os_text_read("/proc/self", "maps");
    for (char *rest = table, *line; (line = strsep(&rest, "\n"));) {
        uintptr_t start = strtoull(line, &line, 16);
        uintptr_t end = *line == '-' ? strtoull(line + 1, &line, 16) : 0;
        if (start <= address && address < end && *line == ' ') {
            mapping.start = start;
            mapping.end = end;
            describe_mapping(&mapping, line + 1);
            break;
        }
    }
    free(table);
    return mapping;
}

/* Ends the run of clean pages at `end`. */
static void drop_clean_run(const ebb_source *source, uintptr_t back, uintptr_t end) {
    uintptr_t start = ebb_max(source->clean_start, back);
    if (start < end) {
        ebb_os_memory_drop((void *)start, end - start);
    }
}

static bool read_file_pages(const ebb_source_mapping *mapping, uintptr_t address, char *pages,
                            size_t size_bytes) {
    uint64_t offset = mapping->offset + (address - mapping->start);
    return ebb_os_file_read(mapping->descriptor, pages, size_bytes, offset) == (int64_t)size_bytes;
}

/* A private page may have been written to. One that equals its file loses nothing either way. */
static void find_clean_runs(ebb_source *source, uintptr_t back, uintptr_t start, uintptr_t end) {
    size_t page_bytes = ebb_os_memory_page_bytes();
    char *pages = source->mapping.descriptor >= 0 ? malloc(COMPARED_BYTES) : NULL;
    for (uintptr_t at = start; at < end; at += COMPARED_BYTES) {
        size_t size_bytes = ebb_min(COMPARED_BYTES, end - at);
        bool is_read = pages && read_file_pages(&source->mapping, at, pages, size_bytes);
        for (size_t i = 0; i < size_bytes; i += page_bytes) {
            if (!is_read || memcmp(pages + i, (const void *)(at + i), page_bytes) != 0) {
                drop_clean_run(source, back, at + i);
                source->clean_start = at + i + page_bytes;
            }
        }
    }
    free(pages);
}

static void shed_by_mappings(ebb_source *source, uintptr_t back, uintptr_t start, uintptr_t end) {
    ebb_source_mapping *mapping = &source->mapping;
    for (uintptr_t at = start; at < end; at = mapping->end) {
        if (at >= mapping->end) {
            ebb_os_source_close(source);
            *mapping = find_mapping(at);
            source->clean_start = at;
        }
        if (!mapping->of_file) {
            continue;
        }
        uintptr_t part_end = ebb_min(end, mapping->end);
        if (!mapping->shared) {
            find_clean_runs(source, back, at, part_end);
        }
        /* This is all that can be done for a private mapping whose file has no name any more. */
        uintptr_t part_back = ebb_max(back, mapping->start);
        ebb_os_memory_page_out((const void *)part_back, part_end - part_back);
        drop_clean_run(source, back, part_end);
    }
}

void ebb_os_source_shed(ebb_source *source, size_t copied_bytes) {
    uintptr_t start = source->copied_end;
    uintptr_t end = source->start + copied_bytes;
    source->copied_end = end;
    /* From a little way back: the kernel keeps a folio that the range only cuts. */
    uintptr_t back = ebb_max(source->start, ebb_excess(start, EBB_HUGE_PAGE_BYTES));
    if (source->process->pagemap < 0) {
        /* Only whole pages of the source: others may be writing to the rest of one at its edge. */
        uintptr_t first = ebb_round_up(source->start, ebb_os_memory_page_bytes());
        shed_by_mappings(source, page_start(back), ebb_max(first, page_start(start)),
                         page_start(end));
    } else if (ebb_os_process_is_file_page(source->process, (const void *)start) ||
               ebb_os_process_is_file_page(source->process, (const void *)(end - 1))) {
        ebb_os_memory_page_out((const void *)back, end - back);
        ebb_os_process_shed_file_pages(source->process, (const void *)back, end - back);
    }
}
