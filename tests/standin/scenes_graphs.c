/* Jobs that capture graphs beside other work, and whose graphs run for long. */
#include "scenes.h"

#include <pthread.h>
#include <unistd.h>

enum { STEP_US = 20000, SLOW_NODE_NS = 1500000000 };

static void *launch_into_capture(void *unused) {
    standin_kernel("marker", 13, 1009, 1, 1);
    standin_driver_kernel("marker", 13, 1013, 1, 1);
    return unused;
}

/* Streams 7 and 13 are being captured throughout, by two threads, while stream 21 does the steps. */
void play_capturing(int steps) {
    standin_begin_stream_capture(7);
    standin_kernel("first", 7, 1003, 1, 1);
    standin_stream_awaits(13, 7);
    standin_stream_awaits(21, 22);
    for (int step = 0; step < steps; step++) {
        standin_step(step);
        (step % 2 ? standin_kernel : standin_driver_kernel)("marker", 21, 100003 + step, 1, 1);
        standin_kernel("marker", 7, 1007, 1, 1);
        standin_copy(8, 13, 3001, 4096);
        standin_memset(7, 3001, 4096);
        standin_memset(21, 2003, 4096);
        pthread_t other;
        CHECK(!pthread_create(&other, NULL, launch_into_capture, NULL) && !pthread_join(other, NULL));
        usleep(STEP_US);
    }
    standin_end_stream_capture(7);
    standin_step(steps);
    standin_kernel("marker", 13, 5003, 1, 1);
    standin_synchronize();
}

/* Each step is a graph whose second node runs for long. */
void play_slow_graph(int steps) {
    standin_begin_capture();
    standin_kernel("quick", 7, 1003, 1, 1);
    standin_kernel("slow", 13, SLOW_NODE_NS, 1, 1);
    standin_kernel("last", 13, 1009, 1, 1);
    int graph = standin_end_capture();
    for (int step = 0; step < steps; step++) {
        standin_step(step);
        standin_graph(graph);
    }
}

void play_synchronize(int stream) { standin_stream_synchronize(stream); }
