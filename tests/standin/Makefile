# Builds the stand-in for one version of CUDA. tests/src/standin.rs runs this.
#   NVIDIA  the directory made by tests/setup/cupti.sh    VERSION  such as 13.0    OUT  where to build

CFLAGS = -std=gnu11 -O2 -g -Wall -Wextra -Werror -D_GNU_SOURCE -pthread \
	-isystem $(NVIDIA)/$(VERSION)/include -isystem $(NVIDIA)/nvtx/include
SONAME = libcupti.so.$(if $(filter 11.8,$(VERSION)),11.8,$(basename $(VERSION)))
COMMON = Makefile standin.h internal.h
JOB = -DCUPTI_SONAME='"$(SONAME)"' -rdynamic -Wl,-rpath,'$$ORIGIN'
# Stacks are tested on code as it is shipped, and with each function's frame in place.
FRAMES = -fomit-frame-pointer -fno-optimize-sibling-calls

.DELETE_ON_ERROR:

all: $(OUT)/job $(OUT)/scenes $(OUT)/cupti/$(SONAME) $(OUT)/walk \
	$(OUT)/libplugin_a.so $(OUT)/libplugin_b.so $(OUT)/libranges.so $(OUT)/libplain_client.so

$(OUT)/libcuda.so.1: driver.c parameters.c work.c truth.c $(COMMON)
	$(CC) $(CFLAGS) -shared -fPIC -Wl,-soname,libcuda.so.1 -o $@ $(filter %.c,$^) -ldl

# In a directory of its own, so that it is found only where a test means it to be.
$(OUT)/cupti/$(SONAME): cupti.c buffers.c records.c $(COMMON) $(OUT)/libcuda.so.1
	mkdir -p $(@D)
	$(CC) $(CFLAGS) -shared -fPIC -Wl,-soname,$(SONAME),-rpath,'$$ORIGIN/..' -o $@ \
		cupti.c buffers.c records.c $(OUT)/libcuda.so.1

$(OUT)/job: job.c $(COMMON) $(OUT)/libcuda.so.1
	$(CC) $(CFLAGS) $(JOB) -o $@ job.c $(OUT)/libcuda.so.1 -ldl

$(OUT)/scenes: scenes.c scenes_stacks.c scenes_load.c scenes_graphs.c scenes.h $(COMMON) $(OUT)/libcuda.so.1
	$(CC) $(CFLAGS) $(FRAMES) $(JOB) -o $@ $(filter %.c,$^) $(OUT)/libcuda.so.1 -ldl

$(OUT)/libplugin_%.so: plugin.c $(COMMON)
	$(CC) $(CFLAGS) $(FRAMES) -DPLUGIN=plugin_$* -shared -fPIC -o $@ plugin.c

$(OUT)/libranges.so: ranges.c $(COMMON)
	$(CC) $(CFLAGS) -shared -fPIC -o $@ ranges.c -ldl

$(OUT)/libplain_client.so: plain_client.c $(COMMON) $(OUT)/cupti/$(SONAME)
	$(CC) $(CFLAGS) -shared -fPIC -Wl,-z,nodelete -o $@ plain_client.c $(OUT)/cupti/$(SONAME)

$(OUT)/walk: walk.c $(COMMON)
	$(CC) $(CFLAGS) -Wl,-rpath,$(NVIDIA)/$(VERSION)/lib -o $@ walk.c $(NVIDIA)/$(VERSION)/lib/$(SONAME)
