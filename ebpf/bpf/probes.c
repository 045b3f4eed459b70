// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The programs that run at uprobes. They use the maps that profd.c has made.
// A tick can interrupt them, so they use no scratch space.

#include "targets.h"

SEC("uprobe")
int probe(u64 *registers)
{
	struct task_struct *task = current_task();
	struct probe_record record = {};
	u64 string = registers[REGISTER_SECOND_ARGUMENT];
	if (!begin(&record.header, task, KIND_PROBE, 0))
		return 0;
	identify(&record.identity, task);
	record.cookie = attach_cookie(registers);
	// Both layouts of `std::string` start with the text's address.
	if (record.cookie & COOKIE_READS_LABEL)
		read_user_string(record.label, sizeof record.label, user_word(string));
	send_event(&record, sizeof record);
	return 0;
}

#define HOLD_ROUNDS 8
#define MOST_REPEATS (1 << 23)

struct held {
	u64 start_ns, sp;
};

static long hold_is_over(u32 index, struct held *held)
{
	// This helper offers the CPU to others. On a kernel without preemption, held threads could
	// otherwise take every CPU, and so keep the loader from releasing them.
	u8 byte;
	read_task(&byte, sizeof byte, held->sp, current_task(), 0);
	volatile u64 *released_ns = scratch(&released);
	return !released_ns || *released_ns >= held->start_ns ||
	       monotonic_ns() - held->start_ns > LONGEST_HOLD_NS;
}

// Keeps a thread in the dynamic loader until probes are in the libraries it has just mapped.
// Unlike a stop signal, this is invisible to the job and ends by itself if the loader dies.
SEC("uprobe.s")
int hold(u64 *registers)
{
	struct header record;
	if (!begin(&record, current_task(), KIND_HOLD, WATCH_LOADS))
		return 0;
	send_event(&record, sizeof record);
	struct held held = { record.time_ns, registers[REGISTER_SP] };
	for (int round = 0; round < HOLD_ROUNDS; round++)
		repeat(MOST_REPEATS, hold_is_over, &held, 0);
	return 0;
}
