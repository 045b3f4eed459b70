// Walks the current thread's Python frames, which live on the heap and change at any moment.
// `profd_unwind::python::walk` does the same for a sleeping thread, and explains the layouts.
#pragma once

#include "interpreter.h"

#define SITE_FRAMES 12
#define DIGEST_WORDS 32
#define FRAME_BYTES 128
// From 3.11, a thread's frames lie one after another, so one read gets many of them.
#define WINDOW_BYTES 2048
#define NEIGHBOUR_BYTES 512
#define CODES_PER_SET 4
#define STRING_HASH_AFTER_LENGTH 8

struct sample {
	struct stack_record record;
	struct python_frame python[PYTHON_FRAMES];
};

struct walk {
	struct python python;
	u64 frame, cframe;
	// The lowest and the highest address of a frame that `copies` has, and the last frame with code.
	u64 lowest, highest, callee;
	u64 words[DIGEST_WORDS];
	// The frames of the window, and then a frame that lies apart.
	u8 copies[2 * WINDOW_BYTES + FRAME_BYTES + sizeof(u64)];
	struct code_record code;
	u8 line_table[LINE_TABLE_BYTES];
};

// The ids of the code objects that were sent last, the latest first. The kernel inlines a lookup in an
// array, while one in a hash table would be the larger part of a frame's cost.
struct code_set {
	u64 ids[CODES_PER_SET];
};

MAP(codes_sent, ARRAY, u32, struct code_set, 1);
volatile const u32 code_sets = 0;
// Scratch space. Its only users, ticks and context switches, both run with interrupts off.
MAP(samples, ARRAY, u32, struct sample, 1);
MAP(walks, PERCPU_ARRAY, u32, struct walk, 1);
// Those can interrupt a uprobe program, which therefore has scratch space of its own.
MAP(probe_samples, ARRAY, u32, struct sample, 1);
MAP(probe_walks, PERCPU_ARRAY, u32, struct walk, 1);
MAP(scratch_users, PERCPU_ARRAY, u32, u64, 1);
#ifdef IN_UPROBE
#define samples probe_samples
#define walks probe_walks
#endif

// A sample is too large for a per-CPU map, so the loader gives this one an entry for each CPU.
INLINE struct sample *own_sample(void)
{
	u32 cpu = current_cpu();
	return map_lookup(&samples, &cpu);
}

// Returns whether it fitted.
INLINE int send_sample(struct sample *sample)
{
	u64 frames = sample->record.python_frames;
	OPAQUE(frames);
	return frames <= PYTHON_FRAMES &&
	       !send_to_stacks(sample, sizeof sample->record + frames * sizeof sample->python[0]);
}

// Where a string's characters are, or 0 if they are not inside the object.
INLINE u64 string_data(struct python_layout *layout, u64 string, u32 *width, u64 *size)
{
	u32 state = (u32)user_int(string + layout->string_state) >> layout->string_kind_bit;
	*width = state & 7;
	*size = user_word(string + layout->string_length) * *width;
	if (!(state & 8))
		return 0;
	return string + (state & 16 ? layout->string_ascii_data : layout->string_compact_data);
}

INLINE int copy_string(struct string *to, struct python_layout *layout, u64 string)
{
	u64 size, data = string_data(layout, string, &to->width, &size);
	to->size = size;
	OPAQUE(size);
	return data && size <= STRING_BYTES && !read_user(to->bytes, size, data);
}

INLINE struct code_set *set_of(u64 id)
{
	u32 index = (id >> 32) & (code_sets - 1);
	return map_lookup(&codes_sent, &index);
}

// Sends a code object's names and lines. The engine reads what is too long or not in memory.
GLOBAL int send_code(u64 id, u64 code)
{
	struct sample *sample = own_sample();
	struct walk *walk = scratch(&walks);
	if (!sample || !walk)
		return 0;
	struct python_layout *layout = &walk->python.layout;
	struct code_record *record = &walk->code;
	record->header = sample->record.base.header;
	record->header.kind = KIND_CODE;
	record->header.flags = 0;
	record->id = id;
	record->address = code;
	record->minor = layout->minor;
	record->first_line = user_int(code + layout->code_first_line);

	int whole = copy_string(&record->name, layout, user_word(code + layout->code_qualified_name)) &&
		    copy_string(&record->file, layout, user_word(code + layout->code_file));
	u64 table = user_word(code + layout->code_lines);
	u64 size = user_word(table + layout->bytes_length);
	OPAQUE(size);
	if (!whole || !size || size > LINE_TABLE_BYTES ||
	    read_user(walk->line_table, size, table + layout->bytes_data)) {
		record->header.flags = FLAG_INCOMPLETE;
		size = 0;
	}
	struct code_set *set = set_of(id);
	if (!set || send_to_stacks(record, sizeof *record + size))
		return 0;
	// If two CPUs do this at once, an id may be lost, and its code is then sent again.
	for (int i = CODES_PER_SET - 1; i > 0; i--)
		set->ids[i] = set->ids[i - 1];
	set->ids[0] = id;
	return 0;
}

// A digest of up to 256 bytes, the last of those given.
INLINE u64 digest(struct walk *walk, u64 address, u64 size)
{
	u64 result = size, length = size < sizeof walk->words ? size : sizeof walk->words;
	u64 start = address + size - length;
	__builtin_memset(walk->words, 0, sizeof walk->words);
	OPAQUE(length);
	if (length <= sizeof walk->words)
		read_user(walk->words, length, start);
	for (int i = 0; i < DIGEST_WORDS; i++)
		result = result * 1000003 + (walk->words[i] ^ walk->words[i] >> 32);
	return result;
}

// A new code object often gets a dead one's address, and its strings the dead strings' too.
// So without a version, it is known by what they hold.
GLOBAL u64 code_digest(u64 code)
{
	struct walk *walk = scratch(&walks);
	if (!walk)
		return 0;
	struct python_layout *layout = &walk->python.layout;
	u64 name = user_word(code + layout->code_name);
	u64 file = user_word(code + layout->code_file);
	u64 table = user_word(code + layout->code_lines);
	u32 width;
	u64 size, path = string_data(layout, file, &width, &size);

	u64 id = user_word(name + layout->string_length + STRING_HASH_AFTER_LENGTH);
	id = mix(id, user_word(code + layout->code_qualified_name));
	id = mix(id, digest(walk, path, size));
	id = mix(id, digest(walk, table + layout->bytes_data, user_word(table + layout->bytes_length)));
	return mix(id, user_int(code + layout->code_first_line));
}

INLINE u64 code_id(struct python *python, u64 code)
{
	u32 version = python->layout.code_version ? user_int(code + python->layout.code_version) : 0;
	u64 id = mix(mix(python->generation, code), version ?: code_digest(code)) | 1;
	struct code_set *set = set_of(id);
	for (int i = 0; set && i < CODES_PER_SET; i++)
		if (set->ids[i] == id)
			return id;
	send_code(id, code);
	return id;
}

// Older verifiers lose a comparison's bound if the compiler moves arithmetic ahead of it, but not a mask's.
INLINE u64 within_copies(u64 offset)
{
	OPAQUE(offset);
	return offset % (2 * WINDOW_BYTES);
}

// Each read of the target costs a helper call, so a frame is read whole, and with its neighbours.
// Returns where it is in `walk->copies`, or -1.
GLOBAL int copy_frame(u64 frame)
{
	struct walk *walk = scratch(&walks);
	if (!walk)
		return -1;
	if (frame >= walk->lowest && frame <= walk->highest)
		return frame - walk->lowest;
	u64 size = walk->python.layout.frame_bytes;
	OPAQUE(size);
	if (size > FRAME_BYTES)
		return -1;
	if (walk->callee - frame > NEIGHBOUR_BYTES)
		return read_user(&walk->copies[WINDOW_BYTES + FRAME_BYTES], size, frame) ? -1 : WINDOW_BYTES + FRAME_BYTES;
	// The window stays in the frame's page, and so is readable if the frame is.
	u64 below = frame % WINDOW_BYTES;
	walk->lowest = frame - below;
	walk->highest = frame;
	return read_user(walk->copies, within_copies(below + size), walk->lowest) ? -1 : below;
}

INLINE u8 *read_frame(struct walk *walk, u64 frame)
{
	int at = copy_frame(frame);
	return at < 0 ? 0 : &walk->copies[within_copies(at)];
}

#define FRAME_FIELD(type, name) (*(type *)&fields[walk->python.layout.name % FRAME_BYTES])

// Adds the walk's current frame to the sample, and returns whether there is another.
GLOBAL int add_frame(void)
{
	struct sample *sample = own_sample();
	struct walk *walk = scratch(&walks);
	if (!sample || !walk)
		return 0;
	struct python_layout *layout = &walk->python.layout;
	u64 frame = walk->frame, index = sample->record.python_frames;
	u8 *fields = read_frame(walk, frame);
	if (!fields)
		return 0;
	OPAQUE(index);
	if (index >= PYTHON_FRAMES)
		return 0;
	struct python_frame *to = &sample->python[index];
	*to = (struct python_frame){ .address = frame };
	u8 role = FRAME_FIELD(u8, frame_role);
	if (layout->minor >= 12 && role >= FIRST_ENTRY_OWNER) {
		to->anchor = frame;
	} else {
		u64 code = FRAME_FIELD(u64, frame_code) & ~POINTER_TAGS;
		if (!code)
			return 0;
		to->offset = offset_at(layout, code, FRAME_FIELD(u64, frame_instruction),
				       FRAME_FIELD(u32, frame_copy_index));
		to->code = code_id(&walk->python, code);
		to->first_local = layout->minor >= 11 ? FRAME_FIELD(u64, frame_locals) :
							user_word(frame + layout->frame_locals);
		to->first_local &= ~POINTER_TAGS;
		walk->callee = frame;
	}
	if (layout->minor == 11 && role) {
		to->anchor = walk->cframe;
		walk->cframe = user_word(walk->cframe + layout->cframe_previous);
	}
	sample->record.python_frames = index + 1;
	walk->frame = FRAME_FIELD(u64, frame_previous);
	return walk->frame != 0;
}

GLOBAL int add_frames(void)
{
	return AT_MOST(BATCH, add_frame());
}

// Starts the walk at the current frame of the thread being sampled, if it has one.
GLOBAL int begin_walk(void)
{
	struct sample *sample = own_sample();
	struct walk *walk = scratch(&walks);
	if (!sample || !walk)
		return 0;
	struct stack_record *record = &sample->record;
	struct python *python = map_lookup(&pythons, &record->base.header.pid);
	if (!python)
		return 0;
	walk->python = *python;
	walk->lowest = 1;
	walk->highest = walk->callee = 0;
	struct state_search search = { .thread = record->thread_pointer };
	int has_frame = find_thread_state(python, &search, record->base.header.tid);
	walk->frame = search.frame;
	walk->cframe = search.cframe;
	return has_frame;
}

// A digest of where the innermost frames are, at a fraction of the cost of sending them.
GLOBAL u64 python_site(void)
{
	struct walk *walk = scratch(&walks);
	if (!walk || !begin_walk())
		return 0;
	u64 site = 0, frame = walk->frame;
	u8 *fields;
	for (int i = 0; i < SITE_FRAMES && frame && (fields = read_frame(walk, frame)); i++) {
		site = mix(site, FRAME_FIELD(u64, frame_code));
		site = mix(site, FRAME_FIELD(u32, frame_instruction));
		frame = FRAME_FIELD(u64, frame_previous);
	}
	return site;
}

GLOBAL int end_walk(void)
{
	struct sample *sample = own_sample();
	struct walk *walk = scratch(&walks);
	if (!sample || !walk)
		return 0;
	struct header *header = &sample->record.base.header;
	if (walk->frame)
		header->flags |= FLAG_PYTHON_BROKEN;
	// The state may have been freed and replaced, so look for it afresh next time.
	if (walk->frame || !walk->callee)
		map_delete(&thread_states, &header->tid);
	return 0;
}

// Not a function, since older kernels would have no stack left for its frame.
INLINE void add_python_frames(void)
{
	if (!begin_walk())
		return;
	AT_MOST(BATCHES(PYTHON_FRAMES), add_frames());
	end_walk();
}
