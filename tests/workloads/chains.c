// chains CASE: spends its time under main > outer > middle > ..., in the way that CASE names.
#define _GNU_SOURCE
#include <alloca.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <ucontext.h>
#include <unistd.h>

#include "work.h"

#define MS 400

FRAME void inner(void) { burn_ms(MS); }

FRAME void recurse(int depth)
{
	volatile char locals[200];
	locals[0] = 0;
	if (depth > 1)
		recurse(depth - 1);
	else
		inner();
	locals[1] = locals[0];
}

FRAME void deep(void) { recurse(500); }
FRAME void too_deep(void) { recurse(6000); }

// Most of this frame's pages are never touched, so they cannot be read.
FRAME void large_frame(void)
{
	volatile char untouched[100 << 10];
	untouched[0] = 0;
	inner();
	untouched[1] = untouched[0];
}

FRAME void realigned(void)
{
	volatile char aligned[256] __attribute__((aligned(256)));
	volatile char *sized = alloca(getpid() % 64 + 64);
	sized[0] = aligned[0] = 0;
	inner();
	sized[1] = aligned[0];
}

FRAME void vdso(void)
{
	long long end = clock_ns(CLOCK_THREAD_CPUTIME_ID) + MS * BURN_SCALE * 1000000LL;
	while (clock_ns(CLOCK_THREAD_CPUTIME_ID) < end)
		for (int i = 0; i < 10000; i++)
			clock_ns(CLOCK_MONOTONIC);
}

FRAME void handler(int number)
{
	(void)number;
	inner();
}

static void raise_with(int flags)
{
	struct sigaction action = { .sa_handler = handler, .sa_flags = flags };
	sigaction(SIGUSR1, &action, NULL);
	raise(SIGUSR1);
}

FRAME void signalled(void) { raise_with(0); }

FRAME void alternate_stack(void)
{
	stack_t stack = { .ss_sp = malloc(1 << 16), .ss_size = 1 << 16 };
	sigaltstack(&stack, NULL);
	raise_with(SA_ONSTACK);
}

FRAME __attribute__((noreturn)) void finish(void)
{
	inner();
	exit(0);
}

// The call is its last instruction, so the return address lies in the next function.
FRAME void no_return(void) { finish(); }

FRAME void coroutine_body(void) { inner(); }

FRAME void coroutine(void)
{
	static ucontext_t home, away;
	getcontext(&away);
	away.uc_stack = (stack_t){ .ss_sp = malloc(1 << 16), .ss_size = 1 << 16 };
	away.uc_link = &home;
	makecontext(&away, coroutine_body, 0);
	swapcontext(&home, &away);
}

FRAME void three_quarters(void) { burn_ms(7.5); }
FRAME void one_quarter(void) { burn_ms(2.5); }

FRAME void split(void)
{
	for (int i = 0; i < 300; i++) {
		three_quarters();
		one_quarter();
	}
}

static const struct {
	const char *name;
	void (*run)(void);
} cases[] = {
#define CASE(name) { #name, name }
	CASE(inner), CASE(deep), CASE(too_deep), CASE(large_frame), CASE(realigned), CASE(vdso),
	CASE(signalled), CASE(alternate_stack), CASE(no_return), CASE(coroutine), CASE(split),
};

FRAME void middle(void (*run)(void)) { run(); }
FRAME void outer(void (*run)(void)) { middle(run); }

int main(int count, char **arguments)
{
	wait_for_go();
	for (size_t i = 0; count > 1 && i < sizeof cases / sizeof *cases; i++)
		if (!strcmp(arguments[1], cases[i].name)) {
			outer(cases[i].run);
			return 0;
		}
	return 2;
}
