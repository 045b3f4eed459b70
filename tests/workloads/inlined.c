// A function that is inlined into its caller. Tests know the line of its loop.
#include "work.h"

ALWAYS_INLINE void folded_in(void)
{
	for (int i = 0; i < 1000000; i++) __asm__ volatile(""); // THE LOOP
}

static FRAME void hidden(void)
{
	long long end = clock_ns(CLOCK_THREAD_CPUTIME_ID) + 400000000;
	while (clock_ns(CLOCK_THREAD_CPUTIME_ID) < end)
		folded_in();
}

FRAME void exported(void) { hidden(); }

int main(void) { exported(); }
