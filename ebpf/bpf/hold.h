// Keeps a thread at a probe until the loader has placed the probes that it is about to need.
// Unlike a stop signal, this is invisible to the job and ends by itself if the loader dies.
#pragma once

#include "targets.h"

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

INLINE void wait_for_loader(u64 *registers, u32 ways)
{
	struct header record;
	if (!begin(&record, current_task(), KIND_HOLD, ways))
		return;
	send_event(&record, sizeof record);
	struct held held = { record.time_ns, registers[REGISTER_SP] };
	for (int round = 0; round < HOLD_ROUNDS; round++)
		repeat(MOST_REPEATS, hold_is_over, &held, 0);
}
