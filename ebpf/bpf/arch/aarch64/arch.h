// All that the programs know of arm64. The build puts this processor's folder on the include path.
#pragma once

// Indices into `struct user_pt_regs`, with which `struct pt_regs` begins.
enum { X0, X1, X2, X3, X4, X5, X6, X7, X28 = 28, X29, X30, REGISTER_SP, REGISTER_IP, REGISTER_FLAGS, REGISTER_COUNT };
enum { REGISTER_SYSTEM_CALL = REGISTER_COUNT + 1 };
enum { REGISTER_RESULT = X0, REGISTER_FIRST_ARGUMENT = X0, REGISTER_SECOND_ARGUMENT = X1 };
// The registers that can hold a program's own values come first, and are this many.
#define DATA_REGISTERS (X28 + 1)
#define ARGUMENT_REGISTERS 8
#define ARGUMENTS(all) { all[X0], all[X1], all[X2], all[X3], all[X4], all[X5], all[X6], all[X7] }
// How many arguments come before the first of a function that returns an object. Its address has a register of its own.
#define HIDDEN_ARGUMENTS 0
// These are for a function's entry: the address of an argument that did not fit in the registers,
// that of a large struct that is its second argument, and where it will return to.
#define STACK_ARGUMENT(sp, index) ((sp) + 8 * ((index) - ARGUMENT_REGISTERS))
#define SECOND_ARGUMENT_STRUCT(all) all[X1]
#define RETURN_ADDRESS(all) all[X30]
// Go's pointer to the running goroutine.
#define GO_RUNNING(all, thread_pointer) all[X28]
// Go keeps its caller's frame pointer there.
#define RED_ZONE 16
// Whether a watchpoint fires before its instruction has run.
#define WATCHPOINT_IS_EARLY 1
// The word that the instruction at a watchpoint writes.
#define WRITTEN_WORD(all, address) word_being_stored(all[REGISTER_IP])
// No `profd_unwind::ResultSite` is a conditional branch.
#define BRANCH_CONDITION(all) 0
// The C library's struct of a thread ends at the thread pointer, and its size differs between releases.
#define LARGEST_PTHREAD 4096
#define IS_PTHREAD_OF(pthread, thread_pointer) ((thread_pointer) - (pthread) < LARGEST_PTHREAD)
// glibc's thread control block has the vector of thread-local storage in its first word.
#define THREAD_POINTER_TO_VECTOR 0

// An address at the end of the thread's struct, or inside it. That is just above the thread's stack.
INLINE u64 thread_pointer(struct task_struct *task)
{
	u64 saved = task->thread.uw.tp_value, own_id = 0;
	read_kernel(&own_id, sizeof own_id, &task->clear_child_tid);
	// A program sets the register itself, and the kernel copies it only at a context switch. Until
	// the first, the address at which glibc keeps the thread's id must do.
	if (!IS_PTHREAD_OF(own_id, saved) && task->pid == current_task()->pid && user_int(own_id))
		return own_id;
	return saved;
}

// The registers that the thread has in user space, as `profd_unwind::PtRegs`.
INLINE void read_registers(u64 *registers, struct task_struct *task)
{
	read_kernel(registers, REGISTER_COUNT * sizeof(u64), task_registers(task));
	u32 vector_bytes = 0;
	if (FIELD_EXISTS(task->thread.vl))
		read_kernel(&vector_bytes, sizeof vector_bytes, &task->thread.vl);
	else
		read_kernel(&vector_bytes, sizeof vector_bytes, &task->thread.sve_vl);
	registers[REGISTER_FLAGS] = vector_bytes / sizeof(u64);
	// The kernel single-steps a copy of a probed instruction, in a page that has no unwind data.
	struct uprobe_task *probed = task->utask;
	if (probed && probed->xol_vaddr && registers[REGISTER_IP] - probed->xol_vaddr <= sizeof(u32))
		registers[REGISTER_IP] += probed->vaddr - probed->xol_vaddr;
}

// What the current thread is about to store, if the instruction at `ip` stores one whole register, once
// or as both halves of a pair. Otherwise 0.
INLINE u64 word_being_stored(u64 ip)
{
	const u32 mask = 0xfec00000, store = 0xf8000000, zero_register = 31;
	const u32 pair_mask = 0xfe400000, store_pair = 0xa8000000;
	u32 instruction = user_int(ip), source = instruction & 31;
	int is_twice = (instruction & pair_mask) == store_pair && (instruction >> 10 & 31) == source;
	u64 address = 0, word = 0;
	void *registers = task_registers(current_task());
	// Through memory, as the verifier allows no computed index into the registers.
	read_kernel(&address, sizeof address, &registers);
	if (((instruction & mask) == store || is_twice) && source != zero_register)
		read_kernel(&word, sizeof word, (u64 *)address + source);
	return word;
}

// Whether an interrupt handler is running, as opposed to the current task itself. If it interrupted
// user code, the task is in no system call. If it interrupted kernel code, it runs on a separate
// stack, so `local`, an address on the present stack, is outside the task's own. That ends with
// the task's registers, and its size depends on the size of a page.
INLINE int in_interrupt(struct task_struct *task, void *local)
{
	u64 here = 0, stack = 0, end = 0, *registers = task_registers(task);
	s32 system_call = 0;
	read_kernel(&here, sizeof here, &local);
	read_kernel(&stack, sizeof stack, &task->stack);
	read_kernel(&end, sizeof end, &registers);
	read_kernel(&system_call, sizeof system_call, registers + REGISTER_SYSTEM_CALL);
	return system_call < 0 || here - stack >= end - stack;
}

// A signal's frame is at the top of an alternate stack, and grows with the vector registers. It is
// recognised by the header of the floating-point state in it.
#define SIGNAL_FRAME_SMALLEST 4704
#define SIGNAL_FRAME_LARGEST (16 << 10)
#define SIGNAL_FRAME_TO_SAVED_SP 560
#define SIGNAL_FRAME_TO_HEADER 592
#define FP_STATE_HEADER (528ULL << 32 | 0x46508001)
#define SIGNAL_FRAME_PLACES ((SIGNAL_FRAME_LARGEST - SIGNAL_FRAME_SMALLEST) / 16)

// The stack pointer that a signal interrupted, if its frame is at that place below the alternate stack's top.
INLINE u64 sp_in_signal_frame(u64 top, u64 place)
{
	u64 frame = (top & ~15ULL) - SIGNAL_FRAME_SMALLEST - place * 16;
	return user_word(frame + SIGNAL_FRAME_TO_HEADER) == FP_STATE_HEADER ? user_word(frame + SIGNAL_FRAME_TO_SAVED_SP) : 0;
}

// The stack pointer in a `jmp_buf`, or 0. glibc hides it with the second of the two random words
// that the kernel gave the program.
INLINE u64 jump_buffer_sp(u64 buffer, u64 sp, u64 thread)
{
	const u64 saved_at = 104, farthest = 1 << 28, random = 25, entries = 24;
	u64 saved = user_word(buffer + saved_at), revealed = 0, entry[2];
	void *vector = &current_task()->mm->saved_auxv;
	for (int i = 0; i < entries && !revealed; i++)
		if (!read_kernel(entry, sizeof entry, vector + i * sizeof entry) && entry[0] == random)
			revealed = saved ^ user_word(entry[1] + sizeof(u64));
	return revealed - sp < farthest ? revealed : saved - sp < farthest ? saved : 0;
}
