// Prints the offsets that profd needs, as the compiler finds them in CPython's own headers.
#define Py_BUILD_CORE 1
#include <Python.h>
#include <frameobject.h>
#include <stddef.h>

#include <internal/pycore_pystate.h>
#if PY_MINOR_VERSION >= 9
#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>
#endif
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe_structs.h>
#elif PY_MINOR_VERSION >= 11
#include <internal/pycore_frame.h>
#endif

#define VALUE(name, value) printf(#name ": %zu,\n", (size_t)(value))
#define FIELD(name, type, field) VALUE(name, offsetof(type, field))

int main(void)
{
	FIELD(runtime_interpreters, _PyRuntimeState, interpreters.head);
	FIELD(interpreter_next, PyInterpreterState, next);
	FIELD(thread_next, PyThreadState, next);
	FIELD(thread_id, PyThreadState, thread_id);
	FIELD(code_name, PyCodeObject, co_name);
	FIELD(code_file, PyCodeObject, co_filename);
	FIELD(code_first_line, PyCodeObject, co_firstlineno);
	FIELD(string_length, PyASCIIObject, length);
	FIELD(string_state, PyASCIIObject, state);
	VALUE(string_ascii_data, sizeof(PyASCIIObject));
	VALUE(string_compact_data, sizeof(PyCompactUnicodeObject));
	FIELD(bytes_length, PyVarObject, ob_size);
	FIELD(bytes_data, PyBytesObject, ob_sval);
	FIELD(tuple_items, PyTupleObject, ob_item);
	PyASCIIObject string = { .state.kind = 1 };
	VALUE(string_kind_bit, __builtin_ctz(*(unsigned *)&string.state));
#if PY_MINOR_VERSION <= 9
	FIELD(code_lines, PyCodeObject, co_lnotab);
#else
	FIELD(code_lines, PyCodeObject, co_linetable);
#endif
#if PY_MINOR_VERSION <= 10
	FIELD(interpreter_threads, PyInterpreterState, tstate_head);
	FIELD(thread_frame, PyThreadState, frame);
	FIELD(frame_previous, PyFrameObject, f_back);
	FIELD(frame_code, PyFrameObject, f_code);
	FIELD(frame_instruction, PyFrameObject, f_lasti);
	FIELD(frame_locals, PyFrameObject, f_localsplus);
#else
	FIELD(interpreter_threads, PyInterpreterState, threads.head);
	FIELD(frame_previous, _PyInterpreterFrame, previous);
	FIELD(frame_locals, _PyInterpreterFrame, localsplus);
	FIELD(code_qualified_name, PyCodeObject, co_qualname);
	FIELD(code_bytecode, PyCodeObject, co_code_adaptive);
#endif
#if PY_MINOR_VERSION == 11 || PY_MINOR_VERSION == 12
	FIELD(thread_frame, PyThreadState, cframe);
	FIELD(cframe_frame, _PyCFrame, current_frame);
	FIELD(cframe_previous, _PyCFrame, previous);
	FIELD(frame_code, _PyInterpreterFrame, f_code);
	FIELD(frame_instruction, _PyInterpreterFrame, prev_instr);
#elif PY_MINOR_VERSION >= 13
	FIELD(thread_frame, PyThreadState, current_frame);
	FIELD(frame_code, _PyInterpreterFrame, f_executable);
	FIELD(frame_instruction, _PyInterpreterFrame, instr_ptr);
#endif
#if PY_MINOR_VERSION == 11
	FIELD(frame_role, _PyInterpreterFrame, is_entry);
#elif PY_MINOR_VERSION >= 12
	FIELD(frame_role, _PyInterpreterFrame, owner);
	FIELD(code_version, PyCodeObject, co_version);
#endif
#if PY_MINOR_VERSION >= 14 && defined(Py_GIL_DISABLED)
	FIELD(frame_copy_index, _PyInterpreterFrame, tlbc_index);
	FIELD(code_copies, PyCodeObject, co_tlbc);
#endif
}
