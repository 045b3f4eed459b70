// Holds a thread on its way back to user space, by work that the kernel has it do first.
#pragma once

#include "hold.h"

#define TURN_NS 200000
#define NEXT_TURN (1ULL << 32)

// The kernel knows this struct by its name.
struct bpf_task_work {
	u64 opaque;
} __attribute__((aligned(8)));

struct hold_work {
	struct bpf_task_work work;
	struct held held;
};

// The key has a thread in its lower half, and the number of the turn in its upper half.
MAP(hold_works, HASH, u64, struct hold_work, 4096);

// The loader puts the kernel's `bpf_task_work_schedule_resume` in the place of this number.
static long (*schedule_work)(struct task_struct *task, struct bpf_task_work *work, void *map, void *callback,
			     void *unused) = (void *)SCHEDULE_WORK_CALL;

static int wait_a_turn(void *map, u64 *key, struct hold_work *work);

INLINE int schedule_turn(u64 key, struct held *held)
{
	struct hold_work fresh = { .held = *held };
	map_update(&hold_works, &key, &fresh, 0);
	struct hold_work *work = map_lookup(&hold_works, &key);
	if (work && !schedule_work(current_task(), &work->work, &hold_works, wait_a_turn, 0))
		return 1;
	map_delete(&hold_works, &key);
	count_loss(LOST_EVENTS);
	return 0;
}

static long is_past(u32 index, u64 *time_ns)
{
	return monotonic_ns() > *time_ns;
}

// Waits in short turns, because between two pieces of task work the kernel yields the CPU with no
// lock taken. `spin_once` yields with the memory map locked. Placing a probe locks the map of every
// process that has the file, and so would wait until each such thread had had a CPU again.
static int wait_a_turn(void *map, u64 *key, struct hold_work *work)
{
	u64 own = *key, end_ns = monotonic_ns() + TURN_NS;
	struct held held = work->held;
	// A task that is killed does its work as it exits.
	if (current_task()->flags & PF_EXITING || hold_is_over(&held) || !schedule_turn(own + NEXT_TURN, &held))
		end_hold(&held);
	else
		// An interrupt adds the next turn to the task's work, and has to come before this one ends.
		repeat(MOST_REPEATS, is_past, &end_ns, 0);
	map_delete(&hold_works, &own);
	return 0;
}

INLINE void hold_in_turns(u32 account, u32 parent_pid)
{
	struct held held;
	if (begin_hold(&held, account, parent_pid) && !schedule_turn((u32)current_task()->pid, &held))
		end_hold(&held);
}
