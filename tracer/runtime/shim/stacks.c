/* The calling thread's stack, quickly, from code that may have no frame pointers.
 *
 * The compiler's unwinder takes about a microsecond a frame. But a job allocates from the same few
 * places again and again. So we remember where on the stack each return address lay. When we are next
 * called at the same depth and they all lie there again, it is the same stack.
 *
 * The first time that a frame is in some file, the tracer is told where that file is mapped. It can
 * then name the code even if the process has ended before it looks. */
#include "shim.h"

#include <stdio.h>
#include <string.h>
#include <unwind.h>

#define MAX_WALKED (MAX_FRAMES + 16) /* with our own frames and the runtime's */
#define MAX_REMEMBERED 256
#define MAX_FILES 512

struct walk {
    struct stack stack;
    unsigned count;
    bool repeatable;
    const uintptr_t *places[MAX_WALKED];
    uintptr_t returns[MAX_WALKED];
};

static pthread_mutex_t lock;
static uintptr_t tops[MAX_REMEMBERED]; /* apart from `walks`, so that searching is quick */
static struct walk walks[MAX_REMEMBERED];
static unsigned next_walk;
static struct code {
    uintptr_t start, size;
} reported[MAX_FILES], shim_code, hsa_code;
static unsigned reported_count;

static bool is_in(struct code code, uintptr_t address) { return is_within(address, code.start, code.size); }

static _Unwind_Reason_Code add_frame(struct _Unwind_Context *context, void *data) {
    struct walk *walk = data;
    uintptr_t address = _Unwind_GetIP(context);
    if (!address) return _URC_END_OF_STACK;
    struct stack *stack = &walk->stack;
    bool in_shim = is_in(shim_code, address), in_hip = is_hip_code(address);
    if (!walk->count && in_shim) return _URC_NO_REASON;
    /* On x86-64 a return address lies just below the frame that it returns to. */
    const uintptr_t *place = (const uintptr_t *)_Unwind_GetCFA(context) - 1;
    walk->repeatable = walk->repeatable && *place == address;
    walk->places[walk->count] = place;
    walk->returns[walk->count++] = address;
    if (stack->depth || !(in_shim || in_hip || is_in(hsa_code, address)))
        stack->frames[stack->depth++] = address;
    else
        stack->through_hip |= in_hip;
    return stack->depth == MAX_FRAMES || walk->count == MAX_WALKED ? _URC_END_OF_STACK : _URC_NO_REASON;
}

/* It reads other functions' frames, which a sanitizer would take for an overflow. */
__attribute__((no_sanitize("address"))) static bool is_on_stack(const struct walk *walk) {
    for (unsigned i = 0; i < walk->count; i++)
        if (*walk->places[i] != walk->returns[i]) return false;
    return true;
}

static bool recall(uintptr_t top, struct stack *out) {
    bool found = false;
    pthread_mutex_lock(&lock);
    for (unsigned i = 0; i < MAX_REMEMBERED && tops[i] && !found; i++) {
        found = tops[i] == top && is_on_stack(&walks[i]);
        if (found) *out = walks[i].stack;
    }
    pthread_mutex_unlock(&lock);
    return found;
}

static void report_file_of(uintptr_t address) {
    unsigned count = LOAD(&reported_count);
    for (unsigned i = 0; i < count; i++)
        if (is_in(reported[i], address)) return;
    struct segment code;
    if (count == MAX_FILES || !find_segment(address, &code)) return;
    char text[sizeof code.build_id + sizeof code.path];
    snprintf(text, sizeof text, "%s %s", code.build_id, code.path);
    uint64_t words[] = {now_ns(), code.start, code.size, code.file_offset};
    pthread_mutex_lock(&lock);
    if (reported_count < MAX_FILES && ring_log(&ring, LOG_MAPPING, words, 4, text)) {
        reported[reported_count] = (struct code){code.start, code.size};
        STORE(&reported_count, reported_count + 1);
    }
    pthread_mutex_unlock(&lock);
}

__attribute__((noinline)) static void unwind(uintptr_t top, struct stack *out) {
    struct walk walk = {.repeatable = true};
    _Unwind_Backtrace(add_frame, &walk);
    *out = walk.stack;
    for (unsigned i = 0; i < out->depth; i++) report_file_of(out->frames[i]);
    if (!walk.repeatable || !walk.count) return;
    pthread_mutex_lock(&lock);
    tops[next_walk] = top;
    walks[next_walk] = walk;
    next_walk = (next_walk + 1) % MAX_REMEMBERED;
    pthread_mutex_unlock(&lock);
}

void stacks_capture(struct stack *out) {
    uintptr_t top = (uintptr_t)__builtin_frame_address(0);
    if (!recall(top, out)) unwind(top, out);
}

static struct code code_around(void *function) {
    struct segment segment;
    if (!find_segment((uintptr_t)function, &segment)) return (struct code){0};
    return (struct code){segment.start, segment.size};
}

void stacks_start(void) {
    pthread_mutex_init(&lock, NULL);
    memset(tops, 0, sizeof tops);
    next_walk = reported_count = 0;
    shim_code = code_around(stacks_capture);
    hsa_code = code_around(hsa.intercept_register);
}
