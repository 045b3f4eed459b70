/* Jobs on the stand-in that each show one thing: scenes NAME NUMBER [NAME NUMBER]...
 *
 * The first scene that makes a CUDA call starts the driver, so NVTX can come before it.
 */
#include "scenes.h"

#include <cuda.h>
#include <dlfcn.h>
#include <nvtx3/nvToolsExt.h>
#include <pthread.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { STEP_US = 40000 };

static nvtxEventAttributes_t registered(nvtxDomainHandle_t domain, const char *text) {
    return (nvtxEventAttributes_t){.version = NVTX_VERSION,
                                   .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                   .messageType = NVTX_MESSAGE_TYPE_REGISTERED,
                                   .message.registered = nvtxDomainRegisterStringA(domain, text)};
}

FRAME void replay_graph(int graph) { standin_graph(graph); }

/* Each step opens a range, and launches a kernel and then a graph, any of which can be its marker.
 * The stand-in's count of steps changes just before the one that `marker` names. */
static void train(int steps, const char *marker) {
    nvtxRangePushA("epoch");
    nvtxDomainHandle_t domain = nvtxDomainCreateA("NCCL");
    nvtxEventAttributes_t reduce = registered(domain, "AllReduce");
    standin_begin_capture();
    standin_kernel("_Z5firstIfEvPT_", 7, 2003, 1, 1);
    standin_copy(8, 7, 3001, 4096);
    standin_kernel("node", 13, 5003, 1, 1);
    int graph = standin_end_capture();
    for (int step = 0; step < steps; step++) {
        char name[32];
        snprintf(name, sizeof name, "step %d", step);
        if (strcmp(marker, "nvtx") == 0)
            standin_step(step);
        nvtxRangePushA(name);
        if (strcmp(marker, "kernel") == 0)
            standin_step(step);
        standin_kernel("_Z5firstIfEvPT_", 7, 100003 + step, 1, 1);
        if (strcmp(marker, "graph") == 0)
            standin_step(step);
        replay_graph(graph);
        nvtxDomainRangePushEx(domain, &reduce);
        nvtxRangeId_t loading = nvtxRangeStartW(L"d\u00e9j\u00e0");
        standin_kernel("ncclDevKernel_AllReduce_Sum_f32_RING_LL", 21, 70001 + step, 1, 1);
        nvtxMarkA("stepped");
        nvtxRangePop();
        usleep(STEP_US);
        nvtxDomainRangePop(domain);
        nvtxRangeEnd(loading);
    }
    standin_synchronize();
}

static void play_nvtx(int steps) { train(steps, "nvtx"); }

static void play_kernel(int steps) { train(steps, "kernel"); }

static void play_graph(int steps) { train(steps, "graph"); }

/* NVTX promises these results whether or not anything is recording. */
static void play_depths(int depth) {
    for (int level = 0; level < depth; level++)
        CHECK(nvtxRangePushA("level") == level);
    while (depth-- > 0)
        CHECK(nvtxRangePop() == depth);
    CHECK(nvtxRangePop() < 0);
}

FRAME void allocate_weights(void) { standin_malloc(3 << 20); }

FRAME void allocate_scratch(void) { standin_free(standin_malloc(1 << 20)); }

static void *use_second_device(void *unused) {
    pthread_setname_np(pthread_self(), "second");
    standin_set_device(1);
    standin_kernel("on_second", 33, 4001, 1, 1);
    standin_stream_synchronize(33);
    return unused;
}

static void play_details(int rounds) {
    allocate_weights();
    for (int round = 0; round < rounds; round++) {
        allocate_scratch();
        standin_get_device();
        standin_copy(1, 7, 100000, 2000000);
        standin_pageable_upload(7, 400000, 2000000);
        standin_copy(10, 7, 50000, 2000000);
        standin_kernel("ncclKernel_AllGather", 21, 7001, 1, 1);
        standin_kernel("instant", 7, 0, 1, 1);
        standin_kernel("never_launched", 7, 1, 0, 1);
    }
    pthread_t second;
    CHECK(!pthread_create(&second, NULL, use_second_device, NULL) && !pthread_join(second, NULL));
    standin_synchronize();
}

/* The scenes that follow are played by this many children, and not by the parent. */
static void play_fork(int children) {
    for (int child = 0; child < children; child++)
        if (fork() == 0)
            return;
    for (int status; wait(&status) > 0;)
        CHECK(status == 0);
    exit(0);
}

static void play_ready(int) {
    CHECK(cuInit(0) == CUDA_SUCCESS);
    puts("ready");
}

static void play_line(int) {
    for (int byte; (byte = getchar()) != '\n' && byte != EOF;) {
    }
}

/* Becomes the command in SCENES_COMMAND. */
static void play_shell(int) { CHECK(!execlp("sh", "sh", "-c", getenv("SCENES_COMMAND"), NULL)); }

static void play_sleep(int milliseconds) { usleep(milliseconds * 1000); }

static void play_lent(int) {
    void *cupti = dlopen("$ORIGIN/cupti/" CUPTI_SONAME, RTLD_NOW);
    printf("lent %d\n", ((int (*)(void))dlsym(cupti, "standin_most_lent"))());
}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        void (*play)(int);
    } scenes[] = {
        {"stacks", play_stacks}, {"plugins", play_plugins},   {"nvtx", play_nvtx},
        {"kernel", play_kernel}, {"graph", play_graph},       {"depths", play_depths},
        {"burst", play_burst},   {"details", play_details},   {"busy", play_busy},
        {"fork", play_fork},     {"filtered", play_filtered}, {"ready", play_ready},
        {"line", play_line},     {"sleep", play_sleep},       {"_exit", _exit},
        {"shell", play_shell},   {"lent", play_lent},         {"capturing", play_capturing},
        {"slow-graph", play_slow_graph}, {"synchronize", play_synchronize},
        {"overlapping", play_overlapping},
    };
    setlinebuf(stdout);
    CHECK(dlopen("$ORIGIN/cupti/" CUPTI_SONAME, RTLD_NOW));
    for (int word = 1; word + 1 < argc; word += 2) {
        size_t scene = 0;
        while (strcmp(scenes[scene].name, argv[word]) != 0)
            CHECK(++scene < sizeof scenes / sizeof *scenes);
        scenes[scene].play(atoi(argv[word + 1]));
    }
    return 0;
}
