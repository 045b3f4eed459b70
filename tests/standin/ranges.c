/* NVIDIA's NVTX, which is only headers, for Python jobs. */
#include <nvtx3/nvToolsExt.h>

int range_push(const char *name) { return nvtxRangePushA(name); }

int range_pop(void) { return nvtxRangePop(); }
