/* Whatever /proc and the control groups say, a capacity is no more than the machine has. */
#include <limits.h>
#include <string.h>

#include "fuzz.h"
#include "os/capacity.h"
#include "os/mock_root.h"

enum {
    MOST_BYTES = 4 * PATH_MAX,
    LONG_WORD = 100, /* this byte stands for nearly as much as a path holds */
    FIRST_WORD = 128
};

/* Each file starts out sound, and the input goes in its middle. */
static const char *const files[][3] = {{"proc/self/cgroup", "4:memory:/a", "\n0::/a\n"},
                                       {"proc/self/mountinfo", "1 2 0:3 /",
                                        " /c rw - cgroup2 x rw\n1 2 0:3 / /c rw - cgroup x memory"},
                                       {"proc/meminfo", "MemAvailable:", "100 kB\n"},
                                       {"c/memory.max", "", "5000"},
                                       {"c/memory.high", "", "4500"},
                                       {"c/a/cgroup.procs", "1", "\n"},
                                       {"c/a/memory.limit_in_bytes", "", "4000"},
                                       {"c/memory.current", "", "3000"},
                                       {"c/memory.stat", "inactive_file ", "2000"}};

static const char *const words[] = {
    "\n", " ",       ":",      "/",      ",",   " - ", "\\",  "\\000", "\\777",
    "/c", "cgroup2", "cgroup", "memory", "/..", "0::", "max", "-1",    "18446744073709551616"};

static mock_root root;

static void remove_root(void) {
    mock_root_remove(&root);
}

static void write_file(const char *const file[3], fuzz_input *input) {
    static char text[MOST_BYTES];
    char *end = stpcpy(text, file[1]);
    for (int count = fuzz_byte(input) % 32; count > 0 && end < text + MOST_BYTES / 2; count--) {
        uint8_t byte = fuzz_byte(input);
        if (byte >= FIRST_WORD) {
            end = stpcpy(end, words[byte % (sizeof words / sizeof *words)]);
        } else {
            size_t length = byte == LONG_WORD ? PATH_MAX - 40 : 1;
            end = (char *)memset(end, byte, length) + length;
        }
    }
    end = stpcpy(end, file[2]);
    fuzz_require(mock_root_write(&root, file[0], text, (size_t)(end - text)), "no scratch file");
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size_bytes) {
    const size_t file_count = sizeof files / sizeof *files;
    static size_t machine_bytes;
    if (machine_bytes == 0) {
        fuzz_require(mock_root_create(&root) && atexit(remove_root) == 0, "no scratch folder");
        machine_bytes = ebb_os_capacity(root.path).total_bytes;
        for (size_t i = 0; i < file_count; i++) {
            write_file(files[i], &(fuzz_input){0});
        }
    }
    fuzz_input input = {data, size_bytes};
    const char *const *file = files[fuzz_byte(&input) % file_count];
    write_file(file, &input);
    ebb_capacity capacity = ebb_os_capacity(root.path);
    write_file(file, &(fuzz_input){0});
    fuzz_require(capacity.total_bytes <= machine_bytes, "more than the machine has");
    fuzz_require(capacity.available_bytes <= capacity.total_bytes, "more available than there is");
    fuzz_require(capacity.total_bytes <= capacity.shared_bytes, "a shared limit was not heeded");
    return capacity.total_bytes < machine_bytes ? 0 : -1;
}
