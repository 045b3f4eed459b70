// The few kernel types and helpers that the programs use. The loader relocates field offsets.
#pragma once

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int s32;
typedef long long s64;

#define SEC(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
// The verifier checks a global function once, however often a loop calls it.
#define GLOBAL __attribute__((noinline))
#define RELOCATED __attribute__((preserve_access_index))
#define FIELD_EXISTS(field) __builtin_preserve_field_info(field, 2)
// Keeps the compiler from moving or dropping a bounds check that the verifier needs.
#define OPAQUE(value) asm volatile("" : "+r"(value))

// Runs `step` that many times and gives 1, or stops and gives 0 as soon as `step` gives 0.
#define AT_MOST(times, step)                                  \
	({                                                    \
		int goes_on = 1;                              \
		for (u32 i = 0; i < (times) && goes_on; i++)  \
			goes_on = (step) != 0;                \
		goes_on;                                      \
	})
// The verifier follows each round of a loop, which takes time whenever the programs are loaded. So a
// long loop calls a global function that makes this many rounds.
#define BATCH 32
#define BATCHES(rounds) (((rounds) + BATCH - 1) / BATCH)

#define MAP(name, kind, key_type, value_type, entries) \
	struct {                                       \
		int (*type)[kind];                     \
		int (*max_entries)[entries];           \
		key_type *key;                         \
		value_type *value;                     \
	} name SEC(".maps")
// The loader sets a ring's size.
#define RING(name)                        \
	struct {                          \
		int (*type)[27];          \
		int (*max_entries)[4096]; \
	} name SEC(".maps")

enum { HASH = 1, ARRAY = 2, PERF_EVENT_ARRAY = 4, PERCPU_ARRAY = 6, LRU_HASH = 9, ARRAY_OF_MAPS = 12 };
enum { RING_NO_WAKEUP = 1, RING_FORCE_WAKEUP = 2 };
enum { RING_USED = 0, RING_SIZE = 1 };
enum { PF_EXITING = 0x4, PF_IO_WORKER = 0x10, PF_FORKNOEXEC = 0x40, PF_KTHREAD = 0x200000 };

static void *(*map_lookup)(void *map, const void *key) = (void *)1;
static long (*map_update)(void *map, const void *key, const void *value, u64 flags) = (void *)2;
static long (*map_delete)(void *map, const void *key) = (void *)3;
static u64 (*monotonic_ns)(void) = (void *)5;
static u32 (*random)(void) = (void *)7;
static u32 (*current_cpu)(void) = (void *)8;
// Debian's 6.12 refuses the newer bpf_perf_event_read_value to some of these programs.
static s64 (*read_counter)(void *map, u64 index) = (void *)22;
static long (*get_stack)(void *ctx, void *to, u32 size, u64 flags) = (void *)67;
static long (*read_user)(void *to, u32 size, u64 from) = (void *)112;
static long (*read_kernel)(void *to, u32 size, const void *from) = (void *)113;
static long (*read_user_string)(void *to, u32 size, u64 from) = (void *)114;
static long (*seq_write)(void *file, const void *data, u32 size) = (void *)127;
static long (*ring_output)(void *ring, void *data, u64 size, u64 flags) = (void *)130;
static void *(*ring_reserve)(void *ring, u64 size, u64 flags) = (void *)131;
static void (*ring_submit)(void *data, u64 flags) = (void *)132;
static void (*ring_discard)(void *data, u64 flags) = (void *)133;
static u64 (*ring_query)(void *ring, u64 what) = (void *)134;
static long (*get_task_stack)(void *task, void *to, u32 size, u64 flags) = (void *)141;
static struct task_struct *(*current_task)(void) = (void *)158;
static long (*format)(char *to, u32 size, const char *pattern, u64 *values, u32 bytes) = (void *)165;
static u64 (*attach_cookie)(void *ctx) = (void *)174;
static void *(*task_registers)(struct task_struct *task) = (void *)175;
static long (*find_area)(struct task_struct *task, u64 address, void *callback, void *context, u64 flags) = (void *)180;
static long (*repeat)(u32 times, void *callback, void *context, u64 flags) = (void *)181;
static long (*read_task)(void *to, u32 size, u64 from, struct task_struct *task, u64 flags) = (void *)191;

#include <thread_struct.h>

struct ns_common { u32 inum; } RELOCATED;
struct pid_namespace { struct ns_common ns; } RELOCATED;
struct upid { int nr; struct pid_namespace *ns; } RELOCATED;
struct pid { u32 level; struct upid numbers[1]; } RELOCATED;
struct mm_struct { unsigned long start_stack, start_code, end_code, start_brk, brk, env_start, env_end, saved_auxv[1]; } RELOCATED;
struct uprobe_task { unsigned long vaddr, xol_vaddr; } RELOCATED;
struct cfs_rq { int throttle_count; } RELOCATED;
struct sched_entity { struct cfs_rq *cfs_rq; } RELOCATED;
typedef struct { int counter; } RELOCATED atomic_t;
struct signal_struct { atomic_t live; struct mm_struct *oom_mm; } RELOCATED;
struct super_block { u32 s_dev; unsigned long s_magic; } RELOCATED;
struct inode { struct super_block *i_sb; s64 i_size; } RELOCATED;
struct file { struct inode *f_inode; } RELOCATED;
struct vm_area_struct { unsigned long vm_start, vm_pgoff; struct file *vm_file; } RELOCATED;
typedef struct { u32 val; } RELOCATED kuid_t;
typedef struct { u32 val; } RELOCATED kgid_t;
struct cred { kuid_t uid, suid, euid; kgid_t gid, sgid, egid; } RELOCATED;

struct task_struct {
	u32 __state;
	u32 flags;
	int pid, tgid, exit_code;
	char comm[16];
	void *stack;
	struct task_struct *group_leader;
	struct pid *thread_pid;
	struct mm_struct *mm;
	struct signal_struct *signal;
	const struct cred *cred;
	struct sched_entity se;
	struct thread_struct thread;
	struct uprobe_task *utask;
	int *clear_child_tid;
	unsigned long sas_ss_sp, sas_ss_size;
} RELOCATED;

struct bpf_iter_meta { struct seq_file *seq; } RELOCATED;
struct bpf_iter__task { struct bpf_iter_meta *meta; struct task_struct *task; } RELOCATED;

INLINE void *scratch(void *map)
{
	u32 first = 0;
	return map_lookup(map, &first);
}

// Reads the job's memory. Both functions give 0 if the memory cannot be read.
INLINE u64 user_word(u64 address)
{
	u64 value = 0;
	read_user(&value, sizeof value, address);
	return value;
}

INLINE s32 user_int(u64 address)
{
	s32 value = 0;
	read_user(&value, sizeof value, address);
	return value;
}

// The kernel offers the helpers that read memory only to GPL-compatible programs.
char licence[] SEC("license") = "GPL";
