// Holds a forked child, or a new program, before its first instruction.
//
// A probe that is for one process does not report its children, so theirs must be placed first.
// The tracepoints of fork and exec may not wait. They mark the task, and it is held on its way out
// of that system call, on a kernel that lets programs sleep there.
#pragma once

#include "turns.h"

struct newborn {
	u32 account, parent_pid;
};

// By thread.
MAP(newborns, HASH, u32, struct newborn, 4096);

INLINE void mark_newborn(struct task_struct *task, u32 watch, u32 parent_pid)
{
	u32 tid = task->pid;
	struct newborn newborn = { watch >> WATCH_ACCOUNT_SHIFT, parent_pid };
	if (watch & WATCH_STARTS && map_update(&newborns, &tid, &newborn, 0))
		count_loss(LOST_EVENTS);
}

INLINE void unmark_newborn(struct task_struct *task)
{
	u32 tid = task->pid;
	if (map_lookup(&newborns, &tid))
		map_delete(&newborns, &tid);
}

// The kernel skips a program that is running on that CPU already. So this does not wait itself,
// but leaves the wait as work for the task to do before it returns to user space.
SEC("tp_btf/sys_exit")
int hold_start(u64 *ctx)
{
	// An exec gives 0, and so does a fork to the child.
	if (ctx[1])
		return 0;
	struct task_struct *task = current_task();
	u32 tid = task->pid;
	struct newborn *newborn = map_lookup(&newborns, &tid);
	if (!newborn)
		return 0;
	hold_in_turns(newborn->account, newborn->parent_pid);
	map_delete(&newborns, &tid);
	return 0;
}
