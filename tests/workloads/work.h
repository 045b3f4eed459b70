// What the C workloads share.
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

// A function that keeps its own name and frame.
#define FRAME __attribute__((noipa))
#define ALWAYS_INLINE static inline __attribute__((always_inline))

ALWAYS_INLINE long long clock_ns(clockid_t clock)
{
	struct timespec now;
	clock_gettime(clock, &now);
	return now.tv_sec * 1000000000LL + now.tv_nsec;
}

// Uses CPU time rather than wall time, so that a busy machine gives as many samples.
ALWAYS_INLINE void burn_ms(double ms)
{
	long long end = clock_ns(CLOCK_THREAD_CPUTIME_ID) + (long long)(ms * 1e6);
	while (clock_ns(CLOCK_THREAD_CPUTIME_ID) < end)
		for (int i = 0; i < 100000; i++)
			__asm__ volatile("");
}

// Goes straight on if standard input is closed.
ALWAYS_INLINE void wait_for_go(void)
{
	puts("ready");
	fflush(stdout);
	getchar();
}
