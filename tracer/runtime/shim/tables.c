/* Where each function is in the runtime's API tables, and which versions of them we know. */
#include "shim.h"

#include <dlfcn.h>
#include <string.h>

struct hsa hsa;
static void **homes[sizeof hsa / sizeof(void *)];

enum { CORE, AMD };
#define AT(member) offsetof(struct hsa, member)
#define COPY_ON_ENGINE 16 /* before ROCm 5.6 it and the next are absent, and the rest move down */

static const struct {
    uint16_t member, table, slot, variants;
} places[] = {
    {AT(init), CORE, 0, 1},
    {AT(system_info), CORE, 2, 1},
    {AT(iterate_agents), CORE, 5, 1},
    {AT(agent_info), CORE, 6, 1},
    {AT(queue_create), CORE, 7, 1},
    {AT(queue_destroy), CORE, 9, 1},
    {AT(swap_write_index), CORE, 17, 4},
    {AT(add_write_index), CORE, 21, 4},
    {AT(copy_now), CORE, 35, 1},
    {AT(signal_create), CORE, 37, 1},
    {AT(signal_destroy), CORE, 38, 1},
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
    {AT(pool_info), AMD, 11, 1},
    {AT(iterate_pools), AMD, 12, 1},
    {AT(allocate), AMD, 13, 1},
    {AT(release), AMD, 14, 1},
    {AT(copy), AMD, 15, 1},
    {AT(copy_on_engine), AMD, COPY_ON_ENGINE, 1},
    {AT(allow_access), AMD, 19, 1},
    {AT(pointer_info), AMD, 28, 1},
    {AT(intercept_create), AMD, 37, 1},
    {AT(intercept_register), AMD, 38, 1},
    {AT(copy_box), AMD, 40, 1},
};

static bool exports_copy_on_engine(void) {
    void *library = open_loaded("libhsa-runtime64");
    bool found = library && dlsym(library, "hsa_amd_memory_async_copy_on_engine");
    if (library) dlclose(library);
    return found;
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
    bool has_engines = tables[AMD]->major > 1 || exports_copy_on_engine();
    memset(homes, 0, sizeof homes);
    memset(&hsa, 0, sizeof hsa);
    for (size_t i = 0; i < sizeof places / sizeof *places; i++) {
        unsigned slot = places[i].slot;
        if (places[i].table == AMD && slot >= COPY_ON_ENGINE && !has_engines) {
            if (slot == COPY_ON_ENGINE) continue;
            slot -= 2;
        }
        void **home = &tables[places[i].table]->slots[slot];
        memcpy((char *)&hsa + places[i].member, home, places[i].variants * sizeof *home);
        for (unsigned n = 0; n < places[i].variants; n++)
            homes[places[i].member / sizeof *home + n] = home + n;
    }
    return true;
}

void tables_hook(size_t member, void *function) {
    void **home = homes[member / sizeof(void *)];
    if (home) *home = function;
}
