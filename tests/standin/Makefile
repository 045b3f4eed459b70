# Builds the stand-in for one version of CUDA. tests/src/standin.rs runs this.
#   NVIDIA  a directory made by tests/setup/cupti.sh    MAJOR  12 or 13    OUT  where to build

CFLAGS = -std=gnu11 -O2 -g -Wall -Wextra -Werror -D_GNU_SOURCE -pthread -isystem $(NVIDIA)/include
SONAME = libcupti.so.$(MAJOR)
COMMON = Makefile standin.h internal.h

.DELETE_ON_ERROR:

all: $(OUT)/job $(OUT)/cupti/$(SONAME) $(OUT)/walk

$(OUT)/libcuda.so.1: driver.c truth.c $(COMMON)
	$(CC) $(CFLAGS) -shared -fPIC -Wl,-soname,libcuda.so.1 -o $@ driver.c truth.c -ldl

# In a directory of its own, so that it is found only where a test means it to be.
$(OUT)/cupti/$(SONAME): cupti.c buffers.c records.c $(COMMON) $(OUT)/libcuda.so.1
	mkdir -p $(@D)
	$(CC) $(CFLAGS) -shared -fPIC -Wl,-soname,$(SONAME),-rpath,'$$ORIGIN/..' -o $@ \
		cupti.c buffers.c records.c $(OUT)/libcuda.so.1

$(OUT)/job: job.c $(COMMON) $(OUT)/libcuda.so.1
	$(CC) $(CFLAGS) -DCUPTI_SONAME='"$(SONAME)"' -rdynamic -Wl,-rpath,'$$ORIGIN' -o $@ \
		job.c $(OUT)/libcuda.so.1 -ldl

$(OUT)/walk: walk.c $(COMMON)
	$(CC) $(CFLAGS) -Wl,-rpath,$(NVIDIA)/lib -o $@ walk.c $(NVIDIA)/lib/$(SONAME)
