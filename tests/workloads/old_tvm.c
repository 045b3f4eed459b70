// A model in the calling convention of TVM 0.8 to 0.19, written by hand, and a loop that calls it.
#include <stdint.h>

#include "work.h"

struct dl_tensor {
	void *data;
	int32_t device_type, device_id, dimensions;
	uint8_t code, bits;
	uint16_t lanes;
	int64_t *shape, *strides;
	uint64_t byte_offset;
};

enum { INTEGER = 0, DL_TENSOR = 7, ARRAY = 13 };

#define OPERATOR(name) \
	int32_t tvmgen_default_##name(void **values, int32_t *types, int32_t count, void *result, \
				      int32_t *result_type, void *resource)
#define BODY                                                                                      \
	{                                                                                         \
		(void)values, (void)types, (void)count, (void)result, (void)result_type, (void)resource; \
		burn_ms(1);                                                                       \
		return 0;                                                                         \
	}

#ifdef LIBRARY
FRAME OPERATOR(fused_nn_dense) BODY
FRAME OPERATOR(fused_nn_relu) BODY
#else
OPERATOR(fused_nn_dense);
OPERATOR(fused_nn_relu);

int main(void)
{
	int64_t matrix[] = { 100, 768 }, many[] = { 1, 2, 3, 4, 5, 6, 7 };
	struct dl_tensor input = { NULL, 1, 0, 2, 2, 32, 1, matrix, NULL, 0 };
	struct dl_tensor bytes = { NULL, 1, 0, 7, 0, 8, 1, many, NULL, 0 };
	struct dl_tensor broken = { NULL, 1, 0, 2, 2, 32, 1, (int64_t *)8, NULL, 0 };
	void *values[] = { &input, &bytes, (void *)3, &broken };
	int32_t types[] = { DL_TENSOR, ARRAY, INTEGER, DL_TENSOR };
	for (int call = 0; call < 20; call++) {
		tvmgen_default_fused_nn_dense(values, types, 3, NULL, NULL, NULL);
		tvmgen_default_fused_nn_relu(values, types, 1, NULL, NULL, NULL);
		tvmgen_default_fused_nn_relu(values + 3, types + 3, 1, NULL, NULL, NULL);
	}
}
#endif
