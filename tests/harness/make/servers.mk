.PHONY: test-servers bench-servers

SERVERS = home=$$(tests/suites/servers/setup.sh) && $(CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER) "$$home/py/bin/python" -B

# Real servers under load on loopback, recorded with no marker. CHECKS names some of them.
test-servers: build
	python=$$(tests/setup/training.sh --with-model) && \
	$(SERVERS) tests/suites/servers/check.py "$(TARGET)/profctl" "$$home" "$$python" $(CHECKS)

# What a recording costs a loaded server. ROUNDS says how often each is measured.
bench-servers: build
	$(SERVERS) tests/suites/servers/bench.py "$(TARGET)/profctl" "$$home" --rounds $(or $(ROUNDS),12)
