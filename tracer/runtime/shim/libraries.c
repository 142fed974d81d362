/* Questions about the libraries that the job has loaded. */
#include "shim.h"

#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_BUILD_ID_BYTES 20

/* A fork waits for this. The loader's own lock would stay locked for good in the child. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void libraries_lock(void) { pthread_mutex_lock(&lock); }
void libraries_unlock(void) { pthread_mutex_unlock(&lock); }

static int visit_libraries(int (*visit)(struct dl_phdr_info *, size_t, void *), void *data) {
    libraries_lock();
    int result = dl_iterate_phdr(visit, data);
    libraries_unlock();
    return result;
}

struct name_search {
    const char *stem;
    char path[PATH_MAX];
};

static int match_name(struct dl_phdr_info *library, size_t size, void *data) {
    (void)size;
    struct name_search *search = data;
    if (!library->dlpi_name || !strstr(basename(library->dlpi_name), search->stem)) return 0;
    snprintf(search->path, sizeof search->path, "%s", library->dlpi_name);
    return 1;
}

bool is_loaded(const char *stem) {
    return visit_libraries(match_name, &(struct name_search){.stem = stem});
}

void *open_loaded(const char *stem) {
    struct name_search search = {.stem = stem};
    return visit_libraries(match_name, &search) ? dlopen(search.path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
}

void real_path_of_loaded(const char *stem, char path[PATH_MAX]) {
    struct name_search search = {.stem = stem};
    if (!visit_libraries(match_name, &search) || !realpath(search.path, path)) path[0] = 0;
}

static int read_count(struct dl_phdr_info *library, size_t size, void *out) {
    (void)size;
    *(uint64_t *)out = library->dlpi_adds;
    return 1;
}

uint64_t count_loads(void) {
    uint64_t count = 0;
    visit_libraries(read_count, &count);
    return count;
}

static size_t padded(size_t size, size_t alignment) { return (size + alignment - 1) & ~(alignment - 1); }

static void read_build_id(const char *notes, size_t size, size_t alignment, char *out) {
    for (size_t at = 0; at + sizeof(ElfW(Nhdr)) <= size;) {
        const ElfW(Nhdr) *note = (const void *)(notes + at);
        size_t value_at = padded(at + sizeof *note + note->n_namesz, alignment);
        if (value_at + note->n_descsz > size) return;
        bool is_gnu = note->n_namesz == 4 && !memcmp(note + 1, "GNU", 4);
        if (is_gnu && note->n_type == NT_GNU_BUILD_ID && note->n_descsz <= MAX_BUILD_ID_BYTES)
            for (size_t i = 0; i < note->n_descsz; i++)
                sprintf(out + 2 * i, "%02x", (uint8_t)notes[value_at + i]);
        at = padded(value_at + note->n_descsz, alignment);
    }
}

/* The address that is sought comes in as the segment's `start`. */
static int match_address(struct dl_phdr_info *library, size_t size, void *data) {
    (void)size;
    struct segment *out = data;
    const ElfW(Phdr) *first = library->dlpi_phdr, *end = first + library->dlpi_phnum, *part = first;
    while (part < end && !(part->p_type == PT_LOAD &&
                           is_within(out->start, library->dlpi_addr + part->p_vaddr, part->p_memsz)))
        part++;
    if (part == end) return 0;
    out->start = library->dlpi_addr + part->p_vaddr;
    out->size = part->p_memsz;
    out->file_offset = part->p_offset;
    out->flags = part->p_flags;
    bool is_program = !library->dlpi_name || !*library->dlpi_name;
    if (!realpath(is_program ? "/proc/self/exe" : library->dlpi_name, out->path)) out->path[0] = 0;
    for (part = first; part < end; part++)
        if (part->p_type == PT_NOTE)
            read_build_id((const char *)(library->dlpi_addr + part->p_vaddr), part->p_memsz,
                          part->p_align == 8 ? 8 : 4, out->build_id);
    return 1;
}

bool find_segment(uintptr_t address, struct segment *out) {
    out->start = address;
    out->build_id[0] = 0;
    return visit_libraries(match_address, out);
}
