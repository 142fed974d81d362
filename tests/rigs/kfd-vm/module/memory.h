/* What queues.c, ranges.c and vram.c share: a process that has given memory to the "GPU". */
#pragma once

#include <linux/fs.h>
#include <linux/workqueue.h>
#include "shim.h"

/*
 * Marks a function that has the name, the calling context and the leading arguments of one in
 * the driver, so that a kprobe finds it the same way. The compiler must not inline or clone it.
 */
#define PROBED __attribute__((noipa))

/* Host memory of one kind. The driver stops and restarts the queues for each kind separately. */
struct pool {
	struct client *client;
	u32 trigger;
	struct mutex ranges_lock; /* held while faulting pages in, so never taken by a notifier */
	struct list_head ranges;
	struct mutex lock; /* taken by notifiers, so never held while allocating */
	unsigned int invalidations; /* since the queues last ran */
	struct delayed_work restore;
};

/* One open /dev/kfd-memory. */
struct client {
	struct list_head link;
	struct mm_struct *mm;
	pid_t pid;
	struct process *counters;
	bool xnack;
	bool is_drm; /* closing a copy of the descriptor waits on the fence */
	struct pool userptr, svm;
	struct dma_fence *fence; /* while it holds VRAM */
	struct delayed_work vram_evict, vram_restore;
};

/* Changing the list takes this lock and a spinlock; either one is enough to read it. */
extern struct mutex clients_lock;
extern struct list_head clients;

struct client *find_client(struct mm_struct *mm);
int kgd2kfd_quiesce_mm(struct mm_struct *mm, u32 trigger);
int kfd_process_evict_queues(struct client *client, u32 trigger);
int kfd_process_restore_queues(struct client *client);

void start_pools(struct client *client);
void stop_pools(struct client *client);
int watch_range(struct pool *pool, unsigned long start, unsigned long size, bool holds_queue);
int forget_range(struct pool *pool, unsigned long start);

void start_vram(struct client *client);
void stop_vram(struct client *client);
int take_vram(struct client *client);
int amdgpu_flush(struct file *file, fl_owner_t owner);
