/* Launches from stacks that are easy to confuse. Each kernel is named after a function that is on
 * its stack, and on no other kernel's. */
#include "scenes.h"

#include <alloca.h>
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

FRAME void launch(const char *name) { standin_kernel(name, 7, 1000 + strlen(name), 1, 1); }

FRAME void descend(int depth, const char *name) {
    depth > 0 ? descend(depth - 1, name) : launch(name);
}

/* These two differ in one return address, a hundred frames up. */
FRAME void from_left(void) { descend(100, __func__); }

FRAME void from_right(void) { descend(100, __func__); }

/* It launches with the same stack pointer whoever calls it. What lies in its own frame is left over
 * from the other caller, return addresses and all. */
FRAME void launch_at(char *bottom, const char *name) {
    char *volatile space = alloca((char *)__builtin_frame_address(0) - bottom);
    (void)space;
    launch(name);
}

FRAME void from_deep(char *bottom) { launch_at(bottom, __func__); }

FRAME void from_shallow(char *bottom) { launch_at(bottom, __func__); }

FRAME void step_down(char *bottom) {
    volatile char gap[4096];
    gap[0] = 0;
    from_deep(bottom);
    (void)gap;
}

FRAME void step_across(char *bottom) { from_shallow(bottom); }

FRAME void from_coroutine(void) { descend(3, __func__); }

FRAME void *from_thread(void *unused) {
    for (int round = 0; round < 50; round++)
        descend(round % 5, __func__);
    return unused;
}

/* Calls `launch` from code that has no unwind data and is in no file. */
FRAME void from_generated(void) {
    /* sub rsp, 8; call rsi; add rsp, 8; ret */
    static const char code[] = "\x48\x83\xec\x08\xff\xd6\x48\x83\xc4\x08\xc3";
    static void *page;
    if (!page) {
        page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        CHECK(!mprotect(memcpy(page, code, sizeof code), 4096, PROT_READ | PROT_EXEC));
    }
    ((void (*)(const char *, void (*)(const char *)))page)(__func__, launch);
}

static void run_coroutine(void) {
    static char stack[256 << 10];
    ucontext_t coroutine, back;
    getcontext(&coroutine);
    coroutine.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    coroutine.uc_link = &back;
    makecontext(&coroutine, from_coroutine, 0);
    swapcontext(&back, &coroutine);
}

void play_stacks(int rounds) {
    pthread_t threads[3];
    char *bottom = (char *)__builtin_frame_address(0) - (64 << 10);
    from_left();
    for (int index = 0; index < 3; index++)
        CHECK(!pthread_create(&threads[index], NULL, from_thread, NULL));
    for (int round = 0; round < rounds; round++) {
        from_left();
        from_right();
        /* Through one call, so that only the frame pointer tells the two apart. */
        for (volatile int turn = 0; turn < 4; turn++)
            (turn % 2 ? step_across : step_down)(bottom);
        from_generated();
        run_coroutine();
    }
    for (int index = 0; index < 3; index++)
        pthread_join(threads[index], NULL);
    standin_synchronize();
}

void play_plugins(int rounds) {
    for (volatile int round = 0; round < rounds; round++) {
        char path[32], name[16];
        snprintf(name, sizeof name, "plugin_%c", 'a' + round % 2);
        snprintf(path, sizeof path, "$ORIGIN/lib%s.so", name);
        void *plugin = dlopen(path, RTLD_NOW);
        CHECK(plugin);
        ((void (*)(void))dlsym(plugin, name))();
        dlclose(plugin);
    }
    standin_synchronize();
}
