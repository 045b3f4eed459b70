// Functions with the symbols of PyTorch's operators, which launch kernels on the CUDA stand-in.
#include <dlfcn.h>

#include "work.h"

static void (*launch)(const char *name, int stream, int ns, int grid, int block);

namespace at::_ops {
struct mm { static void call(); };
struct linear { static void call(); };

FRAME void mm::call() { launch("gemm", 7, 5000, 1, 1); }

FRAME void linear::call()
{
	mm::call();
	launch("bias", 7, 300, 1, 1);
}
}

int main(void)
{
	void *driver = dlopen(getenv("STANDIN_DRIVER"), RTLD_NOW | RTLD_GLOBAL);
	dlopen(getenv("STANDIN_CUPTI"), RTLD_NOW | RTLD_GLOBAL);
	launch = (decltype(launch))dlsym(driver, "standin_kernel");
	for (int step = 0; step < 10; step++) {
		at::_ops::linear::call();
		at::_ops::mm::call();
		launch("outside", 7, 70000, 1, 1);
	}
	((void (*)(void))dlsym(driver, "standin_synchronize"))();
}
