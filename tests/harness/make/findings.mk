.PHONY: test-findings bench-findings bench-opportunities bench-ranks

# Every planted fault and every healthy job, one at a time. `make test` runs a few of them.
test-findings: setup build
	cargo test --release --locked --workspace --test findings -- \
		--include-ignored --test-threads 1 --nocapture

# Each fault's predicted gain against its fixed twin. FAULTS names some of them, ROUNDS says how
# often each is recorded, and SCALE multiplies the size of the batches.
bench-findings: build
	python=$$(scripts/setup-torch.sh) && $(CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER) python3 -B \
		tests/suites/benches/findings.py "$(TARGET)/profctl" "$$python" --rounds $(or $(ROUNDS),3) \
		--scale $(or $(SCALE),1) $(FAULTS)

# Each kind of ordinary waste that a CPU can show, against its fixed twin. JOBS names some of them.
bench-opportunities: build
	python=$$(scripts/setup-torch.sh) && $(CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER) python3 -B \
		tests/suites/benches/opportunities.py "$(TARGET)/profctl" "$$python" --rounds $(or $(ROUNDS),3) $(JOBS)

# The time and the memory of a report on 1,024 ranks.
bench-ranks: build
	python3 -B tests/suites/benches/ranks.py "$(TARGET)/profctl"
