.PHONY: bench-daemon

# What the daemon costs idle, always on, and after 1,000 sessions. It fails if a target is missed.
bench-daemon: setup build
	cargo bench --locked -p profd-tests --bench daemon
