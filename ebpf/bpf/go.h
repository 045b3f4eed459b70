// Finds the stack of the goroutine that a thread is running. The offsets are of `runtime.g`.
#pragma once

#include "kernel.h"

enum { GO_STACK_LOW = 0, GO_STACK_HIGH = 8, GO_MACHINE = 48 };
// The words of `runtime.m` among which releases have put `curg`.
enum { GO_CURRENT_FIRST = 20, GO_CURRENT_LAST = 28 };

// 0 unless this is a Go thread that has one.
GLOBAL u64 current_goroutine(u64 thread_pointer)
{
	// Go keeps a pointer to `g` just under the thread pointer. Its `m` starts with its own `g0`.
	u64 running = user_word(thread_pointer - 8);
	u64 machine = running ? user_word(running + GO_MACHINE) : 0;
	if (!machine || user_word(user_word(machine) + GO_MACHINE) != machine)
		return 0;
	for (int word = GO_CURRENT_FIRST; word <= GO_CURRENT_LAST; word++) {
		u64 candidate = user_word(machine + 8 * word);
		if (candidate && user_word(candidate + GO_MACHINE) == machine)
			return candidate;
	}
	return 0;
}
