// What the C workloads share.
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

// A function that keeps its own name and frame.
#define FRAME __attribute__((noipa))
#define ALWAYS_INLINE static inline __attribute__((always_inline))

#ifndef BURN_SCALE
#define BURN_SCALE 1
#endif

ALWAYS_INLINE long long clock_ns(clockid_t clock)
{
	struct timespec now;
	clock_gettime(clock, &now);
	return now.tv_sec * 1000000000LL + now.tv_nsec;
}

// Uses CPU time rather than wall time, so that a busy machine gives as many samples. A virtual
// machine that stalls takes no ticks but may be charged for the time, so a leap counts for little.
ALWAYS_INLINE void burn_ms(double ms)
{
	const long long leap = 2000000;
	long long left = ms * BURN_SCALE * 1e6, before = clock_ns(CLOCK_THREAD_CPUTIME_ID);
	while (left > 0) {
		for (int i = 0; i < 100000; i++)
			__asm__ volatile("");
		long long now = clock_ns(CLOCK_THREAD_CPUTIME_ID);
		left -= now - before < leap ? now - before : leap;
		before = now;
	}
}

// Goes straight on if standard input is closed.
ALWAYS_INLINE void wait_for_go(void)
{
	puts("ready");
	fflush(stdout);
	getchar();
}
