.PHONY: test-guest bench-cpu

# CPU hotplug, a stalled file system and Debian's own kernels, in QEMU.
KERNELS ?= 6.1 6.12
test-guest: build
	for kernel in $(KERNELS); do tests/guest/run.sh "$(TARGET)/profctl" "$(TARGET)/profd" $$kernel || exit; done

# Start-up, memory, stack quality and step times, on the demo's job or on JOB="script.py --flag".
bench-cpu: setup build
	cargo bench --locked -p profd-tests --bench recording -- $(JOB)
