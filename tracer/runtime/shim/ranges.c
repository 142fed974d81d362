/* ROCTX ranges and marks: the job's own names for its steps.
 * Each end of a range goes to the log at once, under one id, and the tracer pairs them. So a range
 * that the job was in when it hung or died is still known. */
#include "shim.h"

#include <string.h>

#define ROCTX_DOMAIN 6
#define MAX_DEPTH 256
#define MAX_NAME 1024
#define INSTANT 0              /* the id of a mark, which has no end */
#define STARTED (1ull << 62)   /* keeps ROCTX's own ids apart from ours */
enum { MARK, PUSH, POP, START, STOP };

struct arguments {
    const char *name;
    uint64_t id; /* for START and STOP */
};

static uint64_t last_id;
static __thread uint64_t pushed[MAX_DEPTH]; /* ids, or 0 for a range that was lost */
static __thread uint64_t depth;

static bool begin(uint64_t id, const char *name) {
    char shortened[MAX_NAME + 1];
    if (name && strnlen(name, sizeof shortened) > MAX_NAME) {
        shortened[MAX_NAME] = 0;
        name = memcpy(shortened, name, MAX_NAME);
    }
    uint64_t words[] = {now_ns(), this_thread()->tid, id};
    if (ring_log_frequent(&ring, LOG_RANGE_BEGIN, words, 3, name)) return true;
    ring_lose(&ring, LOST_MARK);
    return false;
}

static void end(uint64_t id) {
    if (!ring_log(&ring, LOG_RANGE_END, (uint64_t[]){now_ns(), id}, 2, NULL)) ring_lose(&ring, LOST_MARK);
}

static void push(const char *name) {
    if (depth < MAX_DEPTH) {
        uint64_t id = ADD(&last_id, 1) + 1;
        pushed[depth] = begin(id, name) ? id : 0;
    } else {
        ring_lose(&ring, LOST_MARK);
    }
    depth++;
}

static void pop(void) {
    static bool said;
    if (!depth) {
        if (!__atomic_exchange_n(&said, true, __ATOMIC_RELAXED))
            notice("a ROCTX range ended whose start we had not seen, so it is not recorded: ranges "
                   "count only once the job has used the GPU, so select a device before the first");
        return;
    }
    depth--;
    if (depth < MAX_DEPTH && pushed[depth]) end(pushed[depth]);
}

static int on_range(uint32_t domain, uint32_t operation, char *data) {
    tracer_callback rival = LOAD(&roctx_slot.rival);
    int rivals_answer = rival ? rival(domain, operation, data) : -1;
    if (domain != ROCTX_DOMAIN || !data || !is_recording()) return rivals_answer;
    const struct arguments *arguments = (const struct arguments *)data;
    switch (operation) {
    case MARK: begin(INSTANT, arguments->name); break;
    case PUSH: push(arguments->name); break;
    case POP: pop(); break;
    case START: begin(STARTED | arguments->id, arguments->name); break;
    case STOP: end(STARTED | arguments->id); break;
    }
    return 0;
}

static void set_rival(tracer_callback rival) { STORE(&roctx_slot.rival, rival); }

struct callback_slot roctx_slot = {
    .library_stem = "libroctx64", .setter_name = "roctxRegisterTracerCallback",
    .records = "ROCTX ranges", .lost_type = LOST_MARK, .ours = on_range, .set_rival = set_rival};

void ranges_attach(bool at_start) {
    if (is_loaded("librocprofiler-sdk-roctx"))
        notice("ROCTX ranges that go to rocprofiler-sdk's own ROCTX library, which the job has "
               "loaded, are not recorded: name your steps with tracer.mark");
    if (roctx_slot.path || !callback_find(&roctx_slot)) return;
    if (!roctx_slot.set)
        notice("this version of ROCTX has no callback for tracers, so its ranges are not recorded: "
               "name your steps with tracer.mark");
    else if (callback_take(&roctx_slot) && !at_start)
        notice("the job loaded ROCTX after it had begun to use the GPU, so ranges of the next tenth "
               "of a second may be missing: import or link it earlier");
}

void ranges_forget(void) { depth = 0; }
