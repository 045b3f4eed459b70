// Reads the numbers that tie a node of the backward pass to the forward code that made it.
#pragma once

#include "python.h"

// Each entry of glibc's vector of a thread's storage is two words. The one before the first has the
// vector's length.
#define VECTOR_ENTRY_BYTES 16

GLOBAL int read_autograd(void)
{
	struct sample *sample = own_sample();
	if (!sample)
		return 0;
	struct stack_record *record = &sample->record;
	struct python *python = map_lookup(&pythons, &record->base.header.pid);
	if (!python || !python->autograd.module)
		return 0;
	u64 vector = user_word(record->thread_pointer + THREAD_POINTER_TO_VECTOR);
	u64 storage = user_word(vector + VECTOR_ENTRY_BYTES * python->autograd.module);
	if (user_word(vector - VECTOR_ENTRY_BYTES) < python->autograd.module || !storage || storage == ~0ULL)
		return 0;
	record->autograd.counter = storage + python->autograd.counter;
	record->autograd.next = user_word(record->autograd.counter);
	// The number follows the node's base class, which is a count of references or, in older releases,
	// a weak pointer to the node itself. A node that no code made has the largest number.
	u64 node = user_word(storage + python->autograd.node), head[4];
	if (node && !read_user(head, sizeof head, node))
		record->autograd.node = 1 + (head[1] == node ? head[3] : head[2]);
	return 0;
}
