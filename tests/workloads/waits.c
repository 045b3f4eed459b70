// waits CASE: waits in the way that CASE names, and prints how many nanoseconds that took.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "work.h"

static int channel[2];
static pthread_mutex_t held = PTHREAD_MUTEX_INITIALIZER;

FRAME void nap(void) { usleep(600000); }
FRAME void blink(void) { usleep(20); }
FRAME void compute(void) { burn_ms(400); }

FRAME void receive(void)
{
	char byte;
	if (read(channel[0], &byte, 1) != 1)
		exit(1);
}

FRAME void *sender(void *unused)
{
	pthread_setname_np(pthread_self(), "sender");
	burn_ms(200);
	return write(channel[1], "", 1) == 1 ? unused : NULL;
}

FRAME void *rival(void *unused)
{
	compute();
	return unused;
}

FRAME void *deadlocked(void *unused)
{
	pthread_mutex_lock(&held);
	return unused;
}

FRAME void handler(int number) { deadlocked(&number); }

FRAME void *crashed(void *unused)
{
	sigaltstack(&(stack_t){ .ss_sp = malloc(1 << 15), .ss_size = 1 << 15 }, NULL);
	sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = handler, .sa_flags = SA_ONSTACK }, NULL);
	raise(SIGUSR1);
	return unused;
}

int main(int count, char **arguments)
{
	pthread_t thread;
	const char *name = count > 1 ? arguments[1] : "";
	if (pipe(channel))
		return 1;
	if (!strcmp(name, "hung")) {
		pthread_mutex_lock(&held);
		pthread_create(&thread, NULL, crashed, NULL);
		wait_for_go();
	}
	// More switches than get a stack of their own.
	for (int i = 0; !strcmp(name, "nap_after_burst") && i < 2000; i++)
		blink();

	long long start = clock_ns(CLOCK_MONOTONIC);
	if (!strncmp(name, "nap", 3)) {
		nap();
	} else if (!strcmp(name, "pipe")) {
		pthread_create(&thread, NULL, sender, NULL);
		receive();
	} else if (!strcmp(name, "one_cpu")) {
		cpu_set_t cpus;
		CPU_ZERO(&cpus);
		CPU_SET(sched_getcpu(), &cpus);
		sched_setaffinity(0, sizeof cpus, &cpus);
		pthread_create(&thread, NULL, rival, NULL);
		compute();
	} else {
		compute();
	}
	printf("took %lld\n", clock_ns(CLOCK_MONOTONIC) - start);
}
