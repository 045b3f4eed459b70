// The uprobe programs that report calls: their times and their tensors.
#pragma once

#include "counters.h"
#include "python.h"
#include "turns.h"

#define INLINE_SIZES 5
#define TVM_TENSOR_OBJECT 70
#define TVM_OBJECT_HEADER 24
#define DL_TENSOR_WORDS 6

struct place {
	struct header header;
	u64 slot, tag;
};

INLINE struct tensor_record *begin_tensor(struct place *place)
{
	struct tensor_record *tensor = RESERVE_IN_STACKS(sizeof *tensor);
	if (!tensor)
		return 0;
	__builtin_memset(tensor, 0, sizeof *tensor);
	tensor->header = place->header;
	tensor->header.kind = KIND_TENSOR;
	tensor->slot = place->slot;
	tensor->tag = place->tag;
	return tensor;
}

INLINE void read_sizes(struct tensor_record *tensor, u64 count, u64 address)
{
	u64 size = count * sizeof(u64);
	OPAQUE(size);
	if (size <= sizeof tensor->sizes && !read_user(tensor->sizes, size, address))
		tensor->sizes_read = count;
}

// `handle` is the address of an `at::Tensor`, or of an optional one, whose flag comes next.
GLOBAL int send_torch_tensor(struct place *place, u64 handle)
{
	struct tensor_record *tensor = place ? begin_tensor(place) : 0;
	if (!tensor)
		return 0;
	u64 optional[2] = {};
	if (read_user(optional, sizeof(u64) + 1, handle))
		optional[0] = user_word(handle);
	tensor->address = optional[0];
	tensor->tag = (u8)optional[1];
	if (read_user(tensor->words, sizeof tensor->words, tensor->address + TENSOR_WINDOW))
		tensor->address = 0;
	// A tensor with many dimensions keeps its sizes behind a pointer, which follows their count. The
	// count is the first small word, as all the words before it are pointers.
	u64 count = 0, sizes = 0;
#pragma unroll
	for (int i = 4; i >= 0; i--)
		if (tensor->words[i] > INLINE_SIZES && tensor->words[i] <= TENSOR_SIZES)
			count = tensor->words[i], sizes = tensor->words[i + 1];
	if (count)
		read_sizes(tensor, count, sizes);
	ring_submit(tensor, RING_NO_WAKEUP);
	return 0;
}

GLOBAL int send_dl_tensor(struct place *place, u64 address)
{
	struct tensor_record *tensor = place ? begin_tensor(place) : 0;
	if (!tensor)
		return 0;
	if (!read_user(tensor->words, DL_TENSOR_WORDS * sizeof(u64), address))
		tensor->address = address;
	read_sizes(tensor, (u32)tensor->words[2], tensor->words[3]);
	ring_submit(tensor, RING_NO_WAKEUP);
	return 0;
}

// `from` is the first word of the list, and `kinds` TVM's older, separate list of types.
GLOBAL int send_element(struct place *place, u64 reads, u64 from, u64 kinds)
{
	if (!place)
		return 0;
	u64 index = place->slot;
	if (reads == READS_GRADIENTS)
		return send_torch_tensor(place, from + 8 * index);
	if (reads == READS_TVM_VALUES) {
		place->tag = user_int(kinds + 4 * index);
		return send_dl_tensor(place, user_word(from + 8 * index));
	}
	place->tag = user_int(from + 16 * index);
	u64 object = user_word(from + 16 * index + 8);
	return send_dl_tensor(place, object + (place->tag == TVM_TENSOR_OBJECT ? TVM_OBJECT_HEADER : 0));
}

GLOBAL int send_argument(struct place *place, u64 slots, u64 handle)
{
	return place && slots >> place->slot & 1 ? send_torch_tensor(place, handle) : 0;
}

// Returns the length of the list, for a function that takes its tensors in one.
INLINE u64 send_tensors(u64 *registers, struct header *header, u64 cookie)
{
	struct place place = { *header };
	u64 reads = cookie >> COOKIE_READS_SHIFT, slots = cookie >> COOKIE_SLOTS_SHIFT;
	u64 arguments[ARGUMENT_REGISTERS] = ARGUMENTS(registers), sp = registers[REGISTER_SP];
	if (reads == READS_TENSORS) {
#pragma unroll
		for (int i = 0; i < ARGUMENT_SLOTS; i++) {
			u64 handle = i < ARGUMENT_REGISTERS ? arguments[i] : 0;
			if (i >= ARGUMENT_REGISTERS && !(slots >> i & ((1 << (ARGUMENT_SLOTS - i)) - 1)))
				break;
			if (i >= ARGUMENT_REGISTERS)
				handle = user_word(STACK_ARGUMENT(sp, i));
			place.slot = i;
			send_argument(&place, slots, handle);
		}
		return 0;
	}
	u64 from = arguments[reads == READS_TVM_ANYS], count = (u32)arguments[2];
	if (reads == READS_GRADIENTS) {
		// The list comes after `this`.
		u64 list = arguments[HIDDEN_ARGUMENTS + 1];
		from = user_word(list);
		count = (user_word(list + 8) - from) / 8;
	} else if (reads != READS_TVM_ANYS && reads != READS_TVM_VALUES) {
		return 0;
	}
	for (int i = 0; i < ARGUMENT_SLOTS && i < count; i++) {
		place.slot = i;
		send_element(&place, reads, from, arguments[1]);
	}
	return count;
}

INLINE int begin_call(struct call_record *record, u64 *registers)
{
	struct task_struct *task = current_task();
	if (!begin(&record->header, task, KIND_CALL, WATCH_CALLS))
		return 0;
	identify(&record->identity, task);
	record->cookie = attach_cookie(registers);
	record->sp = registers[REGISTER_SP];
	record->top = RETURN_ADDRESS(registers);
	record->flags = registers[REGISTER_FLAGS];
	record->result = registers[REGISTER_RESULT];
	record->value = registers[REGISTER_FIRST_ARGUMENT];
	return 1;
}

INLINE int send_call(struct call_record *record)
{
	send_counters(&record->header);
	if (send_to_stacks(record, sizeof *record))
		count_loss(LOST_CALLS);
	return 0;
}

SEC("uprobe")
int call(u64 *registers)
{
	struct call_record record;
	if (!begin_call(&record, registers))
		return 0;
	if (record.cookie >> COOKIE_READS_SHIFT == READS_JUMP_BUFFER)
		record.value = jump_buffer_sp(record.value, record.sp, thread_pointer(current_task()));
	else if (record.cookie >> COOKIE_READS_SHIFT)
		record.value = send_tensors(registers, &record.header, record.cookie);
	return send_call(&record);
}

// The end of a function that makes a tail call can be seen only at its return address. This reports
// each return address once, so that the engine can probe it.
INLINE int send_new_caller(u64 *registers)
{
	struct call_record record;
	if (!begin_call(&record, registers))
		return 0;
	u64 program = mix(record.header.pid, current_task()->mm->start_stack);
	u64 key = mix(mix(program, record.cookie), record.top);
	if (map_lookup(&callers_known, &key))
		return 0;
	record.header.kind = KIND_CALLER;
	send_event(&record, sizeof record);
	u8 known = 1;
	map_update(&callers_known, &key, &known, 0);
	return 1;
}

SEC("uprobe")
int report_caller(u64 *registers)
{
	send_new_caller(registers);
	return 0;
}

// Like `report_caller`, but also holds the thread until that probe is in place.
SEC("uprobe.s")
int await_caller(u64 *registers)
{
	if (send_new_caller(registers))
		hold_at_probe(WATCH_CALLS);
	return 0;
}

// As `await_caller`. A wait by turns comes after the call has been reported, so the engine moves the
// call's start. It could not move the call's counters, which a program that sleeps may not read.
SEC("uprobe.s")
int await_caller_by_turns(u64 *registers)
{
	if (!send_new_caller(registers))
		return 0;
	u32 watch = watch_of(current_task());
	if (watch & WATCH_COUNTERS)
		hold_at_probe(WATCH_CALLS);
	else
		hold_in_turns(watch >> WATCH_ACCOUNT_SHIFT, 0);
	return 0;
}
