// A library or program whose one function is NAME. Builds that differ only in NAME put different
// code at the same addresses. As a program it then execs its arguments.
#include <unistd.h>

#include "work.h"

#ifndef MS
#define MS 300
#endif

FRAME void NAME(void)
{
	volatile char locals[FRAME_SIZE];
	locals[0] = 0;
	burn_ms(MS);
	locals[1] = locals[0];
}

FRAME void entry(void) { NAME(); }

int main(int count, char **arguments)
{
	entry();
	return count > 1 ? execv(arguments[1], arguments + 1) : 0;
}
