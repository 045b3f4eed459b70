// Summarises the Python frames that led to a probe. A label or a native function alone does not
// tell one optimizer from another, nor a batch from the end of an epoch.
#pragma once

#include "interpreter.h"

#define CALLER_FRAMES 40
// A framework's own frames lie between a label's probe and the function that opened it.
#define NEAR_FRAMES 6
#define MOST_CLUES 4

// A name matches if its first eight bytes, under the mask, are the word.
struct name {
	u64 word, mask;
};

// What the frameworks' descriptions say to look for. `src/clues.rs` fills this in.
volatile const struct {
	struct name labels[MOST_CLUES], wrappers[MOST_CLUES], nesting[MOST_CLUES], nested[MOST_CLUES];
} clues = {};

#define IS_NAMED(start, name) (((start) & (name).mask) == (name).word)

INLINE int is_among(u64 start, volatile const struct name *names)
{
	for (int i = 0; i < MOST_CLUES; i++)
		if (IS_NAMED(start, names[i]))
			return 1;
	return 0;
}

struct callers {
	u64 frame, callee_name, site, subject;
	u32 depth, flags, reads_lines;
};

INLINE u64 local(struct python_layout *layout, u64 frame, u32 index)
{
	return user_word(frame + layout->frame_locals + index * sizeof(u64)) & ~POINTER_TAGS;
}

// Adds the walk's current frame to `callers`, and returns whether there is another.
GLOBAL int read_caller(struct python *python, struct callers *callers)
{
	if (!python || !callers)
		return 0;
	struct python_layout *layout = &python->layout;
	u64 frame = callers->frame, code = code_of(layout, frame);
	callers->frame = user_word(frame + layout->frame_previous);
	if (!code)
		return callers->frame != 0;
	u64 name = user_word(user_word(code + layout->code_name) + layout->string_ascii_data);
	// The innermost frame's offset is left out: it shifts once CPython has specialised the call into C.
	u64 offset = callers->depth && callers->reads_lines ? bytecode_offset(layout, frame, code) : 0;
	callers->site = mix(mix(callers->site, code), offset);

	// A wrapper takes `*args`, so its first local is a tuple.
	if (callers->depth < NEAR_FRAMES && !callers->subject && is_among(name, clues.wrappers))
		callers->subject = user_word(local(layout, frame, 0) + layout->tuple_items);
	// `__exit__(self, type, value, traceback)` gets None for all three, or an exception.
	if (callers->depth < NEAR_FRAMES && name == *(const u64 *)"__exit__" &&
	    local(layout, frame, 1) != local(layout, frame, 2))
		callers->flags |= FLAG_RAISED;
	for (int i = 0; i < MOST_CLUES; i++)
		if (IS_NAMED(name, clues.nesting[i]) && IS_NAMED(callers->callee_name, clues.nested[i]))
			callers->flags |= FLAG_NESTED;
	callers->callee_name = name;
	callers->depth++;
	return callers->frame != 0;
}

INLINE void read_callers(struct probe_record *record, struct task_struct *task, int frames)
{
	u32 pid = record->header.pid;
	struct python *python = map_lookup(&pythons, &pid);
	struct state_search search = { .thread = thread_pointer(task) };
	if (!python || !find_thread_state(python, &search, record->header.tid))
		return;
	// Labels use no offsets, because specialisation also shifts that of a loop over a loader.
	struct callers callers = { .frame = search.frame, .reads_lines = !(record->cookie & COOKIE_READS_LABEL) };
	for (int i = 0; i < frames && read_caller(python, &callers); i++)
		;
	record->site = callers.site;
	record->subject = callers.subject;
	record->header.flags = callers.flags;
}
