.PHONY: bench bench-scaling bench-cpu bench-daemon bench-gpu bench-memory bench-operators bench-triggers

# ROWS names the rows to run, JOB is a training script and its options, and EFFORT scales the number
# of rounds. PROGRAMS is a folder with a profctl and a profd to measure instead of building them.
BENCHES := bench bench-scaling bench-cpu bench-daemon bench-gpu bench-memory bench-operators bench-triggers
$(BENCHES): $(if $(PROGRAMS),,build)
	spy=$$(tests/suites/benches/setup.sh) && python=$$(scripts/setup-torch.sh) && nvidia=$$(tests/setup/cupti.sh) && \
	$(CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER) python3 -B tests/suites/benches/bench.py \
		--programs "$(or $(PROGRAMS),$(TARGET))" --py-spy "$$spy" --python "$$python" --nvidia "$$nvidia" \
		--job "$(or $(JOB),tests/fixtures/workloads/train.py)" --effort $(or $(EFFORT),1) $(ROWS)

bench-scaling: ROWS = threads processes libraries depth launch-rate duration requests ranks
bench-cpu: ROWS = attach latency accuracy
bench-daemon: ROWS = idle always-on sessions
bench-gpu: ROWS = launch records
bench-memory: ROWS = memory allocations
bench-operators: ROWS = operators
bench-triggers: ROWS = catches armed-cost armed-memory
