// no_unwind_data CASE: runs code that has no unwind data, or wrong data, under main > outer.
// An earlier, deeper call leaves return addresses where that code then puts its frame.
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <unistd.h>

#include "work.h"

// Each saves and clobbers rbp, which its caller's frame depends on.
__asm__(".macro body\n"
	"push %rbp; push %rbx; sub $1000, %rsp; mov $7, %ebp; mov $4000000, %ebx\n"
	"1: dec %rbx; jnz 1b\n"
	"add $1000, %rsp; pop %rbx; pop %rbp; ret\n"
	".endm\n"
	".text\n"
	".globl assembly, assembly_end, wrong_data, aligning, endless\n"
	"assembly: body\n"
	"assembly_end:\n"
	"wrong_data: .cfi_startproc; body; .cfi_endproc\n"
	"aligning: push %rbp; mov %rsp, %rax; sub $1000, %rsp; and $-512, %rsp; mov %rax, 8(%rsp)\n"
	"mov $4000000, %ebp\n"
	"1: dec %rbp; jnz 1b\n"
	"mov 8(%rsp), %rsp; pop %rbp; ret\n"
	"endless: push %rbp; sub $1000, %rsp; mov $7, %ebp\n"
	"1: jmp 1b\n");
void assembly(void), wrong_data(void), aligning(void), endless(void);
extern char assembly_end[];

FRAME void stale_leaf(void) { __asm__ volatile(""); }

FRAME void stale(int depth)
{
	volatile char locals[40];
	locals[0] = 0;
	if (depth)
		stale(depth - 1);
	stale_leaf();
	locals[1] = locals[0];
}

FRAME void outer(void (*code)(void), int size)
{
	volatile char *sized = __builtin_alloca(size);
	long long end = clock_ns(CLOCK_THREAD_CPUTIME_ID) + 400000000;
	while (clock_ns(CLOCK_THREAD_CPUTIME_ID) < end) {
		stale(8);
		code();
	}
	sized[0] = 0;
}

static void *generate(int is_named)
{
	size_t size = assembly_end - (char *)assembly;
	void *code = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	memcpy(code, (void *)assembly, size);
	mprotect(code, size, PROT_READ | PROT_EXEC);
	if (is_named) {
		char path[64];
		snprintf(path, sizeof path, "/tmp/perf-%d.map", getpid());
		FILE *map = fopen(path, "w");
		fprintf(map, "%lx %zx jit: my kernel\n", (unsigned long)code, size);
		fclose(map);
		puts(path);
	}
	return code;
}

int main(int count, char **arguments)
{
	const char *name = count > 1 ? arguments[1] : "";
	void (*code)(void) = !strcmp(name, "assembly")	   ? assembly :
			     !strcmp(name, "wrong_data") ? wrong_data :
			     !strcmp(name, "aligning")   ? aligning :
			     !strcmp(name, "endless")    ? endless :
							     generate(!strcmp(name, "named"));
	signal(SIGVTALRM, _exit);
	if (code == endless)
		setitimer(ITIMER_VIRTUAL, &(struct itimerval){ .it_value.tv_usec = 400000 }, NULL);
	outer(code, count * 16);
}
