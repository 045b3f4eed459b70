// embedder LIBPYTHON SCRIPT ARGUMENT: loads CPython only after a line on standard input.
#include <dlfcn.h>

#include "work.h"

FRAME int host(const char *library, char **arguments)
{
	int (*python)(int, char **) = dlsym(dlopen(library, RTLD_NOW | RTLD_GLOBAL), "Py_BytesMain");
	return python(3, arguments);
}

int main(int count, char **arguments)
{
	wait_for_go();
	return count == 4 ? host(arguments[1], arguments + 1) : 2;
}
