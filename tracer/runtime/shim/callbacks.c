/* HIP and ROCTX each keep one tracer's callback in one word, and offer only a function to set it.
 * roctracer wants the same words: it sets them when it starts to trace, and clears them when it stops.
 *
 * Where roctracer is loaded, even idle, we share. Our callback stays in the word, and calls
 * roctracer's first. That takes three things:
 *  - The word's address, from an experiment (trial.c), to see whether roctracer is there already.
 *  - The library's symbol for the setter is pointed at a function of ours. roctracer looks it up at
 *    first use, and from then on tells us its callback without ever displacing ours.
 *  - If it had looked the setter up before, it does displace us. So we keep looking at the word, take
 *    it back, and report that records were missed in between.
 * If the experiment leaves any doubt, the word is left to roctracer. */
#include "shim.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#define ROCTRACER "libroctracer64"

static bool attaching;
static uint64_t loads_seen;

void *callback_find(struct callback_slot *slot) {
    void *library = open_loaded(slot->library_stem); /* never closed, so that it stays loaded */
    struct link_map *map;
    if (!library || dlinfo(library, RTLD_DI_LINKMAP, &map)) return NULL;
    slot->path = map->l_name;
    slot->set = dlsym(library, slot->setter_name);
    return library;
}

/* The trial loaded the file by its name, which may since have been given to another file. So the
 * word must also be in this library's data, and hold nothing or a function. */
static tracer_callback *find_word(const struct callback_slot *slot) {
    ptrdiff_t distance = trial_find_word(slot->path, slot->setter_name);
    tracer_callback *word = (tracer_callback *)((uintptr_t)slot->set + distance);
    Dl_info of_setter, of_word;
    struct segment segment;
    if (!distance || (uintptr_t)word % sizeof *word || !dladdr(slot->set, &of_setter) ||
        !dladdr(word, &of_word) || of_word.dli_fbase != of_setter.dli_fbase ||
        !find_segment((uintptr_t)word, &segment) || !(segment.flags & PF_W))
        return NULL;
    tracer_callback held = LOAD(word);
    if (!held) return word;
    return find_segment((uintptr_t)held, &segment) && segment.flags & PF_X ? word : NULL;
}

/* If this fails, looking at the word has to do. */
static void redirect_setter(const struct callback_slot *slot) {
    Dl_info library;
    ElfW(Sym) *symbol = NULL;
    struct segment segment;
    if (!dladdr1(slot->set, &library, (void **)&symbol, RTLD_DL_SYMENT) || !symbol ||
        library.dli_saddr != slot->set || !find_segment((uintptr_t)symbol, &segment))
        return;
    size_t page_bytes = sysconf(_SC_PAGESIZE);
    void *page = (void *)((uintptr_t)&symbol->st_value & ~(page_bytes - 1));
    int rights = PROT_READ;
    if (segment.flags & PF_W) rights |= PROT_WRITE;
    if (segment.flags & PF_X) rights |= PROT_EXEC;
    if (mprotect(page, page_bytes, rights | PROT_WRITE)) return;
    STORE(&symbol->st_value, symbol->st_value + (uintptr_t)slot->set_rival - (uintptr_t)slot->set);
    mprotect(page, page_bytes, rights);
}

/* Gives whether the word held something else. */
static bool take_word(struct callback_slot *slot, tracer_callback *word) {
    tracer_callback held = LOAD(word);
    if (held == slot->ours) return false;
    STORE(&slot->rival, held);
    return __atomic_compare_exchange_n(word, &held, slot->ours, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
}

static void report_displaced(const struct callback_slot *slot) {
    notice("roctracer took over for a moment as it started or stopped, so a few %s may be missing",
           slot->records);
    report_unseen(slot->lost_type);
}

static bool share(struct callback_slot *slot) {
    tracer_callback *word = find_word(slot);
    if (!word) {
        STORE(&slot->use, SLOT_LEFT_TO_RIVAL);
        notice("the job has loaded roctracer, and %s has room for one tracer only, so %s are left to "
               "roctracer; kernels and copies are still recorded", slot->path, slot->records);
        return false;
    }
    bool was_ours = slot->use == SLOT_OURS_ALONE;
    if (take_word(slot, word) && was_ours) report_displaced(slot);
    redirect_setter(slot);
    STORE(&slot->word, word);
    STORE(&slot->use, SLOT_SHARED);
    return true;
}

bool callback_take(struct callback_slot *slot) {
    if (is_loaded(ROCTRACER)) return share(slot);
    slot->set(slot->ours);
    STORE(&slot->use, SLOT_OURS_ALONE);
    return true;
}

static void keep(struct callback_slot *slot) {
    tracer_callback *word = LOAD(&slot->word);
    if (word && take_word(slot, word)) report_displaced(slot);
}

void callbacks_keep(void) {
    keep(&hip_slot);
    keep(&roctx_slot);
}

void callbacks_attach(bool at_start) {
    if (at_start) hip_attach(); /* HIP always calls hsa_init, so it cannot come later unseen */
    if (__atomic_exchange_n(&attaching, true, __ATOMIC_ACQUIRE)) return;
    uint64_t loads = count_loads();
    if (loads != loads_seen || at_start) {
        loads_seen = loads;
        ranges_attach(at_start);
        if (is_loaded(ROCTRACER)) {
            if (LOAD(&hip_slot.use) == SLOT_OURS_ALONE) share(&hip_slot);
            if (LOAD(&roctx_slot.use) == SLOT_OURS_ALONE) share(&roctx_slot);
        }
    }
    STORE(&attaching, false);
}

void callbacks_forget(void) { attaching = false; }
