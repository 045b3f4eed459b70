.PHONY: bench-operators

# The operator table's cost beside torch.profiler's, on the demo's job or on JOB=script.py. Run it as root.
bench-operators: setup build
	"$$(scripts/setup-torch.sh)" tests/benches/operators.py "$(TARGET)/profctl" \
		"$(or $(JOB),tests/workloads/train.py)" >/dev/null
