/* Hooks the libc10.so that its argument names, real or not, and allocates as a tensor does. It does
 * without cmocka, so that tests/aarch64-hook.sh can build it for another processor. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "c10.h"
#include "memory/ram/hook.h"
#include "memory/ram/internal.h"

#define LARGE_BYTES (3 * EBB_MIB)
#define SMALL_BYTES (EBB_SMALLEST_BLOCK_BYTES - 1)

#define REQUIRE(condition) require((condition), #condition, __LINE__)

static c10_allocator *allocator;

static void require(bool holds, const char *condition, int line) {
    if (!holds) {
        (void)fprintf(stderr, "line %d: %s; last error: %s\n", line, condition, ebb_last_error());
        exit(1);
    }
}

static c10_data filled(size_t size_bytes, char value) {
    c10_data data = allocator->methods->allocate(allocator, size_bytes);
    memset(data.address, value, size_bytes);
    return data;
}

static bool holds_only(c10_data data, size_t size_bytes, char value) {
    const char *bytes = data.address;
    return bytes[0] == value && memcmp(bytes, bytes + 1, size_bytes - 1) == 0;
}

static bool is_in_pool(c10_data data) {
    return ebb_store_find(&ebb_process_ram()->store, data.address) != NULL;
}

static void release(c10_data data) {
    data.deleter(data.context);
    REQUIRE(!is_in_pool(data));
}

static void load(const char *path) {
    void *library = dlopen(path, RTLD_LAZY | RTLD_LOCAL);
    void *getter = library ? dlsym(library, C10_GET_CPU_ALLOCATOR) : NULL;
    require(getter != NULL, getter ? "" : dlerror(), __LINE__);
    allocator = ((c10_allocator * (*)(void))(uintptr_t)getter)();
}

static void open_session(void) {
    const char *folder = ".";
    ebb_ram_options options = {.budget_bytes = 4 * EBB_GIB,
                               .disk = {.struct_size = sizeof options.disk,
                                        .folders = &folder,
                                        .folder_count = 1,
                                        .engine = EBB_ENGINE_THREADS}};
    REQUIRE(ebb_ram_open(ebb_process_ram(), &options) == EBB_OK);
}

static void evict(c10_data data) {
    ebb_ram *ram = ebb_process_ram();
    REQUIRE(ebb_ram_declare(ram, data.address, (ebb_identity){EBB_ROLE_PARAMETER, 1}));
    REQUIRE(ebb_ram_vacate(ram, 4 * EBB_GIB) == EBB_OK);
    REQUIRE(ram->store.roles[EBB_ROLE_PARAMETER].bytes[EBB_ON_DISK] >= LARGE_BYTES);
}

int main(int count, char **arguments) {
    REQUIRE(count == 2 && strchr(arguments[1], '/'));
    const char *name = strrchr(arguments[1], '/') + 1;
    load(arguments[1]);
    c10_data older = filled(LARGE_BYTES, 1);
    printf("posix_memalign: %s\n",
           ebb_hook(name, EBB_HOOK_HEAP) == EBB_OK ? "hooked" : ebb_last_error());
    REQUIRE(ebb_hook(name, EBB_HOOK_C10) == EBB_OK);
    REQUIRE(ebb_hook(name, EBB_HOOK_C10) == EBB_OK); /* must not take itself for the original */

    c10_data before_session = filled(LARGE_BYTES, 2);
    REQUIRE(ebb_hook_call_count() > 0 && !is_in_pool(before_session));
    release(before_session);

    open_session();
    c10_data small = filled(SMALL_BYTES, 3);
    c10_data brief = filled(LARGE_BYTES, 4);
    c10_data weight = filled(LARGE_BYTES, 5);
    REQUIRE(!is_in_pool(small) && is_in_pool(brief) && is_in_pool(weight));
    REQUIRE(holds_only(older, LARGE_BYTES, 1));
    release(older);
    release(small);
    release(brief);
    evict(weight);
    REQUIRE(holds_only(weight, LARGE_BYTES, 5));

    REQUIRE(ebb_ram_close(ebb_process_ram()) == EBB_OK);
    REQUIRE(is_in_pool(weight) && holds_only(weight, LARGE_BYTES, 5));
    release(weight);
    puts("c10::alloc_cpu: hooked, and a tensor went to disk and came back");
    return 0;
}
