/* The stand-in for libcuda.so.1, and for the runtime on top of it. */
#include "internal.h"
#include "standin.h"

#include <dlfcn.h>
#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { STREAMS = 64, STREAM_GAP_NS = 1500 };

static const struct tool *_Atomic tool;
static atomic_int initialised_in, current_step = -1;
static atomic_uint last_correlation;
static atomic_bool is_torn_down;
static _Thread_local bool is_inside_tool;
static uint64_t latency_ns;

static pthread_mutex_t timeline = PTHREAD_MUTEX_INITIALIZER;
static uint64_t stream_end_ns[STREAMS], device_end_ns;

struct function {
    CUpti_CallbackDomain domain;
    CUpti_CallbackId id;
    const char *name, *versioned;
};

#define RUNTIME(name, version) \
    {CUPTI_CB_DOMAIN_RUNTIME_API, CUPTI_RUNTIME_TRACE_CBID_##name##version, #name, #name #version}
#define DRIVER(name) {CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_##name, #name, #name}

/* Each runtime function, and the driver function that it calls. */
enum api { LAUNCH, COPY, PEER_COPY, MEMSET, SYNCHRONIZE, APIS };
static const struct function functions[APIS][2] = {
    [LAUNCH] = {RUNTIME(cudaLaunchKernel, _v7000), DRIVER(cuLaunchKernel)},
    [COPY] = {RUNTIME(cudaMemcpyAsync, _v3020), DRIVER(cuMemcpyAsync)},
    [PEER_COPY] = {RUNTIME(cudaMemcpyPeerAsync, _v4000), DRIVER(cuMemcpyPeerAsync)},
    [MEMSET] = {RUNTIME(cudaMemsetAsync, _v3020), DRIVER(cuMemsetD8Async)},
    [SYNCHRONIZE] = {RUNTIME(cudaDeviceSynchronize, _v3020), DRIVER(cuCtxSynchronize)},
};

const char *standin_callback_name(CUpti_CallbackDomain domain, CUpti_CallbackId id) {
    for (int api = 0; api < APIS; api++)
        for (int layer = 0; layer < 2; layer++) {
            const struct function *function = &functions[api][layer];
            if (function->domain == domain && function->id == id)
                return function->versioned;
        }
    return NULL;
}

void standin_attach(const struct tool *attached) { tool = attached; }

bool standin_is_forked_child(void) { return initialised_in && initialised_in != getpid(); }

bool standin_is_torn_down(void) { return is_torn_down; }

static void tear_down(void) { is_torn_down = true; }

static void initialise(void) {
    const char *latency_ms = getenv("STANDIN_LATENCY_MS");
    latency_ns = (latency_ms ? strtoull(latency_ms, NULL, 10) : 30) * 1000000;
    initialised_in = getpid();
    atexit(tear_down);

    uint64_t start_ns = standin_now_ns();
    const char *path = getenv("CUDA_INJECTION64_PATH");
    if (path) {
        void *library = dlopen(path, RTLD_NOW);
        int (*inject)(void) = library ? (int (*)(void))dlsym(library, "InitializeInjection") : NULL;
        standin_forbid(!inject, "an injection library that does not load");
        is_inside_tool = true;
        standin_forbid(inject() != 1, "an InitializeInjection that does not return 1");
        is_inside_tool = false;
        /* Nothing promises that the driver keeps its handle. */
        dlclose(library);
    }
    standin_truth("init", "\"start_ns\":%" PRIu64, start_ns);
}

CUresult cuInit(unsigned flags) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    standin_forbid(is_inside_tool, "a CUDA call inside InitializeInjection or a callback");
    if (flags != 0)
        return CUDA_ERROR_INVALID_VALUE;
    if (standin_is_forked_child())
        return CUDA_ERROR_NOT_INITIALIZED;
    pthread_once(&once, initialise);
    return CUDA_SUCCESS;
}

void standin_step(int step) {
    current_step = step;
    standin_truth("step", "\"step\":%d", step);
}

static const char *offer_to_tool(const struct activity *activity) {
    const struct tool *attached = tool;
    return attached && attached->record(activity) ? "true" : "false";
}

static void submit(struct activity *work, const struct activity *call) {
    uint64_t duration_ns = work->end_ns, *stream_end = &stream_end_ns[work->stream % STREAMS];
    pthread_mutex_lock(&timeline);
    work->start_ns = standin_now_ns() + latency_ns;
    if (work->start_ns < *stream_end + STREAM_GAP_NS)
        work->start_ns = *stream_end + STREAM_GAP_NS;
    *stream_end = work->end_ns = work->start_ns + duration_ns;
    if (device_end_ns < work->end_ns)
        device_end_ns = work->end_ns;
    pthread_mutex_unlock(&timeline);

    work->correlation = call->correlation;
    const char *what = work->name ? "kernel" : work->copy_kind ? "copy" : "memset";
    standin_truth(what,
                  "\"traced\":%s,\"step\":%d,\"correlation\":%u,\"name\":\"%s\",\"device\":%u,"
                  "\"stream\":%u,\"launch_ns\":%" PRIu64 ",\"start_ns\":%" PRIu64
                  ",\"end_ns\":%" PRIu64 ",\"bytes\":%" PRIu64
                  ",\"copy_kind\":%d,\"grid\":[%d,%d,%d],\"block\":[%d,%d,%d]",
                  offer_to_tool(work), current_step, work->correlation,
                  work->name ? work->name : "", work->device, work->stream, call->start_ns,
                  work->start_ns, work->end_ns, work->bytes, work->copy_kind, work->grid[0],
                  work->grid[1], work->grid[2], work->block[0], work->block[1], work->block[2]);
}

static void wait_for_device(void) {
    pthread_mutex_lock(&timeline);
    struct timespec end = {device_end_ns / 1000000000, device_end_ns % 1000000000};
    pthread_mutex_unlock(&timeline);
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL) == EINTR) {
    }
}

static void call_back(const struct function *function, CUpti_CallbackData *data,
                      CUpti_ApiCallbackSite site) {
    static CUresult success = CUDA_SUCCESS;
    const struct tool *attached = tool;
    data->callbackSite = site;
    data->functionName = function->name;
    data->functionReturnValue = site == CUPTI_API_EXIT ? &success : NULL;
    is_inside_tool = true;
    if (attached)
        attached->callback(function->domain, function->id, data);
    is_inside_tool = false;
}

/* Makes a call from `first_layer` down. Until it is submitted, `work->end_ns` is its duration. A
 * driver call under a runtime call shares its id, and has callbacks but no record. */
static void call(enum api api, int first_layer, struct activity *work) {
    standin_forbid(cuInit(0) != CUDA_SUCCESS, "a CUDA call in a forked child");
    const struct function *outermost = &functions[api][first_layer];
    struct activity record = {
        .kind = first_layer ? CUPTI_ACTIVITY_KIND_DRIVER : CUPTI_ACTIVITY_KIND_RUNTIME,
        .callback = outermost->id,
        .correlation = ++last_correlation,
        .tid = gettid(),
    };
    uint64_t carried[2];
    CUpti_CallbackData data[2];
    for (int layer = first_layer; layer < 2; layer++) {
        data[layer] = (CUpti_CallbackData){.symbolName = work ? work->name : NULL,
                                           .contextUid = 1,
                                           .correlationData = &carried[layer],
                                           .correlationId = record.correlation};
        call_back(&functions[api][layer], &data[layer], CUPTI_API_ENTER);
    }
    record.start_ns = standin_now_ns();
    if (work)
        submit(work, &record);
    else
        wait_for_device();
    record.end_ns = standin_now_ns();
    standin_truth("call",
                  "\"traced\":%s,\"step\":%d,\"correlation\":%u,\"name\":\"%s\",\"tid\":%u,"
                  "\"start_ns\":%" PRIu64 ",\"end_ns\":%" PRIu64,
                  offer_to_tool(&record), current_step, record.correlation, outermost->name,
                  record.tid, record.start_ns, record.end_ns);
    for (int layer = 1; layer >= first_layer; layer--)
        call_back(&functions[api][layer], &data[layer], CUPTI_API_EXIT);
}

static void launch(int layer, const char *name, int stream, int duration_ns, int grid, int block) {
    call(LAUNCH, layer,
         &(struct activity){.kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL,
                            .name = name,
                            .stream = stream,
                            .end_ns = duration_ns,
                            .grid = {grid, 2, 3},
                            .block = {block, 4, 1}});
}

void standin_kernel(const char *name, int stream, int duration_ns, int grid_x, int block_x) {
    launch(0, name, stream, duration_ns, grid_x, block_x);
}

void standin_driver_kernel(const char *name, int stream, int duration_ns, int grid_x, int block_x) {
    launch(1, name, stream, duration_ns, grid_x, block_x);
}

void standin_copy(int kind, int stream, int duration_ns, int bytes) {
    bool is_peer = kind == CUPTI_ACTIVITY_MEMCPY_KIND_PTOP;
    CUpti_ActivityKind record = is_peer ? CUPTI_ACTIVITY_KIND_MEMCPY2 : CUPTI_ACTIVITY_KIND_MEMCPY;
    call(is_peer ? PEER_COPY : COPY, 0,
         &(struct activity){.kind = record,
                            .copy_kind = kind,
                            .device = is_peer,
                            .stream = stream,
                            .end_ns = duration_ns,
                            .bytes = bytes});
}

void standin_memset(int stream, int duration_ns, int bytes) {
    call(MEMSET, 0,
         &(struct activity){.kind = CUPTI_ACTIVITY_KIND_MEMSET,
                            .stream = stream,
                            .end_ns = duration_ns,
                            .bytes = bytes});
}

void standin_synchronize(void) { call(SYNCHRONIZE, 0, NULL); }
