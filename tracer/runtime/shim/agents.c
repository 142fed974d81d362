/* The runtime's GPUs, under the numbers that the driver's events use. */
#include "shim.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { AGENT_NAME = 0, AGENT_DEVICE = 17, AGENT_PCI = 0xa006, AGENT_PCI_DOMAIN = 0xa00f };
enum { AGENT_GPU_ID = 0xa112, DEVICE_CPU = 0, DEVICE_GPU = 1, TIMESTAMP_FREQUENCY = 3 };
#define NODE_FILE "/sys/class/kfd/kfd/topology/nodes/%u/%s"

struct gpu gpus[MAX_GPUS];
unsigned gpu_count;
handle first_cpu;
static uint64_t frequency;

static FILE *open_node(unsigned node, const char *name) {
    char path[100];
    snprintf(path, sizeof path, NODE_FILE, node, name);
    return fopen(path, "re");
}

/* Old runtimes cannot say, and their node numbers skip the GPUs that a container hides. */
static uint32_t id_by_pci_address(handle agent) {
    uint32_t location = 0, domain = 0, id = NO_U32;
    if (hsa.agent_info(agent, AGENT_PCI, &location)) return id;
    hsa.agent_info(agent, AGENT_PCI_DOMAIN, &domain);
    FILE *file;
    for (unsigned node = 0; id == NO_U32 && (file = open_node(node, "properties")); node++) {
        char key[64];
        uint64_t value;
        int matches = 0;
        while (fscanf(file, "%63s %" SCNu64, key, &value) == 2)
            matches += (!strcmp(key, "location_id") && value == location) ||
                       (!strcmp(key, "domain") && value == domain);
        fclose(file);
        if (matches < 2 || !(file = open_node(node, "gpu_id"))) continue;
        if (fscanf(file, "%" SCNu32, &id) != 1 || !id) id = NO_U32;
        fclose(file);
    }
    return id;
}

static int add_agent(handle agent, void *unused) {
    (void)unused;
    uint32_t device;
    if (hsa.agent_info(agent, AGENT_DEVICE, &device)) return 0;
    if (device == DEVICE_CPU && !first_cpu) first_cpu = agent;
    if (device != DEVICE_GPU) return 0;
    if (gpu_count == MAX_GPUS) {
        notice("the job has more than %d GPUs, and the others are not traced", MAX_GPUS);
        return 0;
    }
    struct gpu *gpu = &gpus[gpu_count++];
    *gpu = (struct gpu){.agent = agent, .lock = PTHREAD_MUTEX_INITIALIZER};
    hsa.agent_info(agent, AGENT_NAME, gpu->architecture);
    gpu->architecture[sizeof gpu->architecture - 1] = 0;
    if (hsa.agent_info(agent, AGENT_GPU_ID, &gpu->id) || !gpu->id) gpu->id = id_by_pci_address(agent);
    return 0;
}

void agents_start(void) {
    gpu_count = first_cpu = 0;
    hsa.iterate_agents(add_agent, NULL);
    if (hsa.system_info(TIMESTAMP_FREQUENCY, &frequency) || !frequency) frequency = 1000000000;
}

struct gpu *gpu_of(handle agent) {
    for (unsigned i = 0; i < gpu_count; i++)
        if (gpus[i].agent == agent) return &gpus[i];
    return NULL;
}

uint32_t gpu_id_of(handle agent) {
    struct gpu *gpu = gpu_of(agent);
    return gpu ? gpu->id : 0;
}

uint32_t gpu_id_at(const void *pointer) {
    struct pointer_info info = {.size = sizeof info};
    if (hsa.pointer_info(pointer, &info, NULL, NULL, NULL)) return NO_U32;
    return info.type == POINTER_UNKNOWN || info.type == POINTER_PINNED ? 0 : gpu_id_of(info.owner);
}

/* The runtime's timestamps count CLOCK_BOOTTIME, at that clock's resolution. */
int64_t system_ns(uint64_t timestamp) {
    if (frequency == 1000000000) return timestamp;
    return timestamp / frequency * 1000000000 + timestamp % frequency * 1000000000 / frequency;
}
