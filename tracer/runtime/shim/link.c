/* Handing the trace buffer and the driver's event descriptors to the tracer.
 * Nothing is ever read back, so a stopped or dead tracer cannot hold the job up.
 * tracer/runtime/link.py is the other end. */
#include "shim.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define MAX_MASKS 16
#define MAX_DESCRIPTION 4096
#define MAX_ENTRIES (1u << 24)
#define KFD_SMI_EVENTS _IOWR('K', 0x1f, uint32_t[2])

struct ring ring;
struct state state;
static int channel = -1;
static ino_t channel_inode;

enum { GIVE_BUFFER = 1, GIVE_EVENTS, GIVE_NO_MORE, GIVE_DESCRIPTION };
struct parcel {
    char secret[32];
    uint32_t kind, gpu_id, error;
};

void notice(const char *format, ...) {
    char text[500];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (LOAD(&state.linked)) ring_log(&ring, LOG_NOTICE, NULL, 0, text);
}

void report_unseen(int type) {
    if (!LOAD(&state.linked)) return;
    if (!ring_log(&ring, LOG_UNSEEN, (uint64_t[]){now_ns(), type}, 2, NULL)) ring_lose(&ring, type);
}

/* With no tracer to tell, the job's stderr is all there is. It may be full, or a closed pipe. */
static void say_untraced(const char *why) {
    /* Without a buffer we were loaded by default and not on request, and then we keep quiet. */
    if (!secure_getenv(SETTING("ENTRIES"))) return;
    char line[200];
    int size = snprintf(line, sizeof line, "kfd-tracer: %s, so process %d runs on untraced\n", why,
                        (int)getpid());
    struct pollfd output = {.fd = STDERR_FILENO, .events = POLLOUT};
    if (poll(&output, 1, 0) != 1 || output.revents != POLLOUT) return;
    sigset_t broken, before;
    sigemptyset(&broken);
    sigaddset(&broken, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken, &before);
    if (write(STDERR_FILENO, line, size) < 0 && errno == EPIPE)
        sigtimedwait(&broken, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static bool give(const struct parcel *parcel, const int *fds, size_t count) {
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(MAX_MASKS * sizeof(int))];
    } control = {.bytes = {0}};
    struct iovec body = {(void *)parcel, sizeof *parcel};
    struct msghdr message = {.msg_iov = &body, .msg_iovlen = 1};
    if (count) {
        message.msg_control = &control;
        message.msg_controllen = CMSG_SPACE(count * sizeof(int));
        control.header.cmsg_len = CMSG_LEN(count * sizeof(int));
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(&control.header), fds, count * sizeof(int));
    }
    return sendmsg(channel, &message, MSG_DONTWAIT | MSG_NOSIGNAL) == sizeof *parcel;
}

/* Gives -1 and errno on failure. The seals promise the tracer that reading cannot fault. */
static int make_buffer(uint32_t count) {
    size_t size = ring_bytes(count);
    struct rlimit limit;
    if (!getrlimit(RLIMIT_FSIZE, &limit) && limit.rlim_cur < size) { /* else SIGXFSZ would come */
        errno = EFBIG;
        return -1;
    }
    int fd = memfd_create("kfd-tracer", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0) return -1;
    void *memory = MAP_FAILED;
    if (!ftruncate(fd, size) && !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL))
        memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED) {
        int error = errno;
        close(fd);
        errno = error;
        return -1;
    }
    madvise(memory, size, MADV_DONTDUMP);
    ring_init(&ring, memory, count);
    return fd;
}

static bool give_buffer(struct parcel parcel) {
    const char *setting = secure_getenv(SETTING("ENTRIES"));
    unsigned long count = setting ? strtoul(setting, NULL, 10) : 0;
    if (!count || count % RING_RUN || count > MAX_ENTRIES) return true;
    int fd = make_buffer(count);
    parcel.kind = GIVE_BUFFER;
    parcel.error = fd < 0 ? errno : 0;
    bool given = give(&parcel, &fd, fd >= 0);
    if (fd >= 0) close(fd);
    STORE(&state.linked, given && fd >= 0);
    return given;
}

static bool give_events_of(struct parcel parcel, int device, const char *masks) {
    int fds[MAX_MASKS];
    size_t count = 0;
    for (char *end; !parcel.error && count < MAX_MASKS; masks = end) {
        uint64_t mask = strtoull(masks, &end, 10);
        uint32_t request[2] = {parcel.gpu_id, 0};
        if (end == masks) break;
        if (ioctl(device, KFD_SMI_EVENTS, request)) {
            parcel.error = errno;
            break;
        }
        fcntl(fds[count] = request[1], F_SETFD, FD_CLOEXEC);
        /* Set here, because events before the tracer got to it would be dropped unseen. */
        if (write(fds[count++], &mask, sizeof mask) < 0) parcel.error = errno;
    }
    bool given = give(&parcel, fds, parcel.error ? 0 : count);
    while (count) close(fds[--count]);
    return given;
}

/* The driver gives an unprivileged descriptor only its opener's events, so we must be that. */
static bool give_events(struct parcel parcel) {
    const char *ids = secure_getenv(SETTING("GPUS")), *masks = secure_getenv(SETTING("MASKS"));
    if (!ids || !masks) return true;
    int device = open("/dev/kfd", O_RDWR | O_CLOEXEC);
    parcel.kind = GIVE_EVENTS;
    parcel.error = device < 0 ? errno : 0;
    bool given = true;
    for (char *end; given && (parcel.gpu_id = strtoul(ids, &end, 10)); ids = end)
        given = give_events_of(parcel, device, masks);
    if (device >= 0) close(device);
    return given;
}

struct description {
    struct parcel parcel;
    char text[MAX_DESCRIPTION]; /* NAME=value, each ending in a NUL */
    size_t size;
};

static void describe(struct description *description, const char *name, const char *value) {
    if (!value) return;
    size_t room = sizeof description->text - description->size;
    size_t size = snprintf(description->text + description->size, room, "%s=%.255s", name, value);
    if (size < room) description->size += size + 1;
}

/* What the tracer cannot read from outside: /proc has neither a variable that was set after the
 * process began, nor anything about a process that has already ended. */
static bool give_description(struct parcel parcel) {
    struct description description = {.parcel = parcel};
    description.parcel.kind = GIVE_DESCRIPTION;
    char text[PATH_MAX] = "";
    int fd = open("/proc/self/comm", O_RDONLY | O_CLOEXEC);
    ssize_t size = fd < 0 ? 0 : read(fd, text, 64);
    if (fd >= 0) close(fd);
    text[size > 0 ? size - 1 : 0] = 0; /* it ends in a newline */
    describe(&description, ".name", text);
    real_path_of_loaded("libhsa-runtime64", text);
    describe(&description, ".hsa", basename(text));
    real_path_of_loaded("libamdhip64", text);
    describe(&description, ".hip", basename(text));

    const char *wanted = secure_getenv(SETTING("VARIABLES"));
    snprintf(text, sizeof text, "%s", wanted ? wanted : "");
    for (char *rest, *name = strtok_r(text, " ", &rest); name; name = strtok_r(NULL, " ", &rest))
        describe(&description, name, getenv(name));
    return send(channel, &description, sizeof parcel + description.size, MSG_DONTWAIT | MSG_NOSIGNAL) > 0;
}

/* The job may have closed our descriptor, and the number may now be one of its own. */
static bool channel_is_ours(void) {
    struct stat status;
    return channel >= 0 && !fstat(channel, &status) && S_ISSOCK(status.st_mode) &&
           status.st_ino == channel_inode;
}

void link_forget(void) {
    STORE(&state.linked, false);
    if (channel_is_ours()) close(channel);
    channel = -1;
}

void link_open(void) {
    const char *name = secure_getenv(SETTING("SOCKET")), *secret = secure_getenv(SETTING("SECRET"));
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    struct parcel parcel = {.kind = GIVE_NO_MORE};
    if (!name || !secret || strlen(name) >= sizeof address.sun_path - 1) return;
    if (strlen(secret) != sizeof parcel.secret) return;
    memcpy(address.sun_path + 1, name, strlen(name)); /* an abstract name: no file to leave behind */
    memcpy(parcel.secret, secret, sizeof parcel.secret);

    struct stat status;
    channel = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (channel >= 0 && !fstat(channel, &status)) channel_inode = status.st_ino;
    socklen_t size = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name);
    bool given = channel >= 0 && !connect(channel, (struct sockaddr *)&address, size) &&
                 give_buffer(parcel) && give_events(parcel) && give_description(parcel) &&
                 give(&parcel, NULL, 0);
    if (!given) say_untraced("the tracer has ended or cannot be reached");
    if (!given || !state.linked) link_forget();
}

void link_check(void) {
    struct pollfd tracer = {.fd = channel};
    if (!LOAD(&state.linked) || poll(&tracer, 1, 0) != 1 || !channel_is_ours()) return;
    if (!LOAD(&ring.header->stopped)) say_untraced("the tracer is gone or has refused us");
    link_forget();
}
