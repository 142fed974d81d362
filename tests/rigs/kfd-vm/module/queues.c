/* /dev/kfd-memory: a process gives memory to the "GPU", and its queues stop when that changes. */
#include <linux/delay.h>
#include <linux/fs.h>
#include <linux/sched/mm.h>
#include "memory.h"

DEFINE_MUTEX(clients_lock);
LIST_HEAD(clients);
static DEFINE_SPINLOCK(lookup_lock);

/* The caller keeps the client alive: by being its notifier, or by holding clients_lock. */
struct client *find_client(struct mm_struct *mm)
{
	struct client *client, *found = NULL;

	spin_lock(&lookup_lock);
	list_for_each_entry(client, &clients, link)
		if (client->mm == mm)
			found = client;
	spin_unlock(&lookup_lock);
	return found;
}

PROBED int kfd_process_evict_queues(struct client *client, u32 trigger)
{
	for (int i = 0; i < GPU_COUNT; i++) {
		kfd_smi_event_queue_eviction(&gpus[i], client->pid, trigger);
		count_usage(client->counters, i, EVICTED, 1);
	}
	return 0;
}

PROBED int kfd_process_restore_queues(struct client *client)
{
	for (int i = 0; i < GPU_COUNT; i++) {
		kfd_smi_event_queue_restore(&gpus[i], client->pid);
		count_usage(client->counters, i, RESTORED, 1);
	}
	return 0;
}

PROBED int kgd2kfd_quiesce_mm(struct mm_struct *mm, u32 trigger)
{
	struct client *client = find_client(mm);
	int error = client ? kfd_process_evict_queues(client, trigger) : -ESRCH;

	barrier(); /* no tail call: the driver's frame is on the stack, so ours must be */
	return error;
}

/* As when the machine sleeps for a moment, but only the writer's queues stop. */
static PROBED int kfd_suspend_all_processes(struct client *client)
{
	int error;

	kfd_process_evict_queues(client, KFD_QUEUE_EVICTION_TRIGGER_SUSPEND);
	msleep(100);
	error = kfd_process_restore_queues(client);
	barrier();
	return error;
}

static int memory_open(struct inode *inode, struct file *file)
{
	struct client *client = kzalloc(sizeof(*client), GFP_KERNEL);
	int error = 0;

	if (!client)
		return -ENOMEM;
	client->mm = current->mm;
	client->pid = current->tgid;
	client->counters = find_process(client->pid);
	start_pools(client);
	start_vram(client);
	mutex_lock(&clients_lock);
	if (find_client(client->mm)) {
		kfree(client);
		error = -EBUSY;
	} else {
		mmgrab(client->mm);
		spin_lock(&lookup_lock);
		list_add(&client->link, &clients);
		spin_unlock(&lookup_lock);
		file->private_data = client;
	}
	mutex_unlock(&clients_lock);
	return error;
}

static int memory_release(struct inode *inode, struct file *file)
{
	struct client *client = file->private_data;

	stop_pools(client);
	mutex_lock(&clients_lock);
	spin_lock(&lookup_lock);
	list_del(&client->link);
	spin_unlock(&lookup_lock);
	mutex_unlock(&clients_lock);
	stop_vram(client);
	mmdrop(client->mm);
	kfree(client);
	return 0;
}

static int run_command(struct client *client, const char *line)
{
	unsigned long start, size;
	char word[16];
	int fields = sscanf(line, "%15s %li %li", word, &start, &size);

	if (fields == 3 && !strcmp(word, "userptr"))
		return watch_range(&client->userptr, start, size, false);
	if (fields == 3 && (!strcmp(word, "svm") || !strcmp(word, "queue")))
		return watch_range(&client->svm, start, size, word[0] == 'q');
	if (fields == 2 && !strcmp(word, "forget"))
		return forget_range(&client->userptr, start) ? forget_range(&client->svm, start) : 0;
	if (fields == 1 && !strcmp(word, "vram"))
		return take_vram(client);
	if (fields == 1 && !strcmp(word, "suspend"))
		return kfd_suspend_all_processes(client);
	if (fields == 1 && !strcmp(word, "drm")) {
		client->is_drm = true;
		return 0;
	}
	if (fields == 1 && !strcmp(word, "xnack")) {
		client->xnack = true;
		return 0;
	}
	return -EINVAL;
}

/* One command to a write. As with /dev/kfd, a child cannot use its parent's descriptor. */
static ssize_t memory_write(struct file *file, const char __user *user, size_t size, loff_t *at)
{
	struct client *client = file->private_data;
	char line[80] = {};

	if (client->mm != current->mm)
		return -EBADF;
	if (size >= sizeof(line))
		return -EINVAL;
	if (copy_from_user(line, user, size))
		return -EFAULT;
	return run_command(client, line) ?: size;
}

static const struct file_operations memory_operations = {
	.owner = THIS_MODULE,
	.open = memory_open,
	.flush = amdgpu_flush,
	.release = memory_release,
	.write = memory_write,
};

struct miscdevice memory_device = {
	.name = "kfd-memory",
	.minor = MISC_DYNAMIC_MINOR,
	.mode = 0666,
	.fops = &memory_operations,
};
