/* Code objects as they come and go, and the names of their kernels.
 * A library may hold thousands of kernels, so each is described only when it is first dispatched. */
#include "shim.h"

#include <dlfcn.h>
#include <elf.h>
#include <stdlib.h>
#include <string.h>

enum { LOADER = 0x201, OBJECT_AGENT = 3, OBJECT_BASE = 9, OBJECT_SIZE, OBJECT_URI_SIZE, OBJECT_URI };
enum { SYMBOL_KIND, SYMBOL_NAME_SIZE, SYMBOL_NAME, SYMBOL_DESCRIPTOR = 22, KIND_KERNEL = 1 };
#define DESCRIPTOR_ENTRY_AT 16
#define FIRST_NAME_ID 0x10000 /* those below are HIP's calls */

static struct {
    int (*host_address)(uint64_t address, const char **out);
    void *unused[2];
    int (*iterate_objects)(handle executable, member_visitor visit, void *data);
    int (*object_info)(handle object, int attribute, void *out);
} loader;

struct object {
    struct object *next; /* in the same executable */
    uint64_t id, base, size;
    const char *image; /* the loader's copy in host memory, or NULL */
    struct kernel *kernels;
};

struct kernel {
    struct kernel *next;
    struct object *object;
    handle symbol;
    uint64_t descriptor;
    struct kernel_name name;
    bool described;
};

static pthread_mutex_t lock;
static struct map executables, kernels;
static uint64_t last_object_id;
static uint32_t last_name_id = FIRST_NAME_ID;
static char *(*demangle)(const char *name, char *buffer, size_t *size, int *status);

/* The runtime writes no terminator. The caller frees. */
static char *get_text(int (*info)(handle, int, void *), handle item, int size_is, int text_is) {
    uint32_t size = 0;
    char *text = info(item, size_is, &size) ? NULL : calloc(1, (size_t)size + 1);
    if (text) info(item, text_is, text);
    return text;
}

static void report(int type, const uint64_t *words, size_t count, const char *text) {
    if (is_recording() && !ring_log(&ring, type, words, count, text)) ring_lose(&ring, LOST_CODE);
}

static int add_object(handle executable, handle loaded, void *data) {
    (void)executable;
    struct object **first = data, *object = calloc(1, sizeof *object);
    if (!object || loader.object_info(loaded, OBJECT_BASE, &object->base) ||
        loader.object_info(loaded, OBJECT_SIZE, &object->size)) {
        free(object);
        ring_lose(&ring, LOST_CODE);
        return 0;
    }
    const char *start, *last;
    if (object->size && !loader.host_address(object->base, &start) &&
        !loader.host_address(object->base + object->size - 1, &last) &&
        last == start + object->size - 1)
        object->image = start;
    object->id = ADD(&last_object_id, 1) + 1;
    object->next = *first;
    *first = object;

    handle agent = 0;
    loader.object_info(loaded, OBJECT_AGENT, &agent);
    struct gpu *gpu = gpu_of(agent);
    char *uri = get_text(loader.object_info, loaded, OBJECT_URI_SIZE, OBJECT_URI);
    uint64_t words[] = {now_ns(), object->id, gpu ? gpu->id : NO_U32, object->base, object->size};
    report(LOG_LOAD, words, 5, uri);
    free(uri);
    return 0;
}

static int add_kernel(handle executable, handle symbol, void *data) {
    (void)executable;
    uint32_t kind;
    uint64_t descriptor;
    if (hsa.symbol_info(symbol, SYMBOL_KIND, &kind) || kind != KIND_KERNEL) return 0;
    if (hsa.symbol_info(symbol, SYMBOL_DESCRIPTOR, &descriptor)) return 0;
    struct object *object = data;
    while (object && descriptor - object->base >= object->size) object = object->next;
    struct kernel *kernel = object ? malloc(sizeof *kernel) : NULL;
    if (!kernel) return 0;
    *kernel = (struct kernel){object->kernels, object, symbol, descriptor, {NO_U32, false}, false};
    object->kernels = kernel;
    return 0;
}

static void forget(struct object *object) {
    for (struct object *next; object; object = next) {
        next = object->next;
        for (struct kernel *kernel; (kernel = object->kernels); free(kernel)) {
            object->kernels = kernel->next;
            map_take(&kernels, kernel->descriptor);
        }
        report(LOG_UNLOAD, (uint64_t[]){now_ns(), object->id}, 2, NULL);
        free(object);
    }
}

static int freeze(handle executable, const char *options) {
    int status = hsa.freeze(executable, options);
    if (status || !is_recording()) return status;
    struct object *objects = NULL;
    loader.iterate_objects(executable, add_object, &objects);
    hsa.iterate_symbols(executable, add_kernel, objects);
    pthread_mutex_lock(&lock);
    if (map_put(&executables, executable, objects))
        for (struct object *object = objects; object; object = object->next)
            for (struct kernel *kernel = object->kernels; kernel; kernel = kernel->next)
                map_put(&kernels, kernel->descriptor, kernel);
    else
        forget(objects);
    pthread_mutex_unlock(&lock);
    callbacks_attach(false);
    return status;
}

static int executable_destroy(handle executable) {
    if (LOAD(&state.hooked)) {
        collect();
        pthread_mutex_lock(&lock);
        forget(map_take(&executables, executable));
        pthread_mutex_unlock(&lock);
    }
    return hsa.executable_destroy(executable);
}

static bool peek(const struct object *object, uint64_t offset, void *out, size_t size) {
    if (!object->image || offset > object->size || size > object->size - offset) return false;
    memcpy(out, object->image + offset, size);
    return true;
}

/* The size of the function at this offset, from the image's dynamic symbols, or NO_U64. */
static uint64_t function_size(const struct object *object, uint64_t offset) {
    Elf64_Ehdr elf;
    Elf64_Phdr segment;
    Elf64_Dyn tag;
    Elf64_Sym symbol;
    uint64_t symbols = 0, strings = 0;
    if (!peek(object, 0, &elf, sizeof elf) || memcmp(elf.e_ident, ELFMAG, SELFMAG)) return NO_U64;
    for (unsigned i = 0; i < elf.e_phnum; i++) {
        if (!peek(object, elf.e_phoff + i * sizeof segment, &segment, sizeof segment)) break;
        if (segment.p_type != PT_DYNAMIC) continue;
        for (uint64_t at = segment.p_vaddr; peek(object, at, &tag, sizeof tag) && tag.d_tag;
             at += sizeof tag) {
            if (tag.d_tag == DT_SYMTAB) symbols = tag.d_un.d_ptr;
            if (tag.d_tag == DT_STRTAB) strings = tag.d_un.d_ptr;
        }
    }
    for (uint64_t at = symbols; at < strings && peek(object, at, &symbol, sizeof symbol);
         at += sizeof symbol)
        if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && symbol.st_value == offset)
            return symbol.st_size;
    return NO_U64;
}

/* If the log is full, the next dispatch tries again. */
static void describe(struct kernel *kernel) {
    char *symbol = get_text(hsa.symbol_info, kernel->symbol, SYMBOL_NAME_SIZE, SYMBOL_NAME);
    if (!symbol) return;
    size_t length = strlen(symbol);
    if (length > 3 && !strcmp(symbol + length - 3, ".kd")) symbol[length - 3] = 0;
    int status;
    char *plain = demangle && !strncmp(symbol, "_Z", 2) ? demangle(symbol, NULL, NULL, &status) : NULL;
    if (kernel->name.id == NO_U32) kernel->name.id = ++last_name_id;
    kernel->name.matches = counters_match(symbol) || (plain && counters_match(plain));

    const struct object *object = kernel->object;
    uint64_t offset = kernel->descriptor - object->base, jump, address = NO_U64, size = NO_U64;
    if (peek(object, offset + DESCRIPTOR_ENTRY_AT, &jump, sizeof jump)) {
        address = kernel->descriptor + jump;
        size = function_size(object, offset + jump);
    }
    uint64_t words[] = {now_ns(), object->id, kernel->name.id, kernel->descriptor, address, size};
    kernel->described = ring_log(&ring, LOG_SYMBOL, words, 6, plain ? plain : symbol);
    free(plain);
    free(symbol);
}

struct kernel_name code_name(uint64_t kernel_object) {
    pthread_mutex_lock(&lock);
    struct kernel *kernel = map_get(&kernels, kernel_object);
    if (kernel && !kernel->described && is_recording()) describe(kernel);
    struct kernel_name name = kernel ? kernel->name : (struct kernel_name){NO_U32, counters_match("")};
    pthread_mutex_unlock(&lock);
    return name;
}

void code_start(void) {
    pthread_mutex_init(&lock, NULL);
    executables = kernels = (struct map){0};
    /* The runtime is C++, so a demangler is among the libraries that it needs. */
    void *runtime = open_loaded("libhsa-runtime64");
    demangle = dlsym(runtime ? runtime : RTLD_DEFAULT, "__cxa_demangle");
    if (runtime) dlclose(runtime);
    if (hsa.extension_table(LOADER, 1, sizeof loader, &loader)) {
        notice("this ROCm runtime does not list its code objects, so kernels have no names");
        return;
    }
    HOOK(freeze, freeze);
    HOOK(executable_destroy, executable_destroy);
}

void code_stop(void) {
    for (size_t i = 0; i < executables.size; i++) {
        forget(executables.pairs[i].value);
        executables.pairs[i].value = NULL;
    }
    map_clear(&executables);
    map_clear(&kernels);
}
