// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The programs that run at uprobes. They use the maps that profd.c has made.
// A tick can interrupt them, so they share no scratch space with it.

#include "calls.h"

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
	send_counters(&record.header);
	send_event(&record, sizeof record);
	return 0;
}

// Keeps a thread in the dynamic loader until probes are in the libraries it has just mapped.
SEC("uprobe.s")
int hold(u64 *registers)
{
	wait_for_loader(registers, WATCH_LOADS);
	return 0;
}

// It lies beside each probe of an ordinary user, whose id is the cookie.
SEC("uprobe")
int toll(u64 *registers)
{
	u32 payer = attach_cookie(registers);
	if (current_task()->cred->uid.val == payer)
		return 0;
	u64 first = 1, *hits = map_lookup(&tolls, &payer);
	if (hits)
		__sync_fetch_and_add(hits, 1);
	else
		map_update(&tolls, &payer, &first, 0);
	return 0;
}
