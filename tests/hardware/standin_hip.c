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

int hipMemcpy(void)
{
	int failed = inject("evict trigger=1\nevict trigger=1 gpu=1\n", NULL, 0);

	usleep(100000);
	return failed || inject("restore\nrestore gpu=1\n", NULL, 0);
}

int hipMemPrefetchAsync(void) { return 0; }
int hipDeviceSynchronize(void) { return 0; }
int hipHostRegister(void) { return 0; }
int hipHostUnregister(void) { return 0; }
