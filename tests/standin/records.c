/* Lays activities out as the newest structs of the headers that this is compiled against. */
#include "internal.h"

#include <string.h>
#include <unistd.h>

#if CUPTI_API_VERSION >= 130000
typedef CUpti_ActivityKernel10 kernel_record;
typedef CUpti_ActivityMemcpy6 copy_record;
#else
typedef CUpti_ActivityKernel9 kernel_record;
typedef CUpti_ActivityMemcpy5 copy_record;
#endif

size_t record_size(CUpti_ActivityKind kind) {
    switch (kind) {
    case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL:
        return sizeof(kernel_record);
    case CUPTI_ACTIVITY_KIND_MEMCPY:
        return sizeof(copy_record);
    case CUPTI_ACTIVITY_KIND_MEMCPY2:
        return sizeof(CUpti_ActivityMemcpyPtoP4);
    case CUPTI_ACTIVITY_KIND_MEMSET:
        return sizeof(CUpti_ActivityMemset4);
    case CUPTI_ACTIVITY_KIND_RUNTIME:
    case CUPTI_ACTIVITY_KIND_DRIVER:
        return sizeof(CUpti_ActivityAPI);
    default:
        return 0;
    }
}

#define COMMON \
    .kind = activity->kind, .start = start, .end = end, .correlationId = activity->correlation
#define WORK COMMON, .deviceId = activity->device, .contextId = 1, .streamId = activity->stream
#define COPY \
    WORK, .copyKind = activity->copy_kind, .srcKind = source, .dstKind = destination, \
          .bytes = activity->bytes

void record_write(uint8_t *place, const struct activity *activity, bool has_ended) {
    uint64_t start = has_ended ? standin_wall_ns(activity->start_ns) : 0;
    uint64_t end = has_ended ? standin_wall_ns(activity->end_ns) : 0;
    int source = activity->copy_kind == CUPTI_ACTIVITY_MEMCPY_KIND_HTOD
                     ? CUPTI_ACTIVITY_MEMORY_KIND_PINNED
                     : CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
    int destination = activity->copy_kind == CUPTI_ACTIVITY_MEMCPY_KIND_DTOH
                          ? CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE
                          : CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
    switch (activity->kind) {
    case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL:
        *(kernel_record *)place = (kernel_record){
            WORK,
            .name = activity->name,
            .gridX = activity->grid[0],
            .gridY = activity->grid[1],
            .gridZ = activity->grid[2],
            .blockX = activity->block[0],
            .blockY = activity->block[1],
            .blockZ = activity->block[2],
            .registersPerThread = 40,
            .staticSharedMemory = 1024,
            .dynamicSharedMemory = 512,
        };
        break;
    case CUPTI_ACTIVITY_KIND_MEMCPY:
        *(copy_record *)place = (copy_record){COPY};
        break;
    case CUPTI_ACTIVITY_KIND_MEMCPY2:
        *(CUpti_ActivityMemcpyPtoP4 *)place =
            (CUpti_ActivityMemcpyPtoP4){COPY, .srcDeviceId = 1, .srcContextId = 1, .dstContextId = 2};
        break;
    case CUPTI_ACTIVITY_KIND_MEMSET:
        *(CUpti_ActivityMemset4 *)place = (CUpti_ActivityMemset4){WORK, .bytes = activity->bytes};
        break;
    default:
        *(CUpti_ActivityAPI *)place = (CUpti_ActivityAPI){
            COMMON, .cbid = activity->callback, .processId = getpid(), .threadId = activity->tid};
    }
}
