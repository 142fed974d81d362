/* Another tool for HSA_TOOLS_LIB. $OTHER_TOOL says what it does:
 * "intercept" counts packets as a profiler would; "root", "core" or "amd" raises that table's version;
 * "restore" takes away a later tool's hook on making queues, once the job has begun. */
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct table {
    uint32_t major, size, step, unused;
    void *slots[];
};
typedef void (*writer)(const void *packets, uint64_t count);
static int (*create)(uint64_t, uint32_t, uint32_t, void *, void *, uint32_t, uint32_t, void **);
static int (*listen)(void *queue, void *handler, void *data);
static int kernels;

static void on_packets(const uint8_t *packets, uint64_t count, uint64_t index, void *data, writer write) {
    for (uint64_t i = 0; i < count; i++) kernels += packets[64 * i] == 2;
    write(packets, count);
}

static int queue_create(uint64_t agent, uint32_t size, uint32_t type, void *handler, void *data,
                        uint32_t private_bytes, uint32_t group_bytes, void **out) {
    int status = create(agent, size, type, handler, data, private_bytes, group_bytes, out);
    return status ? status : listen(*out, on_packets, NULL);
}

static struct table *core_table;
static void *original_create;
static int (*iterate_agents)(void *visit, void *data);

static int restore_and_iterate(void *visit, void *data) {
    core_table->slots[7] = original_create;
    return iterate_agents(visit, data);
}

bool OnLoad(struct table *root) {
    const char *what = getenv("OTHER_TOOL");
    struct table *core = root->slots[0], *amd = root->slots[1];
    if (!strcmp(what, "restore")) {
        core_table = core;
        original_create = core->slots[7];
        iterate_agents = core->slots[5];
        core->slots[5] = restore_and_iterate;
        return true;
    }
    if (strcmp(what, "intercept")) {
        (!strcmp(what, "root") ? root : !strcmp(what, "core") ? core : amd)->major = 9;
        return true;
    }
    create = amd->slots[37];
    listen = amd->slots[38];
    core->slots[7] = queue_create;
    return true;
}

void OnUnload(void) { printf("other tool: %d kernels\n", kernels); }
