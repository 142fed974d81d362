/* Runs HIP's completion handlers in the order in which HIP registered them.
 *
 * HIP gives the runtime a handler for each batch of commands. When the runtime's thread falls behind
 * and finds several ready, it calls them out of order. The handler for a graph's launch can then come
 * after the later one that frees the graph, if the job has destroyed it. That is harmless untraced.
 * But with a tracer's callback set, HIP 7.2 copies the graph's kernel names there, and can crash.
 *
 * So before a handler runs, so do all earlier ones that are ready. None waits for one that is not. */
#include "shim.h"

#include <stdlib.h>

#define LESS_THAN 2 /* the only condition that HIP's completion handlers have */

/* One of HIP's handlers. The runtime calls all handlers on one thread, and once this one is
 * registered, only that thread runs or frees it. */
struct handler {
    struct handler *previous, *next;
    handle signal;
    int64_t below;
    signal_handler function;
    void *argument;
    bool is_finished; /* it is then out of the list, and waits for the runtime's call to be freed */
};

static pthread_mutex_t lock;
static struct handler waiting; /* the head of a circular list, oldest first */

static void take_out(struct handler *handler) {
    handler->previous->next = handler->next;
    handler->next->previous = handler->previous;
}

static struct handler *next_of(struct handler *handler) {
    pthread_mutex_lock(&lock);
    struct handler *next = handler->next;
    pthread_mutex_unlock(&lock);
    return next;
}

/* The lock is not held over the call, because a handler may register another. */
static void run(struct handler *handler, int64_t value) {
    bool wants_more = handler->function(value, handler->argument);
    if (wants_more) return;
    pthread_mutex_lock(&lock);
    take_out(handler);
    pthread_mutex_unlock(&lock);
    handler->is_finished = true;
}

static void run_earlier_than(struct handler *last) {
    for (struct handler *handler = next_of(&waiting), *next; handler != last; handler = next) {
        next = next_of(handler);
        int64_t value = LOAD(&signal_at(handler->signal)->value);
        if (value < handler->below) run(handler, value);
    }
}

static bool on_signal(int64_t value, void *data) {
    struct handler *handler = data;
    if (!handler->is_finished) {
        run_earlier_than(handler);
        run(handler, value);
    }
    if (!handler->is_finished) return true;
    free(handler);
    return false;
}

static int add_handler(handle signal, int test, int64_t value, signal_handler function, void *argument) {
    bool is_hips = test == LESS_THAN && is_hip_code((uintptr_t)function);
    struct handler *handler = is_hips ? malloc(sizeof *handler) : NULL;
    if (!handler) return hsa.add_handler(signal, test, value, function, argument);
    /* With the lock held, nothing runs it before we know that the runtime has accepted it. */
    pthread_mutex_lock(&lock);
    *handler = (struct handler){waiting.previous, &waiting, signal, value, function, argument, false};
    waiting.previous->next = handler;
    waiting.previous = handler;
    int status = hsa.add_handler(signal, test, value, on_signal, handler);
    if (status) {
        take_out(handler);
        free(handler);
    }
    pthread_mutex_unlock(&lock);
    return status;
}

void handlers_start(void) {
    pthread_mutex_init(&lock, NULL);
    waiting.previous = waiting.next = &waiting;
    if (quirks.late_graph_names) HOOK(add_handler, add_handler);
}
