/* /dev/kfd and its topology, made out of the folder $KFD_STANDIN. See README.md. */
#undef _FORTIFY_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SYSFS "/sys/class/kfd/kfd"
#define GET_VERSION 0x80084B01u
#define SMI_EVENTS 0xC0084B1Fu

static const char *root;
static int has_faults;

__attribute__((constructor)) static void start(void)
{
    root = strdup(getenv("KFD_STANDIN"));
    has_faults = !!getenv("KFD_STANDIN_FAULTS");
}

static int raw_open(const char *path, int flags, int mode)
{
    return (int)syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

/* The number in a file of the folder, or 0. */
static int setting(const char *name)
{
    char path[PATH_MAX], text[16] = "";
    snprintf(path, sizeof path, "%s/%s", root, name);
    int fd = raw_open(path, O_RDONLY, 0);
    if (fd >= 0) {
        syscall(SYS_read, fd, text, sizeof text - 1);
        close(fd);
    }
    return atoi(text);
}

static int fail_if(const char *name)
{
    int error = setting(name);
    if (error)
        errno = error;
    return error;
}

static const char *moved(const char *path, char *buffer)
{
    if (root && !strcmp(path, "/dev/kfd"))
        snprintf(buffer, PATH_MAX, "%s/version", root);
    else if (root && !strncmp(path, SYSFS, strlen(SYSFS)))
        snprintf(buffer, PATH_MAX, "%s/sysfs%s", root, path + strlen(SYSFS));
    else
        return path;
    return buffer;
}

int open(const char *path, int flags, ...)
{
    char buffer[PATH_MAX];
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    if (!strcmp(path, "/dev/kfd") && fail_if("refuse"))
        return -1;
    return raw_open(moved(path, buffer), flags, mode);
}
int open64(const char *, int, ...) __attribute__((alias("open")));

DIR *opendir(const char *path)
{
    char buffer[PATH_MAX];
    DIR *(*real)(const char *) = dlsym(RTLD_NEXT, "opendir");
    return real(moved(path, buffer));
}

int ioctl(int fd, unsigned long request, uint32_t *words)
{
    static int serial;
    char path[PATH_MAX];
    if ((uint32_t)request == GET_VERSION) {
        words[0] = 1;
        words[1] = (uint32_t)setting("version");
        return 0;
    }
    if ((uint32_t)request != SMI_EVENTS)
        return (int)syscall(SYS_ioctl, fd, request, words);
    snprintf(path, sizeof path, "refuse-%u", words[0]);
    if (fail_if(path))
        return -1;
    snprintf(path, sizeof path, "%s/events/%u-%d-%d", root, words[0], getpid(), serial++);
    int events = mkfifo(path, 0666) ? -1 : raw_open(path, O_RDWR | O_NONBLOCK, 0);
    words[1] = (uint32_t)events;
    return events < 0 ? -1 : 0;
}

/* Whether this is an event descriptor, and then its path. */
static int is_events(int fd, char *path)
{
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    ssize_t length = root ? readlink(link, path, PATH_MAX - 8) : -1;
    path[length < 0 ? 0 : length] = 0;
    return length > 0 && !strncmp(path, root, strlen(root)) &&
           !strncmp(path + strlen(root), "/events/", 8);
}

ssize_t write(int fd, const void *data, size_t size)
{
    char path[PATH_MAX];
    if (size != 8 || !is_events(fd, path))
        return syscall(SYS_write, fd, data, size);
    int mask = raw_open(strcat(path, ".mask"), O_WRONLY | O_CREAT, 0666);
    ssize_t written = mask < 0 ? -1 : syscall(SYS_write, mask, data, size);
    if (mask >= 0)
        close(mask);
    return written;
}

ssize_t read(int fd, void *data, size_t size)
{
    char path[PATH_MAX];
    if (has_faults && is_events(fd, path) && fail_if("fail"))
        return -1;
    return syscall(SYS_read, fd, data, size);
}
