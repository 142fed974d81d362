/*
 * A job whose queues are stopped for a known reason, for the kfd-vm guest. See README.md.
 *
 *     workload ACTION [OPTION]...
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/mempolicy.h>
#include <signal.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define PAGE 4096UL
#define MIB (1UL << 20)
#define SIZE (8 * MIB) /* of the buffer that the GPU is given */
#define ROUNDS 25
#define CHECK(call) ((long)(call) == -1 ? err(1, "%s", #call) : (void)0)

static char **options, *buffer;
static int device, buffer_fd;
static volatile sig_atomic_t stopping;

static bool has(const char *name)
{
	for (char **option = options; *option; option++)
		if (!strcmp(*option, name))
			return true;
	return false;
}

static void give(void *start, size_t size)
{
	const char *kind = has("queue") ? "queue" : has("svm") || has("xnack") ? "svm" : "userptr";

	CHECK(dprintf(device, "%s %p %zu", kind, start, size));
}

static void forget(void *start)
{
	CHECK(dprintf(device, "forget %p", start));
}

static void rest(void)
{
	usleep(60000);
}

/* Aligned to 2 MiB, and with a gap on each side so that it is a mapping of its own. */
static char *map(size_t size, int flags, int fd)
{
	char *area = mmap(NULL, size + 4 * MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK(area);
	area += 2 * MIB - (size_t)area % (2 * MIB);
	CHECK(mmap(area, size, PROT_READ | PROT_WRITE, MAP_FIXED | flags, fd, 0));
	return area;
}

static char *map_anonymous(size_t size)
{
	return map(size, MAP_PRIVATE | MAP_ANONYMOUS, -1);
}

/* Spreads the buffer over most of the free memory, and leaves holes all around it. */
static void scatter(void)
{
	struct sysinfo info;
	size_t step;
	char *filler;

	sysinfo(&info);
	step = info.freeram * 9 / 10 / (SIZE / PAGE) / (2 * PAGE) * (2 * PAGE);
	filler = map_anonymous(step * (SIZE / PAGE));
	for (size_t page = 0; page < SIZE / PAGE; page++) {
		buffer[page * PAGE] = 1;
		CHECK(madvise(filler + page * step, step, MADV_POPULATE_WRITE));
	}
	for (size_t page = 0; page < SIZE / PAGE; page++)
		CHECK(madvise(filler + page * step, step - 8 * PAGE, MADV_DONTNEED));
}

static void make_buffer(void)
{
	unsigned long nodes = 3;

	if (has("file")) {
		int fd = open("buffer", O_RDWR | O_CREAT | O_TRUNC, 0600);

		CHECK(ftruncate(fd, SIZE));
		buffer = map(SIZE, MAP_SHARED, fd);
	} else if (has("memfd")) {
		CHECK(buffer_fd = memfd_create("weights", MFD_CLOEXEC));
		CHECK(ftruncate(buffer_fd, SIZE));
		buffer = map(SIZE, MAP_SHARED, buffer_fd);
	} else {
		buffer = map_anonymous(SIZE);
	}
	if (has("huge"))
		CHECK(madvise(buffer, SIZE, MADV_HUGEPAGE));
	if (has("nohuge"))
		CHECK(madvise(buffer, SIZE, MADV_NOHUGEPAGE));
	if (has("dontfork"))
		CHECK(madvise(buffer, SIZE, MADV_DONTFORK));
	if (has("thunk")) /* libhsakmt's advice for 2 MiB or more */
		CHECK(madvise(buffer, SIZE, MADV_DONTFORK | MADV_HUGEPAGE));
	if (has("mergeable"))
		CHECK(madvise(buffer, SIZE, MADV_MERGEABLE));
	if (has("mbind"))
		CHECK(syscall(SYS_mbind, buffer, SIZE, MPOL_BIND, &nodes, 3, 0));
	if (has("scatter"))
		scatter();
	if (has("small-first")) /* as when no huge page was free at the first touch */
		CHECK(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0));
	memset(buffer, 1, SIZE);
	CHECK(prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0));
	if (has("small-first")) /* khugepaged learns of a process when it maps or faults */
		*map_anonymous(2 * MIB) = 1;
	if (has("huge-late"))
		CHECK(madvise(buffer, SIZE, MADV_HUGEPAGE));
	if (has("mlock"))
		CHECK(mlock(buffer, SIZE));
	give(buffer, SIZE);
}

static void do_madvise(int round)
{
	CHECK(madvise(buffer, 2 * MIB, MADV_DONTNEED));
	if (has("slow"))
		usleep(300000);
}

static void do_mprotect(int round)
{
	CHECK(mprotect(buffer, SIZE, round % 2 ? PROT_READ | PROT_WRITE : PROT_READ));
}

static void do_munmap(int round)
{
	char *area = map_anonymous(MIB);

	give(area, MIB);
	CHECK(munmap(area, MIB));
	rest();
	forget(area);
}

static void do_mremap(int round)
{
	char *area = map_anonymous(MIB);

	give(area, MIB);
	CHECK(mremap(area, MIB, MIB, MREMAP_MAYMOVE | MREMAP_FIXED, map_anonymous(MIB)));
	rest();
	forget(area);
}

/* Frees memory that the GPU still has: 8 blocks of 100 KiB, or one of 4 MiB or 40 MiB. */
static void do_free(int round)
{
	size_t size = has("40m") ? 40 * MIB : has("4m") ? 4 * MIB : 100 << 10;
	int count = size < MIB ? 8 : 1;
	char *blocks[8], *page;

	for (int i = 0; i < count; i++)
		blocks[i] = malloc(size);
	page = (char *)(((size_t)blocks[count - 1] + size / 2) & -PAGE);
	give(page, PAGE);
	for (int i = 0; i < count; i++)
		free(blocks[i]);
	rest();
	forget(page);
}

static void do_fork(int round)
{
	pid_t child = fork();

	if (!child) {
		rest();
		_exit(0);
	}
	CHECK(waitpid(child, NULL, 0));
}

static void do_spawn(int round)
{
	pid_t child;

	if (posix_spawn(&child, "/bin/true", NULL, NULL, (char *[]){ "true", NULL }, environ))
		errx(1, "posix_spawn failed");
	CHECK(waitpid(child, NULL, 0));
}

static void do_move_pages(int round)
{
	void *page = buffer;
	int node = round % 2, status;

	CHECK(syscall(SYS_move_pages, 0, 1, &page, &node, &status, MPOL_MF_MOVE));
}

/* Another way to the same mechanism as move_pages. */
static void do_mbind(int round)
{
	unsigned long node = 1 << round % 2;

	CHECK(syscall(SYS_mbind, buffer, PAGE, MPOL_BIND, &node, 3, MPOL_MF_MOVE));
}

/* Takes a page out of the buffer's file, which is none of the usual causes. */
static void do_punch(int round)
{
	CHECK(fallocate(buffer_fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, PAGE));
}

/* NUMA balancing scans a task only while it runs. */
static void do_spin(int round)
{
	for (size_t at = 0; at < SIZE; at += PAGE)
		buffer[at]++;
	for (clock_t end = clock() + CLOCKS_PER_SEC / 4; clock() < end;)
		for (volatile int i = 0; i < 100000; i++)
			continue;
}

static void do_take_vram(int round)
{
	CHECK(dprintf(device, "vram"));
	usleep(100000);
}

/* The child closes the descriptor that it inherited, as one started by popen does. */
static void do_close(int round)
{
	CHECK(dprintf(device, "drm"));
	CHECK(dprintf(device, "vram"));
	do_spawn(round);
	usleep(100000);
}

static void do_suspend(int round)
{
	CHECK(dprintf(device, "suspend"));
}

static void stop(int number)
{
	stopping = true;
}

/* Does nothing wrong until SIGTERM, while something else acts. Says "ready" first. */
static void hold(void)
{
	signal(SIGTERM, stop);
	puts("ready");
	fflush(stdout);
	while (!stopping) {
		if (has("vram"))
			CHECK(dprintf(device, "vram"));
		usleep(200000);
	}
}

/* A neighbour with no GPU, which touches this many MiB. */
static int hog(size_t size)
{
	char *area = map_anonymous(size);

	if (has("huge"))
		CHECK(madvise(area, size, MADV_HUGEPAGE));
	CHECK(madvise(area, size, MADV_POPULATE_WRITE));
	return 0;
}

/* A neighbour with no GPU, whose own pages the kernel moves from node to node until it is killed. */
static int churn(void)
{
	char *area = map_anonymous(MIB);

	memset(area, 1, MIB);
	for (unsigned long node = 1;; node ^= 3) {
		CHECK(syscall(SYS_mbind, area, MIB, MPOL_BIND, &node, 3, MPOL_MF_MOVE));
		rest();
	}
}

/* A neighbour with no GPU that computes, in ever new processes so that NUMA balancing scans often. */
static int busy(void)
{
	for (;;) {
		if (!fork()) {
			buffer = map_anonymous(SIZE);
			for (int round = 0; round < 8; round++)
				do_spin(round);
			_exit(0);
		}
		wait(NULL);
	}
}

static const struct {
	const char *name;
	void (*act)(int round);
} actions[] = {
	{ "madvise", do_madvise }, { "mprotect", do_mprotect }, { "munmap", do_munmap },
	{ "mremap", do_mremap }, { "free", do_free }, { "fork", do_fork }, { "spawn", do_spawn },
	{ "move-pages", do_move_pages }, { "spin", do_spin }, { "take-vram", do_take_vram },
	{ "close", do_close }, { "suspend", do_suspend }, { "mbind", do_mbind },
	{ "punch", do_punch }, { "hold", NULL },
};

int main(int count, char **words)
{
	if (count < 2)
		errx(2, "usage: workload ACTION [OPTION]...");
	options = words + 2;
	if (!strcmp(words[1], "hog") && count > 2)
		return hog(atol(words[2]) * MIB);
	if (!strcmp(words[1], "churn"))
		return churn();
	if (!strcmp(words[1], "busy"))
		return busy();
	for (size_t i = 0; i < sizeof(actions) / sizeof(*actions); i++) {
		if (strcmp(words[1], actions[i].name))
			continue;
		CHECK(device = open("/dev/kfd-memory", O_WRONLY | O_CLOEXEC));
		if (has("xnack"))
			CHECK(dprintf(device, "xnack"));
		make_buffer();
		if (!actions[i].act)
			hold();
		for (int round = 0; actions[i].act && round < ROUNDS; round++) {
			actions[i].act(round);
			rest();
		}
		if (!has("abrupt")) /* or else the exit itself is one last eviction */
			close(device);
		return 0;
	}
	errx(2, "no such action: %s", words[1]);
}
