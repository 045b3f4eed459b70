// lives CASE: forks, loads libraries or ends its main thread, in the way that CASE names.
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "work.h"

FRAME void inner(double ms) { burn_ms(ms); }

FRAME void *fork_children(void *unused)
{
	for (int i = 0; i < 20; i++) {
		if (!fork()) {
			inner(20);
			_exit(0);
		}
		wait(NULL);
	}
	return unused;
}

FRAME void *survivor(void *waits)
{
	if (waits) {
		usleep(100000);
		wait_for_go();
	}
	inner(400);
	return NULL;
}

FRAME void use_library(const char *path)
{
	void *library = dlopen(path, RTLD_NOW);
	void (*entry)(void) = dlsym(library, "entry");
	printf("at %lu\n", (unsigned long)entry >> 12);
	entry();
	dlclose(library);
}

int main(int count, char **arguments)
{
	pthread_t thread;
	const char *name = count > 1 ? arguments[1] : "";
	if (!strcmp(name, "fork")) {
		fork_children(NULL);
	} else if (!strcmp(name, "fork_from_thread")) {
		pthread_create(&thread, NULL, fork_children, NULL);
		pthread_join(thread, NULL);
	} else if (!strcmp(name, "libraries")) {
		for (int i = 2; i < count; i++)
			use_library(arguments[i]);
	} else {
		int ends_first = !strcmp(name, "main_ends_before");
		if (!ends_first)
			wait_for_go();
		pthread_create(&thread, NULL, survivor, ends_first ? &thread : NULL);
		pthread_exit(NULL);
	}
}
