/* Plays libamdhip64 for workload.py in the VM rig: each call injects what a driver might report. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int inject(const char *format, const void *address, size_t size)
{
	int fd = open("/dev/kfd-inject", O_WRONLY);
	unsigned long page = (unsigned long)address / 4096;
	int written = dprintf(fd, format, page, size / 4096, page, size / 4096);

	close(fd);
	return written < 0;
}

int hipRuntimeGetVersion(int *version)
{
	*version = 0;
	return open("/dev/kfd", O_RDWR) < 0;
}

int hipMalloc(void **pointer, size_t size)
{
	return posix_memalign(pointer, 4096, size);
}

int hipMallocManaged(void **pointer, size_t size)
{
	return hipMalloc(pointer, size);
}

int hipMemset(void *pointer, int value, size_t size)
{
	if (atoi(getenv("HSA_XNACK")) && inject("fault_start\nfault_end\n", pointer, size))
		return 1;
	memset(pointer, value, size);
	return inject("migrate_start addr=%lu size=%zu\nmigrate_end addr=%lu size=%zu\n", pointer, size) ||
	       inject("migrate_start from=53912 trigger=2 addr=%lu size=%zu\n"
		      "migrate_end from=53912 trigger=2 addr=%lu size=%zu\n", pointer, size);
}

/* From here on, the workload's own madvise stops its queues, through the kernel's real notifier. */
static int memory = -1;

int hipHostRegister(void *pointer, size_t size)
{
	memory = open("/dev/kfd-memory", O_WRONLY);
	return dprintf(memory, "userptr %lu %zu\n", (unsigned long)pointer, size) < 0;
}

int hipHostUnregister(void)
{
	return close(memory) < 0;
}

/* A real copy would wait for the queues to be restored. The rig counts that time when it ends. */
int hipMemcpy(void)
{
	return usleep(500000) < 0;
}

int hipMemPrefetchAsync(void) { return 0; }
int hipDeviceSynchronize(void) { return 0; }
