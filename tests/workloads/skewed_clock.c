// Preloaded, it puts the wall clock $SKEW_SECONDS ahead, as on a host that is out of time.
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now)
{
	int result = syscall(SYS_clock_gettime, clock, now);
	if (result == 0 && clock == CLOCK_REALTIME)
		now->tv_sec += atoi(getenv("SKEW_SECONDS"));
	return result;
}
