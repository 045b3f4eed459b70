// Finds the current thread's Python frame. It needs no scratch space, so any program may use it.
#pragma once

#include "targets.h"

#define PYTHON_THREADS 2048
#define FIRST_ENTRY_OWNER 3
#define POINTER_TAGS 3ULL

struct thread_state {
	u64 generation, address;
};

MAP(pythons, HASH, u32, struct python, 8192);
MAP(thread_states, LRU_HASH, u32, struct thread_state, 8192);

INLINE u64 mix(u64 digest, u64 value)
{
	digest = (digest ^ value) * 0x9e3779b97f4a7c15ULL;
	return digest ^ digest >> 29;
}

struct state_search {
	u64 thread, interpreter, state, frame, cframe;
};

// Takes the current frame of `search->state`, if that is this thread's and has one.
INLINE int enter_state(struct python_layout *layout, struct state_search *search)
{
	if (!IS_PTHREAD_OF(user_word(search->state + layout->thread_id), search->thread))
		return 0;
	search->frame = search->cframe = user_word(search->state + layout->thread_frame);
	if (layout->minor == 11 || layout->minor == 12)
		search->frame = user_word(search->cframe + layout->cframe_frame);
	return search->frame != 0;
}

// Takes one step through all interpreters' thread states, and returns whether to go on.
GLOBAL int try_next_state(struct python *python, struct state_search *search)
{
	if (!python || !search)
		return 0;
	struct python_layout *layout = &python->layout;
	if (search->state) {
		search->state = user_word(search->state + layout->thread_next);
	} else if (search->interpreter) {
		search->state = user_word(search->interpreter + layout->interpreter_threads);
		search->interpreter = user_word(search->interpreter + layout->interpreter_next);
	} else {
		return 0;
	}
	return !search->state || !enter_state(layout, search);
}

GLOBAL int try_next_states(struct python *python, struct state_search *search)
{
	return AT_MOST(BATCH, try_next_state(python, search));
}

// Fills in `search`, of which the caller gives `thread`, and returns whether there is a frame.
GLOBAL int find_thread_state(struct python *python, struct state_search *search, u32 tid)
{
	if (!python || !search)
		return 0;
	struct thread_state *known = map_lookup(&thread_states, &tid);
	search->frame = 0;
	if (known && known->generation == python->generation) {
		search->state = known->address;
		if (enter_state(&python->layout, search))
			return 1;
	}
	search->state = 0;
	search->interpreter = user_word(python->runtime + python->layout.runtime_interpreters);
	AT_MOST(BATCHES(PYTHON_THREADS), try_next_states(python, search));
	if (!search->frame)
		return 0;
	struct thread_state found = { python->generation, search->state };
	map_update(&thread_states, &tid, &found, 0);
	return 1;
}

// 0 for a frame that only marks an entry into the evaluator.
INLINE u64 code_of(struct python_layout *layout, u64 frame)
{
	u8 role = 0;
	if (layout->minor >= 12)
		read_user(&role, sizeof role, frame + layout->frame_role);
	return role >= FIRST_ENTRY_OWNER ? 0 : user_word(frame + layout->frame_code) & ~POINTER_TAGS;
}

// `instruction` and `copy_index` are those fields of a frame.
INLINE s64 offset_at(struct python_layout *layout, u64 code, u64 instruction, u32 copy_index)
{
	if (layout->minor <= 10)
		return (s64)(s32)instruction * (layout->minor == 10 ? 2 : 1);
	if (layout->frame_copy_index)
		return instruction - user_word(user_word(code + layout->code_copies) + 8 + 8ULL * copy_index);
	return instruction - (code + layout->code_bytecode);
}

INLINE s64 bytecode_offset(struct python_layout *layout, u64 frame, u64 code)
{
	u32 copy_index = layout->frame_copy_index ? user_int(frame + layout->frame_copy_index) : 0;
	return offset_at(layout, code, user_word(frame + layout->frame_instruction), copy_index);
}
