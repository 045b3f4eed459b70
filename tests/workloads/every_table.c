// A tiny library with something for each reader of ELF files: CPython's symbols, a Go table, an
// inlined function, a cold part, a mangled name, a constant, and calls through the linkage tables.

const unsigned long Py_Version = 0x030c00f0;
char _PyRuntime[8] = "xdebugpy", PyCode_Type[8], PyFunction_Type[8];
const char *schema = "aten::add(Tensor self) -> Tensor";

int step(int) __asm__("_ZN5model7Trainer4stepEi");
__attribute__((cold, noreturn)) void fail(void);

static inline int twice(volatile int number) { return 2 * number; }

int step(int number) {
    if (number < 0) fail();
    return twice(number);
}

#ifdef PYTHON
int _PyEval_EvalFrameDefault(int number) { return step(number) + 1; }
#else
int caller(int number) { return step(number) + 1; }
#endif

#ifdef GO
// The header, one name, one table of frame sizes, the functions, and one function's record.
__asm__(".pushsection .gopclntab, \"a\"\n"
        "0: .quad 0x08010000fffffff1, 1, 0, 0, 1f - 0b, 0, 0, 2f - 0b, 3f - 0b\n"
        "1: .asciz \"main.work\"\n"
        "2: .byte 0, 2, 4, 32, 60, 0\n"
        "3: .long 0, 4f - 3b, 64, 0\n"
        "4: .long 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0\n"
        ".popsection");
#endif
