/* Finds where an unknown version of HIP keeps the tail of its callback data.
 *
 * A wrong guess corrupts the caller's stack, so the trial is made in a throwaway process: a shell
 * with this library preloaded, whose constructor never returns. It is started from the job and not
 * from the tracer, which may be root and must not run a library that the job chose. */
#include "shim.h"

#include <dlfcn.h>
#include <fcntl.h>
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
#define TIMEOUT_S 20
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

__attribute__((constructor)) static void try_layout(void) {
    const char *path = secure_getenv(SETTING("TRY_HIP"));
    if (!path) return;
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    signal(SIGALRM, SIG_DFL);
    alarm(TIMEOUT_S);
    void *library = dlopen(path, RTLD_LAZY);
    void (*set_callback)(hip_callback) = library ? dlsym(library, "hipRegisterTracerCallback") : NULL;
    int (*get_version)(int *) = library ? dlsym(library, "hipRuntimeGetVersion") : NULL;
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
    size_t answer = exit_was_called ? tail : 0;
    _exit(write(ANSWER_FD, &answer, sizeof answer) < 0);
}

/* ---- in the job ---- */

struct trial {
    const char *shim;
    char *environment[5];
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

size_t hip_measure_tail(const char *library) {
    Dl_info self;
    const char *folders = getenv("LD_LIBRARY_PATH");
    char *stack = malloc(SPARE_STACK), *what = NULL, *where = NULL;
    if (asprintf(&what, SETTING("TRY_HIP") "=%s", library) < 0) what = NULL;
    if (asprintf(&where, "LD_LIBRARY_PATH=%s", folders ? folders : "") < 0) where = NULL;
    /* By descriptor, because LD_PRELOAD cannot hold a path with a space or a colon. */
    struct trial trial = {
        .environment = {what, where, "LD_PRELOAD=/proc/self/fd/4", "HIP_VISIBLE_DEVICES=-1"}};
    if (stack && what && where && dladdr(&after_fault, &self)) {
        trial.shim = self.dli_fname;
        pid_t helper = clone(run_trial, stack + SPARE_STACK, CLONE_VM | CLONE_VFORK, &trial);
        if (helper > 0) waitpid(helper, NULL, __WCLONE);
    }
    free(stack);
    free(what);
    free(where);
    return trial.answer;
}
