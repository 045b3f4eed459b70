/* The scenes that scenes.c can play. Each takes a number. */
#pragma once

#include "standin.h"

#include <stdio.h>
#include <stdlib.h>

#define FRAME __attribute__((noipa))
#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))

void play_stacks(int rounds);
void play_plugins(int rounds);
void play_burst(int launches);
void play_overlapping(int threads);
void play_capturing(int steps);
void play_slow_graph(int steps);
void play_synchronize(int stream);
void play_busy(int threads);
void play_filtered(int action);
