// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The programs that run at uprobes. They use the maps that profd.c has made.
// A tick can interrupt them, so they share no scratch space with it.

#define IN_UPROBE
#include "allocators.h"
#include "callers.h"
#include "calls.h"

// `llama_decode` takes its batch by value. These are words of that struct.
#define BATCH_TOKENS 0
#define BATCH_OUTPUTS 6

// Reads the number of tokens, and for the first of them whether their outputs are wanted.
INLINE void read_batch(struct probe_record *record, u64 batch)
{
	u64 tokens = (u32)user_int(batch + 8 * BATCH_TOKENS);
	u64 outputs = user_word(batch + 8 * BATCH_OUTPUTS);
	u64 size = tokens < LABEL_BYTES ? tokens : LABEL_BYTES;
	record->header.flags = FLAG_BATCH;
	record->subject = tokens;
	OPAQUE(size);
	if (size <= LABEL_BYTES && !read_user(record->label, size, outputs))
		record->site = size;
}

SEC("uprobe")
int probe(u64 *registers)
{
	struct task_struct *task = current_task();
	struct header header;
	u64 cookie = attach_cookie(registers);
	if (!begin(&header, task, KIND_PROBE, 0))
		return 0;
	send_counters(&header);
	struct probe_record *record = ring_reserve(&events, sizeof *record, 0);
	if (!record) {
		count_loss(LOST_EVENTS);
		return 0;
	}
	record->header = header;
	identify(&record->identity, task);
	record->cookie = cookie;
	record->argument = registers[REGISTER_FIRST_ARGUMENT];
	record->site = record->subject = record->label[0] = 0;
	int frames = cookie & COOKIE_READS_CALLERS ? CALLER_FRAMES : cookie & COOKIE_READS_RAISED ? NEAR_FRAMES : 0;
	if (cookie & COOKIE_READS_LABEL) {
		// Both layouts of `std::string` start with the text's address.
		u64 string = registers[HIDDEN_ARGUMENTS ? REGISTER_SECOND_ARGUMENT : REGISTER_FIRST_ARGUMENT];
		read_user_string(record->label, sizeof record->label, user_word(string));
		if (!is_among(*(u64 *)record->label, clues.labels))
			frames = 0;
	}
	if ((cookie & COOKIE_READS_BATCH) == COOKIE_READS_BATCH)
		read_batch(record, SECOND_ARGUMENT_STRUCT(registers));
	else if (frames)
		read_callers(record, task, frames);
	// A tick can come during those reads, and the engine can take its sample before this record.
	record->header.time_ns = monotonic_ns();
	ring_submit(record, 0);
	return 0;
}

// Keeps a thread in the dynamic loader until probes are in the libraries it has just mapped.
SEC("uprobe.s")
int hold(u64 *registers)
{
	hold_at_probe(WATCH_LOADS);
	return 0;
}

// As `hold`, for a kernel that can give a task work to do.
SEC("uprobe.s")
int hold_by_turns(u64 *registers)
{
	u32 watch = watch_of(current_task());
	if (watch & WATCH_LOADS)
		hold_in_turns(watch >> WATCH_ACCOUNT_SHIFT, 0);
	return 0;
}

// For probes that are attached only to test the kernel, or to make it remove stale breakpoints.
SEC("uprobe")
int nothing(u64 *registers)
{
	return 0;
}

INLINE int is_bystander(u64 cookie)
{
	if (!(cookie & COOKIE_HAS_ACCOUNT))
		return current_task()->cred->uid.val != (u32)cookie;
	u32 account = (cookie >> 32) % ACCOUNTS;
	u32 *is_open = map_lookup(&is_probing, &account);
	return is_open && *is_open && !(watch_of(current_task()) & WATCH_PROBES);
}

// Attached beside each probe that reaches all processes, to count its hits in bystanders.
SEC("uprobe")
int count_bystander(u64 *registers)
{
	u64 cookie = attach_cookie(registers);
	if (!is_bystander(cookie))
		return 0;
	u64 first = 1, *hits = map_lookup(&bystander_hits, &cookie);
	if (hits)
		__sync_fetch_and_add(hits, 1);
	else
		map_update(&bystander_hits, &cookie, &first, 0);
	return 0;
}
