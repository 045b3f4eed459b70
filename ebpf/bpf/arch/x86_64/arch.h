// All that the programs know of x86-64. The build puts this processor's folder on the include path.
#pragma once

// Indices into `struct pt_regs`.
enum {
	R15, R14, R13, R12, RBP, RBX, R11, R10, R9, R8, RAX, RCX, RDX, RSI, RDI,
	REGISTER_SYSTEM_CALL, REGISTER_IP, CS, REGISTER_FLAGS, REGISTER_SP, SS,
	REGISTER_COUNT,
};
enum { REGISTER_RESULT = RAX, REGISTER_FIRST_ARGUMENT = RDI, REGISTER_SECOND_ARGUMENT = RSI };
// The registers that can hold a program's own values come first, and are this many.
#define DATA_REGISTERS (RDI + 1)
#define ARGUMENT_REGISTERS 6
#define ARGUMENTS(all) { all[RDI], all[RSI], all[RDX], all[RCX], all[R8], all[R9] }
// How many arguments come before the first of a function that returns an object: that object's address.
#define HIDDEN_ARGUMENTS 1
// These are for a function's entry: the address of an argument that did not fit in the registers,
// that of a large struct that is its second argument, and where it will return to.
#define STACK_ARGUMENT(sp, index) ((sp) + 8 * (1 + (index) - ARGUMENT_REGISTERS))
#define SECOND_ARGUMENT_STRUCT(all) STACK_ARGUMENT(all[REGISTER_SP], ARGUMENT_REGISTERS)
#define RETURN_ADDRESS(all) user_word(all[REGISTER_SP])
// Go's pointer to the running goroutine.
#define GO_RUNNING(all, thread_pointer) user_word((thread_pointer) - 8)
// Whether a watchpoint fires before its instruction has run.
#define WATCHPOINT_IS_EARLY 0
#define IS_PTHREAD_OF(pthread, thread_pointer) ((pthread) == (thread_pointer))
// The word that the instruction at a watchpoint writes.
#define WRITTEN_WORD(all, address) user_word(address)
// The carry, parity, zero, sign and overflow flags as a number, for `profd_unwind::ResultSite`.
#define BRANCH_CONDITION(all) \
	((all[REGISTER_FLAGS] & 1) | (all[REGISTER_FLAGS] >> 1 & 2) | (all[REGISTER_FLAGS] >> 4 & 12) | (all[REGISTER_FLAGS] >> 7 & 16))
#define RED_ZONE 128
#define KERNEL_STACK_SIZE (16 << 10)

// The kernel puts the floating-point state at the top of an alternate stack, aligned to 64 bytes,
// and the signal frame under it. These are distances from that state down to fields of the frame.
#define FP_STATE_ALIGNMENT 64ULL
#define FP_STATE_LARGEST (16 << 10)
#define FP_STATE_TO_ITS_POINTER 224
#define FP_STATE_TO_SAVED_SP 288
#define SIGNAL_FRAME_PLACES (FP_STATE_LARGEST / FP_STATE_ALIGNMENT)

// The stack pointer that a signal interrupted, if its frame is at that place below the alternate stack's top.
INLINE u64 sp_in_signal_frame(u64 top, u64 place)
{
	u64 state = (top & ~(FP_STATE_ALIGNMENT - 1)) - place * FP_STATE_ALIGNMENT;
	return user_word(state - FP_STATE_TO_ITS_POINTER) == state ? user_word(state - FP_STATE_TO_SAVED_SP) : 0;
}

// What `pthread_self` returns. The C library keeps that struct just above a thread's stack.
INLINE u64 thread_pointer(struct task_struct *task)
{
	return task->thread.fsbase;
}

// The registers that the thread has in user space, as `profd_unwind::PtRegs`.
INLINE void read_registers(u64 *registers, struct task_struct *task)
{
	read_kernel(registers, REGISTER_COUNT * sizeof(u64), task_registers(task));
}

// Whether an interrupt handler is running, as opposed to the current task itself. If it interrupted
// user code, the task is in no system call. If it interrupted kernel code, it runs on a separate
// stack, so `local`, an address on the present stack, is outside the task's own.
INLINE int in_interrupt(struct task_struct *task, void *local)
{
	u64 here = 0, stack = 0;
	s64 system_call = 0;
	read_kernel(&here, sizeof here, &local);
	read_kernel(&stack, sizeof stack, &task->stack);
	read_kernel(&system_call, sizeof system_call, (u64 *)task_registers(task) + REGISTER_SYSTEM_CALL);
	return system_call < 0 || here - stack >= KERNEL_STACK_SIZE;
}

// The stack pointer in a `jmp_buf`, or 0. glibc hides it with a guard from the thread's header.
INLINE u64 jump_buffer_sp(u64 buffer, u64 sp, u64 thread)
{
	const u64 saved_at = 48, guard_at = 48, farthest = 1 << 28;
	u64 saved = user_word(buffer + saved_at);
	u64 revealed = (saved >> 17 | saved << 47) ^ user_word(thread + guard_at);
	return revealed - sp < farthest ? revealed : saved - sp < farthest ? saved : 0;
}

// glibc's thread control block has the vector of thread-local storage in its second word.
#define THREAD_POINTER_TO_VECTOR 8
