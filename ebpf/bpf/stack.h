// Sends a thread's registers and the used part of its stack, for the engine to unwind.
#pragma once

#include "autograd.h"
#include "go.h"
#include "python.h"

// An unreadable piece, which the thread has never touched, counts only as tried.
#define STACK_PIECES_SENT 192
#define STACK_PIECES_TRIED 512
// For a stack whose end is unknown, such as a coroutine's.
#define FOREIGN_STACK_PIECES 16
#define LARGEST_STACK (1ULL << 28)

struct pieces {
	u64 address, end;
	u32 sent, has_room;
};

// Sends the next piece, if it is readable, and returns whether to go on.
GLOBAL int send_piece(struct pieces *pieces)
{
	struct sample *sample = own_sample();
	if (!sample || !pieces || pieces->address >= pieces->end || pieces->sent >= STACK_PIECES_SENT)
		return 0;
	struct piece_record *piece = RESERVE_IN_STACKS(sizeof *piece);
	if (!piece) {
		pieces->has_room = 0;
		return 0;
	}
	piece->header = sample->record.base.header;
	piece->header.kind = KIND_PIECE;
	piece->address = pieces->address;
	if (read_user(piece->bytes, PIECE_BYTES, pieces->address)) {
		ring_discard(piece, RING_NO_WAKEUP);
	} else {
		ring_submit(piece, RING_NO_WAKEUP);
		pieces->sent++;
	}
	pieces->address += PIECE_BYTES;
	return 1;
}

GLOBAL int send_some_pieces(struct pieces *pieces)
{
	return AT_MOST(BATCH, send_piece(pieces));
}

// Returns whether they fitted in the ring.
GLOBAL int send_pieces(u64 sp, u64 end)
{
	struct pieces pieces = { .address = (sp - RED_ZONE) & ~(PIECE_BYTES - 1), .end = end, .has_room = 1 };
	AT_MOST(BATCHES(STACK_PIECES_TRIED), send_some_pieces(&pieces));
	return pieces.has_room;
}

GLOBAL u64 sp_in_some_places(u64 top, u64 place)
{
	u64 sp = 0;
	AT_MOST(BATCH, !(sp = sp_in_signal_frame(top, place++)));
	return sp;
}

GLOBAL u64 interrupted_sp(u64 top)
{
	u64 sp = 0, batch = 0;
	AT_MOST(BATCHES(SIGNAL_FRAME_PLACES), !(sp = sp_in_some_places(top, BATCH * batch++)));
	return sp;
}

// `profd_ebpf::Stack::span` makes the same choice.
INLINE u64 stack_end(struct stack_record *record, u64 sp)
{
	u64 to_main = record->initial_sp - sp, to_thread = record->thread_pointer - sp;
	u64 size = to_main < to_thread ? to_main : to_thread;
	return sp + (size < LARGEST_STACK ? size : FOREIGN_STACK_PIECES * PIECE_BYTES);
}

INLINE int send_user_stack(struct stack_record *record, struct task_struct *task)
{
	u64 sp = record->registers[REGISTER_SP];
	u64 alternate = task->sas_ss_sp, top = alternate + task->sas_ss_size;
	if (sp > alternate && sp <= top) {
		if (!send_pieces(sp, top))
			return 0;
		sp = interrupted_sp(top);
	}
	if (!sp)
		return 1;
	u64 goroutine = current_goroutine(GO_RUNNING(record->registers, record->thread_pointer));
	if (!goroutine)
		return send_pieces(sp, stack_end(record, sp));
	// For the vDSO, C and its own runtime, Go moves to the thread's stack.
	u64 low = user_word(goroutine + GO_STACK_LOW), high = user_word(goroutine + GO_STACK_HIGH);
	if (sp >= low && sp < high)
		return send_pieces(sp, high);
	return send_pieces(sp, stack_end(record, sp)) && send_pieces(low + RED_ZONE, high);
}

INLINE void describe(struct stack_record *record, struct task_struct *task)
{
	identify(&record->base.identity, task);
	read_registers(record->registers, task);
	record->base.site = 0;
	record->initial_sp = task->mm->start_stack;
	record->thread_pointer = thread_pointer(task);
	record->weight_ns = 0;
	record->autograd = (struct autograd){};
	record->cpu = current_cpu();
	record->python_frames = 0;
	if (task->flags & (PF_KTHREAD | PF_IO_WORKER) || !record->initial_sp)
		record->base.header.flags |= FLAG_NO_USER_STACK;
}

// Completes and sends a described sample of the current task. Returns whether all of it fitted.
INLINE int send_stack(void *ctx, struct sample *sample, struct task_struct *task)
{
	struct stack_record *record = &sample->record;
	long size = get_stack(ctx, record->kernel, sizeof record->kernel, 0);
	record->kernel_frames = size > 0 ? (u64)size / sizeof(u64) : 0;
	if (!(record->base.header.flags & FLAG_NO_USER_STACK)) {
		if (!send_user_stack(record, task))
			return 0;
		add_python_frames();
		read_autograd();
	}
	return send_sample(sample);
}
