// calls SCENE: calls the functions named counted_* a known number of times, in awkward ways.
#include <csetjmp>
#include <cstring>
#include <stdexcept>
#include <sys/mman.h>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>
#include <vector>

#include "work.h"

static volatile long sink;
static jmp_buf landing;

ALWAYS_INLINE void sleep_ms(long ms)
{
	struct timespec time = { 0, ms * 1000000 };
	nanosleep(&time, NULL);
}

extern "C" {
FRAME void counted_leaf(void) { sink = 1; }

FRAME void counted_sleeper(long ms)
{
	sleep_ms(ms);
	sink = 1;
}

FRAME void counted_recursive(int depth)
{
	if (depth > 1)
		counted_recursive(depth - 1);
	else
		sleep_ms(20);
	sink = 1;
}

FRAME void counted_thrower(int round)
{
	if (round % 2)
		throw std::runtime_error("odd");
	sink = 1;
}

FRAME void counted_passer(int round)
{
	std::vector<int> cleaned_up(8);
	counted_thrower(round);
	sink = cleaned_up[0];
}

FRAME void counted_jumper(int round)
{
	if (round % 2)
		longjmp(landing, 1);
	sink = 1;
}

FRAME void untraced_sleeper(void)
{
	sleep_ms(10);
	sink = 1;
}

// Ends in a jump, so it has no `ret` of its own.
FRAME __attribute__((optimize("optimize-sibling-calls"))) void counted_tail(void)
{
	untraced_sleeper();
}

FRAME long counted_switch(long x)
{
	switch (x % 8) {
	case 0: return x * 3;
	case 1: return x + sink;
	case 2: sink = 7; return 1;
	case 3: return x ^ 55;
	case 4: sink = x; return 9;
	case 5: return x / 5;
	default: return -x;
	}
}

// The kernel cannot probe its first instruction.
FRAME void awkward_locked(long *count) { __sync_fetch_and_add(count, 1); }

// Older kernels would run a probed `vpor` as a jump.
typedef int lanes __attribute__((vector_size(16)));
FRAME __attribute__((target("avx"))) lanes awkward_avx(lanes a, lanes b) { return a | b; }

// Its own symbol is that of the code that chooses between the two.
__attribute__((target_clones("avx2", "default"))) void awkward_chosen(void) { sink = 1; }

FRAME void counted_toucher(long pages)
{
	char *memory = (char *)mmap(NULL, pages * 4096, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	madvise(memory, pages * 4096, MADV_NOHUGEPAGE);
	for (long page = 0; page < pages; page++)
		memory[page * 4096] = 1;
}

FRAME void counted_burner(void)
{
	burn_ms(10);
	sink = 1;
}

FRAME void train_step(long pages)
{
	counted_toucher(pages);
	counted_burner();
	counted_sleeper(10);
	sink = 1;
}
}

namespace model {
template <typename T> FRAME T scale(T x) { return x * 2 + sink; }
}

__attribute__((constructor)) static void before_main(void) { counted_leaf(); }

static void leaves(int count)
{
	while (count--)
		counted_leaf();
}

static void processes(void)
{
	leaves(1000);
	std::thread first(leaves, 200), second(leaves, 300);
	first.join();
	second.join();
	for (int child = 0; child < 3; child++)
		if (fork() == 0) {
			leaves(10);
			_exit(0);
		}
	while (wait(NULL) > 0)
		;
}

static void exceptions(void)
{
	static int caught;
	for (static int round; round < 10; round++)
		try {
			counted_passer(round);
		} catch (const std::runtime_error &) {
			caught++;
			sleep_ms(50);
		}
	static volatile int round, jumped;
	for (round = 0; round < 10; round = round + 1)
		if (setjmp(landing)) {
			jumped = jumped + 1;
			sleep_ms(50);
		} else {
			counted_jumper(round);
		}
	printf("escaped %d %d\n", caught, jumped);
}

// The call returns to the head of a loop, where a probe would fire on every round.
extern "C" void call_tail_before_a_loop(void);
__asm__(".pushsection .text\n"
	"call_tail_before_a_loop: push %rax; call counted_tail\n"
	"1: xor %eax, %eax; jnz 1b; pop %rax; ret\n"
	".popsection");

static void awkward(void)
{
	long count = 0;
	lanes bits = {};
	for (int round = 0; round < 10; round++) {
		awkward_locked(&count);
		bits = awkward_avx(bits, lanes{ 1 << round });
		awkward_chosen();
		call_tail_before_a_loop();
	}
	printf("awkward %ld %d\n", count, bits[0]);
}

// Prints how long `work` took by the program's own clock.
template <typename Work> static void timed(const char *name, Work work)
{
	long long start = clock_ns(CLOCK_MONOTONIC);
	work();
	printf("%s %lld\n", name, clock_ns(CLOCK_MONOTONIC) - start);
}

static void times(void)
{
	timed("recursive", [] { counted_recursive(50); });
	timed("parallel", [] {
		std::vector<std::thread> threads;
		for (int i = 0; i < 4; i++)
			threads.emplace_back(counted_sleeper, 300);
		for (auto &thread : threads)
			thread.join();
	});
	for (int round = 0; round < 3; round++) {
		timed("tail", [] { counted_tail(); sink = 1; });
		sleep_ms(50);
	}
	long sum = 0;
	for (long x = 0; x < 80; x++)
		sum += (sink = 0, counted_switch(x));
	printf("sum %ld %ld\n", labs(sum), (long)model::scale(1) + (long)model::scale(2.0));
}

int main(int count, char **arguments)
{
	const char *scene = count > 1 ? arguments[1] : "";
	wait_for_go();
	if (!strcmp(scene, "processes"))
		processes();
	if (!strcmp(scene, "many"))
		leaves(100000);
	if (!strcmp(scene, "exceptions"))
		exceptions();
	if (!strcmp(scene, "awkward"))
		awkward();
	if (!strcmp(scene, "times"))
		times();
	if (!strcmp(scene, "steps"))
		for (long step = 0; step < 6; step++)
			train_step(1000 * (step + 1));
	burn_ms(20);
}
