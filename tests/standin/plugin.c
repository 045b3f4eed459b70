/* Built twice, so that the same code at the same address has another name. */
#include "standin.h"

#define QUOTED(name) #name
#define NAME(name) QUOTED(name)

void PLUGIN(void) { standin_kernel(NAME(PLUGIN), 7, 1009, 1, 1); }
