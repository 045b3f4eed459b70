.PHONY: test-guest bench-cpu

# CPU hotplug, a stalled file system and Debian's own kernel, in QEMU.
test-guest: build
	tests/guest/run.sh "$(TARGET)/profctl" "$(TARGET)/profd"

# Start-up, memory, stack quality and step times, on the demo's job or on JOB="script.py --flag".
bench-cpu: setup build
	cargo bench --locked -p profd-tests --bench recording -- $(JOB)
