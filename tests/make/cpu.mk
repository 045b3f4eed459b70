.PHONY: test-guest

# CPU hotplug, a stalled file system and Debian's own kernels, in QEMU.
KERNELS ?= 6.1 6.12
test-guest: build
	for kernel in $(KERNELS); do tests/guest/run.sh "$(TARGET)/profctl" "$(TARGET)/profd" $$kernel || exit; done
