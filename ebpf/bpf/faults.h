// Samples page faults, and reports the kernel's own refusals of memory.
#pragma once

#include "memory.h"

// Each sample puts its process in debt, which time pays off. The chance of a sample halves with each
// so much debt, so a debt allows about 50 a second however fast the faults come. The heap has one of its
// own, or the pages that it touches anew in each step would crowd out those of a slow leak elsewhere.
#define NS_PER_FAULT_SAMPLE 20000000ULL
#define DEBT_PER_HALVING_NS 250000000ULL
#define MOST_HALVINGS 20
// More pages than lie between two runs of the program.
#define BLOCK_PAGES_SHIFT 5
#define SIGBUS 7
#define BUS_ADRERR 2
#define TMPFS_MAGIC 0x01021994

volatile const u32 page_shift = 0;

// By process, and whether the page is in its heap: when the debt will be paid.
MAP(fault_budgets, LRU_HASH, u64, u64, 4096);
// By process and block of pages: the address that was sampled there.
MAP(sampled_pages, LRU_HASH, u64, u64, 4096);

struct fault_context {
	u64 registers[REGISTER_COUNT];
	u64 period, address;
};

INLINE int is_present(u64 address)
{
	u8 byte;
	return !read_user(&byte, 1, address);
}

// Freed addresses are often mapped again at once, by other code. Only now, as that code's faults
// come near the sampled page, can it be seen that the page has been gone.
INLINE void report_if_unmapped(struct memory_record *record, u64 block)
{
	u64 key = mix(record->header.pid, block), *address = map_lookup(&sampled_pages, &key);
	if (!address || is_present(*address))
		return;
	record->change = MEMORY_UNMAPPED;
	record->address = *address;
	send_memory(record);
	map_delete(&sampled_pages, &key);
}

// Runs before one in every few page faults is handled.
SEC("perf_event")
int page_fault(struct fault_context *ctx)
{
	struct task_struct *task = current_task();
	struct memory_record record;
	if (!begin_memory(&record, task, WATCH_FAULTS))
		return 0;
	u64 address = ctx->address, block = address >> (page_shift + BLOCK_PAGES_SHIFT);
	report_if_unmapped(&record, block);
	report_if_unmapped(&record, block + 1);

	u64 is_in_heap = address >= task->mm->start_brk && address < task->mm->brk;
	u64 debtor = is_in_heap << 32 | record.header.pid;
	u64 now = record.header.time_ns, *paid_at = map_lookup(&fault_budgets, &debtor);
	u64 debt_ns = paid_at && *paid_at > now ? *paid_at - now : 0;
	u64 halvings = debt_ns / DEBT_PER_HALVING_NS;
	if (halvings > MOST_HALVINGS)
		halvings = MOST_HALVINGS;
	if (random() & ((1 << halvings) - 1))
		return 0;
	// A fault on a page that is there is a write to a shared one.
	int is_copy = is_present(address);
	if (is_copy && !(task->group_leader->flags & PF_FORKNOEXEC))
		return 0;
	u64 paid_ns = now + debt_ns + NS_PER_FAULT_SAMPLE, key = mix(record.header.pid, block);
	map_update(&fault_budgets, &debtor, &paid_ns, 0);
	map_update(&sampled_pages, &key, &address, 0);
	record.change = is_copy ? MEMORY_COPIED : MEMORY_TOUCHED;
	record.address = address;
	record.bytes = ctx->period << halvings;
	record.reserved = is_in_heap;
	send_memory_stack(&record, 1);
	send_memory(&record);
	return 0;
}

// Runs in the task that wanted the memory. Only its stack tells a cgroup's limit from the host's.
SEC("tp_btf/mark_victim")
int oom_kill(u64 *ctx)
{
	struct oom_record record = { .header = { monotonic_ns(), KIND_OOM_KILL } };
	get_stack(ctx, record.kernel, sizeof record.kernel, 0);
	send_event(&record, sizeof record);
	return 0;
}

// A page of a file in tmpfs can be refused only for lack of room, unless it is past the file's end.
static long describe_refused(struct task_struct *task, struct vm_area_struct *area, struct memory_record *record)
{
	struct inode *file = area->vm_file->f_inode;
	u64 offset = record->address - area->vm_start + ((u64)area->vm_pgoff << page_shift);
	if (file->i_sb->s_magic == TMPFS_MAGIC && offset < file->i_size) {
		record->bytes = file->i_size;
		record->device = file->i_sb->s_dev;
	}
	return 0;
}

SEC("tp_btf/signal_generate")
int bus_error(u64 *ctx)
{
	struct task_struct *task = current_task();
	struct { s32 signal, error, code, padding; u64 address; } info;
	struct memory_record record;
	if ((u32)ctx[0] != SIGBUS || ((struct task_struct *)ctx[2])->pid != task->pid)
		return 0;
	if (read_kernel(&info, sizeof info, (void *)ctx[1]) || info.code != BUS_ADRERR ||
	    !begin_memory(&record, task, 0))
		return 0;
	record.change = MEMORY_TMPFS_FULL;
	record.address = info.address;
	find_area(task, info.address, describe_refused, &record, 0);
	if (record.bytes) {
		send_memory_stack(&record, 1);
		send_memory(&record);
	}
	return 0;
}
