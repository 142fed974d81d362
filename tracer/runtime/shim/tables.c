/* Where each function is in the runtime's API tables, and which versions of them we know. */
#include "shim.h"

#include <dlfcn.h>
#include <string.h>

struct hsa hsa;
struct quirks quirks;
static void **homes[sizeof hsa / sizeof(void *)];

enum { CORE, AMD };
#define AT(member) offsetof(struct hsa, member)
#define COPY_ON_ENGINE 16 /* before ROCm 5.6 it and the next are absent, and the rest move down */

/* The AMD table only grows, so its number of slots tells the releases apart. */
#define SLOTS_OF_ROCM_7 74
#define SLOTS_OF_NEWEST_TESTED 76 /* ROCm 7.2 */
#define CREATE_QUEUES 86

static const struct {
    uint16_t member, table, slot, variants;
} places[] = {
    {AT(init), CORE, 0, 1},
    {AT(shut_down), CORE, 1, 1},
    {AT(system_info), CORE, 2, 1},
    {AT(iterate_agents), CORE, 5, 1},
    {AT(agent_info), CORE, 6, 1},
    {AT(queue_create), CORE, 7, 1},
    {AT(queue_destroy), CORE, 9, 1},
    {AT(read_index), CORE, 11, 1},
    {AT(write_index), CORE, 13, 1},
    {AT(store_write_index), CORE, 15, 2},
    {AT(swap_write_index), CORE, 17, 4},
    {AT(add_write_index), CORE, 21, 4},
    {AT(copy_now), CORE, 35, 1},
    {AT(signal_create), CORE, 37, 1},
    {AT(signal_destroy), CORE, 38, 1},
    {AT(signal_store), CORE, 42, 1},
    {AT(signal_wait), CORE, 43, 2},
    {AT(executable_destroy), CORE, 84, 1},
    {AT(freeze), CORE, 86, 1},
    {AT(symbol_info), CORE, 93, 1},
    {AT(iterate_symbols), CORE, 94, 1},
    {AT(extension_table), CORE, 98, 1},
    {AT(time_queue), AMD, 2, 1},
    {AT(time_copies), AMD, 3, 1},
    {AT(dispatch_time), AMD, 4, 1},
    {AT(copy_time), AMD, 5, 1},
    {AT(add_handler), AMD, 7, 1},
    {AT(set_cu_mask), AMD, 10, 1},
    {AT(pool_info), AMD, 11, 1},
    {AT(iterate_pools), AMD, 12, 1},
    {AT(allocate), AMD, 13, 1},
    {AT(release), AMD, 14, 1},
    {AT(copy), AMD, 15, 1},
    {AT(copy_on_engine), AMD, COPY_ON_ENGINE, 1},
    {AT(allow_access), AMD, 19, 1},
    {AT(pin), AMD, 22, 1},
    {AT(unpin), AMD, 23, 1},
    {AT(pointer_info), AMD, 28, 1},
    {AT(intercept_create), AMD, 37, 1},
    {AT(intercept_register), AMD, 38, 1},
    {AT(set_priority), AMD, 39, 1},
    {AT(copy_box), AMD, 40, 1},
    {AT(pin_to_pool), AMD, 42, 1},
    {AT(copy_batch), AMD, 78, 1},
    {AT(create_queues), AMD, CREATE_QUEUES, 1},
};

static void *exported(const char *name) {
    void *library = open_loaded("libhsa-runtime64");
    void *function = library ? dlsym(library, name) : NULL;
    if (library) dlclose(library);
    return function ? function : dlsym(RTLD_DEFAULT, name);
}

static bool spy_was_called;

static int spy(void) {
    spy_was_called = true;
    return 0;
}

/* We have had no runtime with this slot to try, so each must show that the public function leads
 * there. If it leads elsewhere, it is merely asked for no queues on no GPU. */
static bool creates_queues(void **slot) {
    __typeof__(hsa.create_queues) public = exported("hsa_amd_queue_create");
    void *original = *slot;
    spy_was_called = false;
    *slot = spy;
    if (public) public(0, NULL, 0);
    *slot = original;
    return spy_was_called;
}

static size_t slots_in(const struct table *table) {
    return (table->size - sizeof *table) / sizeof(void *);
}

static void note_quirks(const struct table *root, const struct table *amd) {
    size_t slots = slots_in(amd);
    quirks = (struct quirks){.overflow_is_unsafe = root->major < 2,
                             .batches = slots >= SLOTS_OF_ROCM_7,
                             .small_wrap_buffer = slots >= SLOTS_OF_ROCM_7 && slots <= CREATE_QUEUES,
                             .late_graph_names = slots >= SLOTS_OF_ROCM_7,
                             .untested = slots > SLOTS_OF_NEWEST_TESTED};
    if (quirks.untested)
        notice("the job's ROCm is newer than any that kfd-tracer was tested with (7.2): if the job "
               "misbehaves or records are missing, run it without --runtime, and look for a newer "
               "kfd-tracer");
}

static bool is_known(const char *name, const struct table *table, uint32_t newest, size_t slots) {
    if (table && table->major >= 1 && table->major <= newest &&
        table->size >= sizeof *table + slots * sizeof(void *))
        return true;
    notice("the ROCm runtime's %s table has version %u and size %u, which we do not know, so its "
           "calls, copies and kernels are not traced: look for a newer kfd-tracer",
           name, table ? table->major : 0, table ? table->size : 0);
    return false;
}

bool tables_read(struct table *root) {
    if (!is_known("API", root, 3, 2)) return false;
    struct table *tables[] = {root->slots[CORE], root->slots[AMD]};
    if (!is_known("core", tables[CORE], 2, 99) || !is_known("AMD", tables[AMD], 2, 41)) return false;
    bool has_engines = tables[AMD]->major > 1 || exported("hsa_amd_memory_async_copy_on_engine");
    memset(homes, 0, sizeof homes);
    memset(&hsa, 0, sizeof hsa);
    for (size_t i = 0; i < sizeof places / sizeof *places; i++) {
        unsigned slot = places[i].slot;
        if (places[i].table == AMD && slot >= COPY_ON_ENGINE && !has_engines) {
            if (slot == COPY_ON_ENGINE) continue;
            slot -= 2;
        }
        if (slot >= slots_in(tables[places[i].table])) continue;
        void **home = &tables[places[i].table]->slots[slot];
        if (places[i].member == AT(create_queues) && !creates_queues(home)) continue;
        memcpy((char *)&hsa + places[i].member, home, places[i].variants * sizeof *home);
        for (unsigned n = 0; n < places[i].variants; n++)
            homes[places[i].member / sizeof *home + n] = home + n;
    }
    note_quirks(root, tables[AMD]);
    return true;
}

void tables_hook(size_t member, void *function) {
    void **home = homes[member / sizeof(void *)];
    if (home) *home = function;
}
