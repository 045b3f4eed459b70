// Which processes are watched, and how records about them are sent.
#pragma once

#include "records.h"

// The inode of the loader's PID namespace, or 0 for the initial one.
volatile const u32 pid_namespace = 0;
#define NAMESPACE_LEVELS 8

MAP(targets, HASH, u32, u32, 32768);
MAP(losses, ARRAY, u32, u64, LOSS_KINDS);
// Holds that began up to this time may end.
MAP(released, ARRAY, u32, u64, 1);
// The return addresses that the loader has been told of.
MAP(callers_known, LRU_HASH, u64, u8, 4096);
// Stacks, switches and calls are many and can wait. The rest must not be crowded out, or be late.
RING(stacks);
RING(events);

INLINE struct upid *id_at(struct pid *pid, u32 level)
{
	return (void *)&pid->numbers[0] + level * __builtin_preserve_type_info(*(struct upid *)0, 1);
}

INLINE u32 number_at(struct pid *pid, u32 level)
{
	u32 number = 0;
	read_kernel(&number, sizeof number, &id_at(pid, level)->nr);
	return number;
}

// The number that the loader sees, or 0 for a task outside its namespace.
GLOBAL u32 number_in_namespace(u64 address)
{
	struct pid *pid = (void *)address;
	u32 deepest = 0;
	read_kernel(&deepest, sizeof deepest, &pid->level);
	for (u32 level = 1; level <= NAMESPACE_LEVELS && level <= deepest; level++) {
		struct pid_namespace *namespace = 0;
		u32 inode = 0;
		read_kernel(&namespace, sizeof namespace, &id_at(pid, level)->ns);
		read_kernel(&inode, sizeof inode, &namespace->ns.inum);
		if (inode == pid_namespace)
			return number_at(pid, level);
	}
	return 0;
}

INLINE u32 tid_of(struct task_struct *task)
{
	u64 pid = 0;
	if (!pid_namespace)
		return task->pid;
	read_kernel(&pid, sizeof pid, &task->thread_pid);
	return number_in_namespace(pid);
}

INLINE u32 pid_of(struct task_struct *task)
{
	return pid_namespace ? tid_of(task->group_leader) : task->tgid;
}

INLINE u32 inner_tid_of(struct task_struct *task)
{
	struct pid *pid = 0;
	u32 level = 0;
	read_kernel(&pid, sizeof pid, &task->thread_pid);
	read_kernel(&level, sizeof level, &pid->level);
	return number_at(pid, level);
}

// Fills `header` if the task's process is a target, watched in all the given ways.
INLINE int begin(struct header *header, struct task_struct *task, enum kind kind, u32 ways)
{
	u32 pid = pid_of(task);
	u32 *watch = map_lookup(&targets, &pid);
	if (!watch || (*watch & ways) != ways)
		return 0;
	*header = (struct header){ monotonic_ns(), kind, 0, pid, tid_of(task) };
	return 1;
}

INLINE void identify(struct identity *identity, struct task_struct *task)
{
	identity->inner_pid = inner_tid_of(task->group_leader);
	identity->inner_tid = inner_tid_of(task);
	read_kernel(identity->name, sizeof identity->name, task->comm);
}

INLINE void count_loss(u32 kind)
{
	u64 *count = map_lookup(&losses, &kind);
	if (count)
		__sync_fetch_and_add(count, 1);
}

INLINE long send_to_stacks(void *record, u64 size)
{
	// The loader polls this ring, so wake it only when the ring is filling up.
	int filling = ring_query(&stacks, RING_USED) > ring_query(&stacks, RING_SIZE) / 8;
	return ring_output(&stacks, record, size, filling ? RING_FORCE_WAKEUP : RING_NO_WAKEUP);
}

INLINE void send_event(void *record, u64 size)
{
	if (ring_output(&events, record, size, 0))
		count_loss(LOST_EVENTS);
}
