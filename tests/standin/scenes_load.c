/* Jobs that keep the profiler, or an attach, under pressure. */
#include "scenes.h"

#include <dlfcn.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

enum { BURST_DEPTH = 100, BATCH = 10000, MOST_THREADS = 16 };

static long read_clock(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

/* Prints the CPU time of each batch. */
FRAME void burst(int depth, int launches) {
    if (depth > 0)
        return burst(depth - 1, launches);
    for (int batch = 0; batch < launches / BATCH; batch++) {
        long start_ns = read_clock(CLOCK_THREAD_CPUTIME_ID);
        for (int index = 0; index < BATCH; index++)
            standin_kernel("tiny", index % 32, 100, 1, 1);
        printf("batch %d %ld\n", BATCH, read_clock(CLOCK_THREAD_CPUTIME_ID) - start_ns);
    }
}

void play_burst(int launches) {
    burst(BURST_DEPTH, launches);
    standin_synchronize();
    char line[256];
    FILE *status = fopen("/proc/self/status", "re");
    while (fgets(line, sizeof line, status))
        if (strncmp(line, "VmHWM:", 6) == 0)
            fputs(line, stdout);
    fclose(status);
}

static void *launch_and_wait(void *stream) {
    for (;;) {
        standin_kernel("awaited", (intptr_t)stream, 1000, 1, 1);
        standin_stream_synchronize((intptr_t)stream);
    }
    return NULL;
}

/* Starts threads that are nearly always inside a CUDA call, and out of step with each other. */
void play_overlapping(int threads) {
    pthread_t thread;
    for (intptr_t stream = 0; stream < threads; stream++) {
        CHECK(!pthread_create(&thread, NULL, launch_and_wait, (void *)stream));
        usleep(7000);
    }
}

static atomic_bool is_over;
static _Thread_local volatile sig_atomic_t alarms;

static void on_alarm(int) { alarms++; }

/* Sleeps in one of several ways, and checks that the call behaves as if nobody had interfered. */
static void nap(int way, int queue) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static pthread_cond_t never = PTHREAD_COND_INITIALIZER;
    long start_ns = read_clock(CLOCK_MONOTONIC), end_ns = start_ns + 2000000;
    struct timespec end = {end_ns / 1000000000, end_ns % 1000000000};
    int alarms_before = alarms, result;
    errno = EDOM;
    if (way == 0) {
        result = usleep(2000);
    } else if (way == 1) {
        result = poll(NULL, 0, 2);
    } else if (way == 2) {
        result = epoll_wait(queue, &(struct epoll_event){0}, 1, 2);
    } else {
        pthread_mutex_lock(&lock);
        result = pthread_cond_clockwait(&never, &lock, CLOCK_MONOTONIC, &end) != ETIMEDOUT;
        pthread_mutex_unlock(&lock);
    }
    /* A signal for the process wakes a thread that may then find it taken by another. */
    if (alarms == alarms_before && !(way == 2 && errno == EINTR && getenv("SCENES_ALARMS")))
        CHECK(result == 0 && errno == EDOM && read_clock(CLOCK_MONOTONIC) >= end_ns);
}

static void *churn(void *number) {
    unsigned seed = (uintptr_t)number;
    int queue = epoll_create1(0), way = atoi(getenv("SCENES_WAY") ?: "0");
    sigset_t before = {0}, after = {0};
    pthread_sigmask(SIG_BLOCK, NULL, &before);
    while (!is_over) {
        for (int round = 0; round < 200; round++) {
            size_t bytes = 1 + rand_r(&seed) % (round % 50 ? 4096 : 1 << 20);
            char *volatile block = malloc(bytes);
            memset(block, round, bytes < 64 ? bytes : 64);
            free(block);
        }
        void *plugin = dlopen("$ORIGIN/libplugin_a.so", RTLD_NOW);
        ((void (*)(void))dlsym(plugin, "plugin_a"))();
        dlclose(plugin);
        nap(way, queue);
    }
    pthread_sigmask(SIG_BLOCK, NULL, &after);
    CHECK(memcmp(&before, &after, sizeof before) == 0);
    return NULL;
}

/* Until its input ends, threads allocate, load libraries, launch and nap. SCENES_WAY says how they
 * nap, and SCENES_ALARMS adds a signal every millisecond. */
void play_busy(int count) {
    pthread_t threads[MOST_THREADS];
    if (getenv("SCENES_ALARMS")) {
        signal(SIGALRM, on_alarm);
        setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL);
    }
    for (intptr_t index = 0; index < count; index++)
        CHECK(!pthread_create(&threads[index], NULL, churn, (void *)index));
    /* It does not wait in a call that an attach would take, so one of the busy threads is. */
    while (poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, 0) <= 0) {
        static int never;
        syscall(SYS_futex, &never, 0, 0, &(struct timespec){0, 10000000});
    }
    is_over = 1;
    for (int index = 0; index < count; index++)
        pthread_join(threads[index], NULL);
}

/* Forbids a call: with 0 an unused one, on pain of death, and with 1 memfd_create likewise. With 2
 * memfd_create fails. */
void play_filtered(int action) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, action ? SYS_memfd_create : SYS_reboot, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, action == 2 ? SECCOMP_RET_ERRNO | EPERM : SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, rules}));
}
