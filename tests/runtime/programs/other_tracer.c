/* A stand-in for roctracer, which uses HIP's and ROCTX's callbacks as the real one does: it looks each
 * setter up once, sets it to start and clears it to stop, and picks its exit function only on entry.
 * It counts what it is told, and checks that its own data comes back unchanged. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

enum { HIP_API = 3, ROCTX = 6, TAIL = 1520 };

struct tail {
    uint64_t words[2];
    void (*on_entry)(uint32_t operation, char *data), (*on_exit)(uint32_t operation, char *data);
};
typedef int (*callback)(uint32_t domain, uint32_t operation, char *data);

long entries, exits, range_events;

static void check(char *data) {
    struct tail *tail = (struct tail *)(data + TAIL);
    if (tail->words[0] != *(uint64_t *)data || tail->words[1] != ~tail->words[0]) abort();
}

static void too_early(uint32_t operation, char *data) { abort(); }

static void on_exit_of_call(uint32_t operation, char *data) {
    check(data);
    exits++;
}

static void on_entry_of_call(uint32_t operation, char *data) {
    check(data);
    entries++;
    ((struct tail *)(data + TAIL))->on_exit = on_exit_of_call;
}

static int on_event(uint32_t domain, uint32_t operation, char *data) {
    static uint64_t last_id = 1000000;
    range_events += domain == ROCTX;
    if (domain != HIP_API || !data) return domain == ROCTX ? 0 : -1;
    *(uint64_t *)data = ++last_id;
    *(struct tail *)(data + TAIL) = (struct tail){{last_id, ~last_id}, on_entry_of_call, too_early};
    return 0;
}

void trace(void *hip, void *roctx, int on) {
    static void (*set_for_hip)(callback), (*set_for_roctx)(callback);
    if (!set_for_hip) set_for_hip = dlsym(hip, "hipRegisterTracerCallback");
    if (!set_for_roctx) set_for_roctx = dlsym(roctx, "roctxRegisterTracerCallback");
    set_for_hip(on ? on_event : NULL);
    set_for_roctx(on ? on_event : NULL);
}
