/* The benchmark's baseline: a CUPTI client that asks for what profd does, and does nothing with it. */
#include <cupti.h>
#include <stdlib.h>

enum { BUFFER_BYTES = 1 << 19, BUFFER_RECORDS = 4096 };

static void on_call(void *, CUpti_CallbackDomain, CUpti_CallbackId, const void *) {}

static void on_request(uint8_t **buffer, size_t *bytes, size_t *records) {
    *buffer = malloc(*bytes = BUFFER_BYTES);
    *records = BUFFER_RECORDS;
}

static void on_completion(CUcontext, uint32_t, uint8_t *buffer, size_t, size_t) { free(buffer); }

int InitializeInjection(void) {
    CUpti_SubscriberHandle subscriber;
    return !(cuptiSubscribe(&subscriber, on_call, NULL) ||
             cuptiEnableDomain(1, subscriber, CUPTI_CB_DOMAIN_RUNTIME_API) ||
             cuptiEnableDomain(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API) ||
             cuptiActivityRegisterCallbacks(on_request, on_completion) ||
             cuptiActivityEnable(CUPTI_ACTIVITY_KIND_RUNTIME) ||
             cuptiActivityEnable(CUPTI_ACTIVITY_KIND_DRIVER) ||
             cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL));
}
