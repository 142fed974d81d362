/*
 * VRAM that holds one process at a time. Taking it evicts the others in the driver's three steps,
 * each in another task: the taker moves a buffer, the GPU's scheduler waits on the victim's
 * eviction fence, and a worker stops the victim's queues.
 */
#include <linux/dma-fence.h>
#include "memory.h"

#define RESTORE_DELAY msecs_to_jiffies(100)

struct eviction_fence {
	struct dma_fence base; /* first, because the kernel frees it */
	struct mm_struct *mm;
	spinlock_t lock;
	char owner[TASK_COMM_LEN];
};

struct move {
	struct work_struct work;
	struct dma_fence *fence;
};

static PROBED void restore_process_worker(struct work_struct *work)
{
	kfd_process_restore_queues(container_of(work, struct client, vram_restore.work));
}

static PROBED void evict_process_worker(struct work_struct *work)
{
	struct client *client = container_of(work, struct client, vram_evict.work);

	kfd_process_evict_queues(client, KFD_QUEUE_EVICTION_TRIGGER_TTM);
	dma_fence_signal(client->fence);
	if (!schedule_delayed_work(&client->vram_restore, RESTORE_DELAY))
		kfd_process_restore_queues(client); /* the pending restore is for an earlier eviction */
}

static PROBED int kgd2kfd_schedule_evict_and_restore_process(struct mm_struct *mm,
							     struct dma_fence *fence)
{
	schedule_delayed_work(&find_client(mm)->vram_evict, 0);
	return 0;
}

static PROBED bool amdkfd_fence_enable_signaling(struct dma_fence *fence)
{
	struct mm_struct *mm = container_of(fence, struct eviction_fence, base)->mm;

	return !kgd2kfd_schedule_evict_and_restore_process(mm, fence);
}

static const char *driver_name(struct dma_fence *fence)
{
	return "amdgpu_amdkfd_fence";
}

static const char *timeline_name(struct dma_fence *fence)
{
	return container_of(fence, struct eviction_fence, base)->owner;
}

static const struct dma_fence_ops fence_operations = {
	.get_driver_name = driver_name,
	.get_timeline_name = timeline_name,
	.enable_signaling = amdkfd_fence_enable_signaling,
};

static void schedule_move(struct work_struct *work)
{
	dma_fence_enable_sw_signaling(container_of(work, struct move, work)->fence);
}

static PROBED int amdgpu_bo_move(struct client *victim, bool evict)
{
	struct move move = { .fence = victim->fence };

	INIT_WORK_ONSTACK(&move.work, schedule_move);
	schedule_work(&move.work);
	flush_work(&move.work);
	destroy_work_on_stack(&move.work);
	flush_delayed_work(&victim->vram_evict);
	dma_fence_put(victim->fence);
	victim->fence = NULL;
	return 0;
}

/* A child that closes an inherited DRM descriptor waits on its parent's eviction fence. */
PROBED int amdgpu_flush(struct file *file, fl_owner_t owner)
{
	struct client *client = file->private_data;

	if (!client->is_drm || client->pid == current->tgid)
		return 0;
	mutex_lock(&clients_lock);
	if (client->fence) {
		dma_fence_wait(client->fence, false);
		flush_delayed_work(&client->vram_evict);
		dma_fence_put(client->fence);
		client->fence = NULL;
	}
	mutex_unlock(&clients_lock);
	return 0;
}

int take_vram(struct client *client)
{
	struct eviction_fence *fence = kzalloc(sizeof(*fence), GFP_KERNEL);
	struct client *other;

	if (!fence)
		return -ENOMEM;
	fence->mm = client->mm;
	get_task_comm(fence->owner, current);
	spin_lock_init(&fence->lock);
	dma_fence_init(&fence->base, &fence_operations, &fence->lock, dma_fence_context_alloc(1), 1);
	mutex_lock(&clients_lock);
	list_for_each_entry(other, &clients, link)
		if (other != client && other->fence)
			amdgpu_bo_move(other, true);
	dma_fence_put(client->fence);
	client->fence = &fence->base;
	mutex_unlock(&clients_lock);
	return 0;
}

void start_vram(struct client *client)
{
	INIT_DELAYED_WORK(&client->vram_evict, evict_process_worker);
	INIT_DELAYED_WORK(&client->vram_restore, restore_process_worker);
}

/* The client is off the list by now, so no eviction can begin. */
void stop_vram(struct client *client)
{
	cancel_delayed_work_sync(&client->vram_restore);
	dma_fence_put(client->fence);
}
