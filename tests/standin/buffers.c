/* The stand-in's activity buffers, as unhelpful as CUPTI's documentation allows.
 *
 * Records go at random into one of two open buffers, so work may come before its call, and each
 * buffer is shuffled. One unfinished record holds back its whole buffer.
 */
#include "internal.h"
#include "standin.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LANES = 2, WORKER_PERIOD_US = 5000, FIRST_VERSION_TO_BEAR_DECLINING = 27 };

struct buffer {
    struct buffer *next;
    uint8_t *memory;
    size_t size, max_records, used, count;
    uint64_t ends_ns;
    struct activity activities[];
};

struct waiting {
    struct waiting *next;
    struct activity activity;
};

struct name {
    struct name *next;
    char text[];
};

/* `state` is held across the request callback, and `delivery` across the completion callback. */
static pthread_mutex_t state = PTHREAD_MUTEX_INITIALIZER, delivery = PTHREAD_MUTEX_INITIALIZER;
static _Atomic CUpti_BuffersCallbackRequestFunc request;
static _Atomic CUpti_BuffersCallbackCompleteFunc complete;
static struct buffer *held, *open_buffers[LANES], *idle_buffer;
static struct waiting *unfinished;
static struct name *names;
static atomic_size_t dropped, lent, most_lent;
static unsigned lane_seed, shuffle_seed;
static _Thread_local bool in_callback;

static bool has_late_records, keeps_idle_buffer;
static unsigned drop_every, kernels;

__attribute__((constructor)) static void read_settings(void) {
    has_late_records = getenv("STANDIN_LATE_RECORDS");
    keeps_idle_buffer = getenv("STANDIN_IDLE_BUFFER");
    drop_every = atoi(getenv("STANDIN_DROP_EVERY") ?: "0");
}

bool buffers_are_registered(void) { return request; }

bool buffers_in_callback(void) { return in_callback; }

size_t buffers_take_dropped(void) { return atomic_exchange(&dropped, 0); }

int standin_most_lent(void) { return most_lent; }

static void *allocate(size_t bytes) {
    void *memory = calloc(1, bytes);
    if (!memory)
        abort();
    return memory;
}

static const char *keep_name(const char *text) {
    for (struct name *name = names; name; name = name->next)
        if (strcmp(name->text, text) == 0)
            return name->text;
    struct name *name = allocate(sizeof *name + strlen(text) + 1);
    name->next = names;
    names = name;
    return strcpy(name->text, text);
}

static struct buffer *ask_for_buffer(void) {
    uint8_t *memory = NULL;
    size_t size = 0, max_records = 0;
    in_callback = true;
    request(&memory, &size, &max_records);
    in_callback = false;
    standin_forbid(!memory && CUPTI_API_VERSION < FIRST_VERSION_TO_BEAR_DECLINING,
                   "declining a buffer before CUDA 12.9");
    if (!memory)
        return NULL;
    standin_forbid((uintptr_t)memory % ACTIVITY_RECORD_ALIGNMENT != 0, "a misaligned buffer");
    standin_forbid(size < record_size(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL), "a tiny buffer");
    memset(memory, 0, size);
    size_t now_lent = lent += size;
    if (most_lent < now_lent)
        most_lent = now_lent;
    if (max_records == 0)
        max_records = size / sizeof(CUpti_ActivityAPI);
    struct buffer *buffer = malloc(sizeof *buffer + max_records * sizeof(struct activity));
    if (!buffer)
        abort();
    *buffer = (struct buffer){held, memory, size, max_records, 0, 0, 0};
    return held = buffer;
}

static void place(const struct activity *activity) {
    struct buffer **lane = &open_buffers[rand_r(&lane_seed) % LANES];
    size_t bytes = record_size(activity->kind);
    if (!*lane || (*lane)->count == (*lane)->max_records || (*lane)->used + bytes > (*lane)->size)
        *lane = ask_for_buffer();
    struct buffer *buffer = *lane;
    if (!buffer) {
        dropped++;
        return;
    }
    /* A real CUPTI starts to write a record when it takes its place. */
    *(uint32_t *)(buffer->memory + buffer->used) = activity->kind;
    buffer->activities[buffer->count++] = *activity;
    buffer->used += bytes;
    if (buffer->ends_ns < activity->end_ns)
        buffer->ends_ns = activity->end_ns;
}

void buffers_add(const struct activity *given) {
    struct activity activity = *given;
    pthread_mutex_lock(&state);
    if (activity.name)
        activity.name = keep_name(activity.name);
    if (request && keeps_idle_buffer && !idle_buffer)
        idle_buffer = ask_for_buffer();
    bool is_kernel = activity.kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
    if (is_kernel && drop_every && ++kernels % drop_every == 0) {
        dropped++;
    } else if (has_late_records && activity.end_ns > standin_now_ns()) {
        struct waiting *waiting = allocate(sizeof *waiting);
        *waiting = (struct waiting){unfinished, activity};
        unfinished = waiting;
    } else if (request) {
        place(&activity);
    }
    pthread_mutex_unlock(&state);
}

static void dump(const struct buffer *buffer) {
    const char *path = getenv("STANDIN_DUMP");
    if (!path)
        return;
    FILE *file = fopen(path, "ae");
    if (!file || !fwrite(&buffer->used, sizeof buffer->used, 1, file) ||
        !fwrite(buffer->memory, buffer->used, 1, file) || fclose(file) != 0) {
        perror(path);
        abort();
    }
}

static void hand_back(struct buffer *buffer, uint64_t now_ns) {
    uint8_t *next = buffer->memory;
    for (size_t left = buffer->count; left > 0; left--) {
        struct activity *chosen = &buffer->activities[rand_r(&shuffle_seed) % left];
        record_write(next, chosen, chosen->end_ns <= now_ns);
        next += record_size(chosen->kind);
        *chosen = buffer->activities[left - 1];
    }
    dump(buffer);
    in_callback = true;
    complete(NULL, 0, buffer->memory, buffer->size, buffer->used);
    in_callback = false;
    lent -= buffer->size;
    free(buffer);
}

enum reach { FULL_AND_FINISHED, FINISHED, EVERYTHING };

static void deliver(enum reach reach) {
    pthread_mutex_lock(&delivery);
    pthread_mutex_lock(&state);
    uint64_t now_ns = standin_now_ns();
    for (struct waiting **link = &unfinished, *waiting; request && (waiting = *link);) {
        if (reach == EVERYTHING || waiting->activity.end_ns <= now_ns) {
            place(&waiting->activity);
            *link = waiting->next;
            free(waiting);
        } else {
            link = &waiting->next;
        }
    }
    struct buffer *due = NULL;
    for (struct buffer **link = &held, *buffer; (buffer = *link);) {
        int lane = 0;
        while (lane < LANES && open_buffers[lane] != buffer)
            lane++;
        bool is_open = lane < LANES;
        if ((reach != EVERYTHING && (buffer->ends_ns > now_ns || buffer == idle_buffer)) ||
            (reach == FULL_AND_FINISHED && is_open)) {
            link = &buffer->next;
            continue;
        }
        if (is_open)
            open_buffers[lane] = NULL;
        if (buffer == idle_buffer)
            idle_buffer = NULL;
        *link = buffer->next;
        buffer->next = due;
        due = buffer;
    }
    pthread_mutex_unlock(&state);
    for (struct buffer *next; due; due = next) {
        next = due->next;
        hand_back(due, now_ns);
    }
    pthread_mutex_unlock(&delivery);
}

void buffers_flush(bool forced) { deliver(forced ? EVERYTHING : FINISHED); }

static void *work(void *unused) {
    for (;;) {
        usleep(WORKER_PERIOD_US);
        deliver(FULL_AND_FINISHED);
    }
    return unused;
}

static void start_worker(void) {
    pthread_t worker;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&worker, NULL, work, NULL))
        abort();
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_setname_np(worker, "cupti-worker");
}

void buffers_register(CUpti_BuffersCallbackRequestFunc requested,
                      CUpti_BuffersCallbackCompleteFunc completed) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    complete = completed;
    request = requested;
    if (!getenv("STANDIN_NO_WORKER"))
        pthread_once(&once, start_worker);
}

/* Whatever was not flushed is lost, and the names of kernels turn to nonsense. */
void buffers_forget(void) {
    pthread_mutex_lock(&delivery);
    pthread_mutex_lock(&state);
    request = NULL;
    held = idle_buffer = NULL;
    unfinished = NULL;
    memset(open_buffers, 0, sizeof open_buffers);
    for (; names; names = names->next)
        memset(names->text, '?', strlen(names->text));
    pthread_mutex_unlock(&state);
    pthread_mutex_unlock(&delivery);
}
