// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// All that an idle daemon has in the kernel: it reports each exec that may have PROFD_AUTOSTART.

#include "pids.h"

// "PROFD_AUTOSTART=" is two words exactly.
#define NAME_START 0x55415f44464f5250ULL
#define NAME_END 0x3d54524154534f54ULL
#define PIECES_A_ROUND 32
#define ROUNDS 16
#define MAYBE 0

RING(execs);
MAP(missed, ARRAY, u32, u64, 1);

// Returns where to go on. A long variable is read in pieces, so the engine checks each match.
GLOBAL u64 search(u64 at, u64 end)
{
	u64 piece[32] = {};
	for (int i = 0; i < PIECES_A_ROUND && at < end; i++) {
		long length = read_user_string(piece, sizeof piece, at);
		u64 difference = (piece[0] ^ NAME_START) | (piece[1] ^ NAME_END);
		// Kept as one comparison. Two would double the verifier's paths at each turn.
		asm volatile("" : "+r"(difference));
		if (length <= 0 || !difference)
			return MAYBE;
		// A full piece ends in a NUL that is not the text's. The verifier is spared a branch.
		at += length - (u64)length / sizeof piece;
	}
	return at;
}

// The verifier walks each global function once, but every turn of a loop. So the loops are nested.
GLOBAL u64 search_further(u64 at, u64 end)
{
	for (int round = 0; round < ROUNDS && at != MAYBE && at < end; round++)
		at = search(at, end);
	return at;
}

SEC("tp_btf/sched_process_exec")
int autostart(u64 *ctx)
{
	struct task_struct *task = (void *)ctx[0];
	u64 at = task->mm->env_start, end = task->mm->env_end;
	for (int round = 0; round < ROUNDS && at != MAYBE && at < end; round++)
		at = search_further(at, end);
	if (at >= end)
		return 0;
	// A moment later, a setuid program may have changed its real ids too.
	u64 record[] = { monotonic_ns(), pid_of(task), task->cred->uid.val, task->cred->gid.val };
	u64 *count = scratch(&missed);
	if (record[1] && ring_output(&execs, record, sizeof record, RING_FORCE_WAKEUP) && count)
		__sync_fetch_and_add(count, 1);
	return 0;
}
