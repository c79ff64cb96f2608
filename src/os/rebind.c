#include "os/rebind.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>

#include "base/error.h"
#include "os/memory.h"

/* A function whose address is also taken is reached through a data slot, not the call table. */
#if defined(__x86_64__)
#define IS_IMPORT(type) ((type) == R_X86_64_JUMP_SLOT || (type) == R_X86_64_GLOB_DAT)
#elif defined(__aarch64__)
#define IS_IMPORT(type) ((type) == R_AARCH64_JUMP_SLOT || (type) == R_AARCH64_GLOB_DAT)
#else
#define IS_IMPORT(type) false
#endif

typedef struct loaded_library {
    const char *name;
    const char *path;
    uintptr_t base;
    const Elf64_Dyn *dynamic;
    uintptr_t read_only_start; /* the pages that the loader sealed after filling them in */
    uintptr_t read_only_end;
} loaded_library;

static uintptr_t page_of(uintptr_t address) {
    return address - address % ebb_os_memory_page_bytes();
}

static int find_library(struct dl_phdr_info *info, size_t info_bytes, void *result) {
    (void)info_bytes;
    loaded_library *library = result;
    const char *slash = strrchr(info->dlpi_name, '/');
    if (strcmp(slash ? slash + 1 : info->dlpi_name, library->name) != 0) {
        return 0;
    }
    library->path = info->dlpi_name;
    library->base = info->dlpi_addr;
    for (size_t i = 0; i < info->dlpi_phnum; i++) {
        uintptr_t start = info->dlpi_addr + info->dlpi_phdr[i].p_vaddr;
        if (info->dlpi_phdr[i].p_type == PT_DYNAMIC) {
            library->dynamic = (const Elf64_Dyn *)start;
        } else if (info->dlpi_phdr[i].p_type == PT_GNU_RELRO) {
            library->read_only_start = page_of(start);
            library->read_only_end = page_of(start + info->dlpi_phdr[i].p_memsz);
        }
    }
    return 1;
}

static uintptr_t dynamic_value(const loaded_library *library, Elf64_Sxword tag) {
    for (const Elf64_Dyn *entry = library->dynamic; entry->d_tag != DT_NULL; entry++) {
        if (entry->d_tag == tag) {
            return entry->d_un.d_val;
        }
    }
    return 0;
}

/* glibc has already added the load address to these; other loaders have not. */
static const void *dynamic_table(const loaded_library *library, Elf64_Sxword tag) {
    uintptr_t value = dynamic_value(library, tag);
    return (const void *)(value < library->base ? library->base + value : value);
}

static ebb_status write_slot(const loaded_library *library, uintptr_t slot, ebb_function value) {
    bool sealed = slot >= library->read_only_start && slot < library->read_only_end;
    void *page = (void *)page_of(slot);
    if (sealed && mprotect(page, ebb_os_memory_page_bytes(), PROT_READ | PROT_WRITE) != 0) {
        return ebb_fail_errno(EBB_UNSUPPORTED, errno, "cannot change the imports of %s",
                              library->name);
    }
    __atomic_store_n((ebb_function *)slot, value, __ATOMIC_SEQ_CST);
    if (sealed) {
        (void)mprotect(page, ebb_os_memory_page_bytes(), PROT_READ);
    }
    return EBB_OK;
}

static ebb_status find_loaded(const char *library, loaded_library *loaded) {
    *loaded = (loaded_library){.name = library};
    if (!dl_iterate_phdr(find_library, loaded) || !loaded->dynamic) {
        return ebb_fail(EBB_UNSUPPORTED, "%s is not loaded", library);
    }
    return EBB_OK;
}

ebb_status ebb_os_rebind(const char *library, const char *symbol, ebb_function replacement) {
    loaded_library loaded;
    EBB_TRY(find_loaded(library, &loaded));
    const Elf64_Sym *symbols = dynamic_table(&loaded, DT_SYMTAB);
    const char *names = dynamic_table(&loaded, DT_STRTAB);
    const Elf64_Sxword tables[][2] = {{DT_RELA, DT_RELASZ}, {DT_JMPREL, DT_PLTRELSZ}};
    size_t rebound = 0;
    for (size_t t = 0; t < sizeof tables / sizeof *tables; t++) {
        const Elf64_Rela *slots = dynamic_table(&loaded, tables[t][0]);
        size_t count = dynamic_value(&loaded, tables[t][1]) / sizeof *slots;
        for (size_t i = 0; i < count; i++) {
            if (IS_IMPORT(ELF64_R_TYPE(slots[i].r_info)) &&
                strcmp(names + symbols[ELF64_R_SYM(slots[i].r_info)].st_name, symbol) == 0) {
                EBB_TRY(write_slot(&loaded, loaded.base + slots[i].r_offset, replacement));
                rebound++;
            }
        }
    }
    return rebound ? EBB_OK : ebb_fail(EBB_UNSUPPORTED, "%s does not import %s", library, symbol);
}

/* Not from the slot: until its first call that leads to the loader, which would write over it. As
 * for the loader, the program and what is preloaded come before the library itself. */
ebb_status ebb_os_find_import(const char *library, const char *symbol, ebb_function *found) {
    loaded_library loaded;
    EBB_TRY(find_loaded(library, &loaded));
    void *address = dlsym(RTLD_DEFAULT, symbol);
    void *handle = address ? NULL : dlopen(loaded.path, RTLD_LAZY | RTLD_NOLOAD);
    if (handle) {
        address = dlsym(handle, symbol);
        (void)dlclose(handle);
    }
    if (!address) {
        return ebb_fail(EBB_UNSUPPORTED, "%s does not have %s", library, symbol);
    }
    *found = (ebb_function)(uintptr_t)address;
    return EBB_OK;
}
