/* Learns by experiment what HIP and ROCTX do not tell: where an unknown version of HIP keeps the
 * tail of its callback data, and in which word a library keeps its tracer's callback.
 *
 * A wrong guess would corrupt the job, so each trial is made in a throwaway process: a shell with
 * this library preloaded, whose constructor never returns. It is started from the job and not from
 * the tracer, which may be root and must not run a library that the job chose. */
#include "shim.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define FIRST_OFFSET 16
#define LAST_OFFSET 8192
#define SPARE_STACK 65536
#define TAIL_TIMEOUT_S 20
#define WORD_TIMEOUT_S 5 /* the job waits for this one */
#define ANSWER_FD 3
#define CLOSE_RANGE 436

/* ---- in the throwaway process ---- */

static sigjmp_buf after_fault;
static volatile uintptr_t tail;
static volatile bool exit_was_called;

static void on_fault(int number, siginfo_t *info, void *context) {
    (void)number, (void)context;
    tail = (uintptr_t)info->si_addr - offsetof(struct hip_tail, on_entry);
    siglongjmp(after_fault, 1);
}

/* HIP will call one of these words, and the address of the fault says which. */
static int number_every_word(uint32_t domain, uint32_t operation, char *data) {
    (void)operation;
    if (domain != HIP_API_DOMAIN) return -1;
    for (uintptr_t at = FIRST_OFFSET; at < LAST_OFFSET; at += 8) *(uintptr_t *)(data + at) = at;
    return 0;
}

static void note_exit(uint32_t operation, char *data) {
    (void)operation;
    const struct hip_tail *found = (struct hip_tail *)(data + tail);
    exit_was_called = found->ours[0] == 1 && found->ours[1] == 2;
}

static int use_tail(uint32_t domain, uint32_t operation, char *data) {
    (void)operation;
    if (domain != HIP_API_DOMAIN) return -1;
    *(struct hip_tail *)(data + tail) = (struct hip_tail){{1, 2}, NULL, note_exit};
    return 0;
}

__attribute__((noinline)) static void call_with_room(int (*get_version)(int *)) {
    static int version;
    volatile char spare[SPARE_STACK];
    spare[0] = 0;
    get_version(&version);
    (void)spare[0];
}

static size_t try_tail(void *library) {
    callback_setter set_callback = dlsym(library, "hipRegisterTracerCallback");
    int (*get_version)(int *) = dlsym(library, "hipRuntimeGetVersion");
    if (!set_callback || !get_version) _exit(1);
    call_with_room(get_version); /* HIP starts up undisturbed */

    static volatile int faults;
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO}, NULL);
    if (!sigsetjmp(after_fault, 1)) {
        set_callback(number_every_word);
        call_with_room(get_version);
        _exit(1);
    }
    if (faults++ || tail < FIRST_OFFSET || tail > LAST_OFFSET - sizeof(struct hip_tail)) _exit(1);
    set_callback(use_tail);
    call_with_room(get_version);
    return exit_was_called ? tail : 0;
}

struct word_search {
    uintptr_t setter;
    tracer_callback wanted, *found;
    unsigned matches;
};

static int search_library(struct dl_phdr_info *library, size_t size, void *data) {
    (void)size;
    struct word_search *search = data;
    const ElfW(Phdr) *first = library->dlpi_phdr, *end = first + library->dlpi_phnum;
    bool has_setter = false;
    for (const ElfW(Phdr) *part = first; part < end; part++)
        if (part->p_type == PT_LOAD)
            has_setter |= is_within(search->setter, library->dlpi_addr + part->p_vaddr, part->p_memsz);
    for (const ElfW(Phdr) *part = first; has_setter && part < end; part++) {
        if (part->p_type != PT_LOAD || !(part->p_flags & PF_W)) continue;
        uintptr_t start = library->dlpi_addr + part->p_vaddr;
        tracer_callback *word = (tracer_callback *)((start + 7) & ~(uintptr_t)7);
        for (; (uintptr_t)(word + 1) <= start + part->p_memsz; word++) {
            if (*word != search->wanted) continue;
            search->found = word;
            search->matches++;
        }
    }
    return has_setter;
}

/* Exactly one word of the library must take each value that the setter is given. */
static size_t try_word(callback_setter set) {
    struct word_search search = {.setter = (uintptr_t)set, .wanted = number_every_word};
    if (!set) return 0;
    set(search.wanted);
    dl_iterate_phdr(search_library, &search);
    if (search.matches != 1) return 0;
    set(use_tail);
    if (LOAD(search.found) != use_tail) return 0;
    set(NULL);
    return LOAD(search.found) ? 0 : (uintptr_t)search.found - search.setter;
}

__attribute__((constructor)) static void run_experiment(void) {
    const char *path = secure_getenv(SETTING("TRY_LIBRARY"));
    const char *setter = secure_getenv(SETTING("TRY_SETTER"));
    if (!path || !setter) return;
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    signal(SIGALRM, SIG_DFL);
    alarm(*setter ? WORD_TIMEOUT_S : TAIL_TIMEOUT_S);
    void *library = dlopen(path, RTLD_LAZY);
    if (!library) _exit(1);
    size_t answer = *setter ? try_word(dlsym(library, setter)) : try_tail(library);
    _exit(write(ANSWER_FD, &answer, sizeof answer) < 0);
}

/* ---- in the job ---- */

struct trial {
    const char *shim;
    char *environment[6];
    size_t answer;
};

/* Runs in a process that shares our memory and sends no SIGCHLD, so the job sees no child. */
static int run_trial(void *data) {
    struct trial *trial = data;
    if (syscall(CLOSE_RANGE, 0, ~0u, 0))
        for (int fd = 0; fd < 4096; fd++) close(fd);
    for (int fd = 0; fd <= ANSWER_FD; fd++)
        if (open("/dev/null", O_RDWR) != fd) return 1;
    int answers[2];
    pid_t child;
    if (open(trial->shim, O_RDONLY) != ANSWER_FD + 1 || pipe2(answers, O_CLOEXEC) ||
        dup2(answers[1], ANSWER_FD) < 0 ||
        posix_spawn(&child, "/bin/sh", NULL, NULL, (char *[]){"sh", "-c", "", NULL}, trial->environment))
        return 1;
    close(answers[1]);
    close(ANSWER_FD);
    if (read(answers[0], &trial->answer, sizeof trial->answer) != sizeof trial->answer) trial->answer = 0;
    waitpid(child, NULL, 0);
    return 0;
}

static char *variable(const char *name, const char *value) {
    char *text;
    return asprintf(&text, "%s=%s", name, value ? value : "") < 0 ? NULL : text;
}

/* With no setter, the question is where HIP's tail is. */
static size_t ask(const char *library, const char *setter) {
    Dl_info self;
    char *stack = malloc(SPARE_STACK);
    char *what = variable(SETTING("TRY_LIBRARY"), library);
    char *which = variable(SETTING("TRY_SETTER"), setter);
    char *where = variable("LD_LIBRARY_PATH", getenv("LD_LIBRARY_PATH"));
    /* By descriptor, because LD_PRELOAD cannot hold a path with a space or a colon. */
    struct trial trial = {
        .environment = {what, which, where, "LD_PRELOAD=/proc/self/fd/4", "HIP_VISIBLE_DEVICES=-1"}};
    if (stack && what && which && where && dladdr(&after_fault, &self)) {
        trial.shim = self.dli_fname;
        sigset_t all, before; /* the helper must run none of the job's handlers */
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        pid_t helper = clone(run_trial, stack + SPARE_STACK, CLONE_VM | CLONE_VFORK, &trial);
        if (helper > 0) waitpid(helper, NULL, __WCLONE);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
    }
    free(stack);
    free(what);
    free(which);
    free(where);
    return trial.answer;
}

size_t trial_find_hip_tail(const char *library) { return ask(library, NULL); }
ptrdiff_t trial_find_word(const char *library, const char *setter) { return ask(library, setter); }
