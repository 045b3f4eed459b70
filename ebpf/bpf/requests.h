// Reports the end of a watched Python call. A frame holds a reference to its code and to its function,
// and drops them however it ends. So a watchpoint on one of those counts sees each end, among other uses.
#pragma once

#include "watchpoint.h"

#define STACK_WORDS 24
#define STATE_BEFORE_FRAME 5

INLINE int has_finished(struct python_layout *layout, u64 frame)
{
	signed char state = 0;
	if (layout->minor <= 10)
		return !old_coroutine_of(layout, frame);
	read_user(&state, sizeof state, frame - STATE_BEFORE_FRAME);
	return state > (layout->minor >= 15 ? 4 : 0);
}

// If the record is lost, the engine learns of the end from the next stack, and says that it did.
INLINE void close_call(struct call_key *key, struct python_call_record *record)
{
	map_delete(&open_calls, key);
	send_to_stacks(record, sizeof *record);
}

// Returns whether `frame` is that of an open coroutine which has finished, and then reports it.
GLOBAL int close_coroutine(struct python *python, struct python_call_record *record, u64 frame)
{
	if (!python || !record)
		return 0;
	struct call_key key = { record->header.pid, frame };
	u64 *code = map_lookup(&open_calls, &key);
	// The main thread's id is also the process's, so this may be that thread's key for a code object.
	if (!code || *code == frame || !has_finished(&python->layout, frame))
		return 0;
	record->header.flags = FLAG_COROUTINE;
	record->code = *code;
	record->frame = frame;
	close_call(&key, record);
	return 1;
}

// The same for a word that may point to the frame, or to the coroutine that holds it.
GLOBAL int close_coroutine_at(struct python *python, struct python_call_record *record, u64 word)
{
	if (!python || !record)
		return 0;
	u64 frame_offset = python->layout.bytes_length + (python->layout.minor == 11 ? 64 : 56);
	return close_coroutine(python, record, word) || close_coroutine(python, record, word + frame_offset);
}

SEC("perf_event")
int python_return(struct watchpoint_context *ctx)
{
	struct task_struct *task = current_task();
	struct python_call_record record = {};
	if (!begin(&record.header, task, KIND_PYTHON_RETURN, 0))
		return 0;
	struct python *python = map_lookup(&pythons, &record.header.pid);
	if (!python)
		return 0;
	struct call_key key = { record.header.tid, ctx->address };
	if (map_lookup(&open_calls, &key)) {
		struct state_search search = { .thread = thread_pointer(task) };
		record.code = key.address;
		if (!find_thread_state(python, &search, record.header.tid) || !is_under(python, search.frame, record.code))
			close_call(&key, &record);
		return 0;
	}
	// A coroutine that has finished is on no stack. But the code that clears it still has its address,
	// in a register or saved near the top of the native stack.
#pragma unroll
	for (int i = 0; i < DATA_REGISTERS; i++)
		if (close_coroutine_at(python, &record, ctx->registers[i]))
			return 0;
	u64 words[STACK_WORDS];
	if (read_user(words, sizeof words, ctx->registers[REGISTER_SP]))
		return 0;
	for (int i = 0; i < STACK_WORDS && !close_coroutine_at(python, &record, words[i]); i++)
		;
	return 0;
}
