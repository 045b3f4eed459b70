// Reports the calls of a Python function, from a hardware watchpoint in its code object.
// `profd_unwind::python::Coroutines::read_by_each_call` says which byte is watched, and why.
#pragma once

#include "counters.h"
#include "interpreter.h"

#define CODE_NAMES 64
#define OWN_REFERENCES 12
#define SHARED_REFERENCES 16
#define ENCLOSING_FRAMES 256
// Fewer bytes than any code object has, so that another cannot begin within them.
#define LONGEST_PROLOGUE 160
#define OWNED_BY_GENERATOR 1

// A thread and the code that it has called, or a process and the frame of one of its coroutines.
struct call_key {
	u64 owner, address;
};

// The code of each watched call that has not been seen to end.
MAP(open_calls, LRU_HASH, struct call_key, u64, 8192);

struct watchpoint_context {
	u64 registers[REGISTER_COUNT];
	u64 period, address;
};

// Moves `search` to the caller's frame, and returns whether to go on looking for `code`.
GLOBAL int skip_frame(struct python *python, struct state_search *search, u64 code)
{
	if (!python || !search || code_of(&python->layout, search->frame) == code)
		return 0;
	search->frame = user_word(search->frame + python->layout.frame_previous);
	return search->frame != 0;
}

GLOBAL int skip_frames(struct python *python, struct state_search *search, u64 code)
{
	return AT_MOST(BATCH, skip_frame(python, search, code));
}

// Whether `frame` is about to run the instruction that lies `first` bytes into `code`.
GLOBAL int is_starting(struct python *python, u64 frame, u64 code, u64 first)
{
	if (!python || code_of(&python->layout, frame) != code)
		return 0;
	// From 3.13 a frame points to its next instruction, and before that to its last.
	s64 offset = bytecode_offset(&python->layout, frame, code) - first;
	return offset >= -2 && offset < (python->layout.minor >= 13);
}

// Whether `frame`, or one of its callers, runs `code`.
GLOBAL int is_under(struct python *python, u64 frame, u64 code)
{
	if (!python || !frame)
		return 0;
	struct state_search search = { .frame = frame };
	AT_MOST(BATCHES(ENCLOSING_FRAMES), skip_frames(python, &search, code));
	return search.frame && code_of(&python->layout, search.frame) == code;
}

// The coroutine or generator that has the frame, up to CPython 3.10.
INLINE u64 old_coroutine_of(struct python_layout *layout, u64 frame)
{
	return user_word(frame + layout->frame_instruction - sizeof(u64));
}

INLINE int is_of_coroutine(struct python_layout *layout, u64 frame)
{
	u8 owner = 0;
	if (layout->minor <= 10)
		return old_coroutine_of(layout, frame) != 0;
	// In 3.11, the owner follows the field that says whether the frame is an entry.
	read_user(&owner, sizeof owner, frame + layout->frame_role + (layout->minor == 11));
	return owner == OWNED_BY_GENERATOR;
}

// Notes the call, so that `python_return` can tell its end. A call inside another has none.
INLINE void open_call(struct python *python, struct python_call_record *record)
{
	struct python_layout *layout = &python->layout;
	u64 frame = record->frame;
	record->arguments[0] = user_word(frame + layout->frame_locals) & ~POINTER_TAGS;
	record->arguments[1] = user_word(frame + layout->frame_locals + sizeof(u64)) & ~POINTER_TAGS;
	struct call_key key = { record->header.tid, record->code };
	if (is_of_coroutine(layout, frame)) {
		record->header.flags |= FLAG_COROUTINE;
		key = (struct call_key){ record->header.pid, frame };
	}
	if (is_under(python, user_word(frame + layout->frame_previous), record->code))
		record->header.flags |= FLAG_NESTED;
	else
		map_update(&open_calls, &key, &record->code, 0);
}

SEC("perf_event")
int watchpoint(struct watchpoint_context *ctx)
{
	struct task_struct *task = current_task();
	struct python_call_record record = {};
	if (!begin(&record.header, task, KIND_PYTHON_CALL, 0))
		return 0;
	struct python *python = map_lookup(&pythons, &record.header.pid);
	if (!python)
		return 0;
	struct python_layout *layout = &python->layout;
	struct state_search search = { .thread = thread_pointer(task) };
	u64 frame = find_thread_state(python, &search, record.header.tid) ? search.frame : 0;

	// The byte is also read when a generator resumes, or something inspects the code.
	if (layout->code_copies) {
		// The read at a call comes before the new frame exists. Ignore reads while it is on the stack.
		record.code = ctx->address - layout->code_copies;
		// Freeing the code object reads the byte too. By then both its reference counts are 0.
		if (!user_int(record.code + OWN_REFERENCES) && !(user_word(record.code + SHARED_REFERENCES) >> 2))
			return 0;
		if (is_under(python, frame, record.code))
			return 0;
	} else {
		record.code = ctx->address - (layout->minor <= 10 ? CODE_NAMES : layout->code_bytecode + 1);
		// A coroutine is watched a few instructions into its code, where its own frame takes over.
		u64 running = frame ? code_of(layout, frame) : 0, first = record.code - running;
		if (first < LONGEST_PROLOGUE && (!first || layout->minor >= 11) &&
		    is_starting(python, frame, running, first)) {
			record.code = running;
			record.frame = frame;
		}
		// A compiler can move the read ahead of the store that makes the new frame current. The
		// frame's address is then still in a register.
#pragma unroll
		for (int i = 0; i < DATA_REGISTERS; i++)
			if (!record.frame && is_starting(python, ctx->registers[i], record.code, 0))
				record.frame = ctx->registers[i];
		if (!record.frame)
			return 0;
		open_call(python, &record);
	}
	identify(&record.identity, task);
	send_counters(&record.header);
	// To wake the engine for each of a server's requests would cost more than all the rest.
	if (!(record.header.flags & FLAG_COROUTINE))
		send_event(&record, sizeof record);
	else if (send_to_stacks(&record, sizeof record))
		count_loss(LOST_EVENTS);
	return 0;
}
