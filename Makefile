# `make demo` and `make test` install what they need, on Debian or Ubuntu with Rust.

TARGET := $(or $(CARGO_TARGET_DIR),$(CURDIR)/target)/release
export PROFD_TEST_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/profd-test

# eBPF needs root. Cargo builds as the user, and only runs the tests through sudo.
ifneq ($(shell id -u),0)
export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER := $(CURDIR)/scripts/as-root.sh
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER := $(CURDIR)/scripts/as-root.sh
endif

# A macro declares these modules, so `cargo fmt` does not find them.
REGISTERED := $(wildcard trace/frameworks/src/known/*.rs trace/analysis/src/analyses/*.rs)

.PHONY: build install demo test setup format lint check-structure

build:
	scripts/setup-system.sh build
	cargo build --release --locked

PREFIX ?= /usr/local
install: build
	$(if $(shell mkdir -p "$(PREFIX)/bin" 2>/dev/null; test -w "$(PREFIX)/bin" && echo own),,sudo) \
		install -D -t "$(PREFIX)/bin" "$(TARGET)/profctl" "$(TARGET)/profd"

# With PROFCTL=PATH, it uses that program and builds nothing.
demo: $(if $(PROFCTL),,build)
	scripts/setup-system.sh demo
	python=$$(scripts/setup-torch.sh) && scripts/demo.sh "$$python" "$(or $(PROFCTL),$(TARGET)/profctl)"

# The downloads and the check for arm64 run beside the build, which needs neither. Nothing runs beside the
# tests: placing a probe in libc waits for every process that maps it, even one that gets no CPU time.
test:
	scripts/setup-system.sh test
	{ $(MAKE) setup && if command -v micromamba >/dev/null; then $(MAKE) check-arm64; \
	else echo "NOT TESTED: the code for arm64, because micromamba is missing" >&2; fi; } & \
	$(MAKE) build && wait $$!
	$(MAKE) lint
	RUSTC_WRAPPER="$(CURDIR)/scripts/rustc-for-tests.sh" cargo test --release --locked --workspace --no-fail-fast

setup:
	scripts/setup-system.sh test
	scripts/setup-torch.sh >/dev/null
	for script in tests/setup/*.sh; do "$$script" >/dev/null || exit; done

format:
	cargo fmt --all
	rustfmt --edition 2024 $(REGISTERED)

lint: setup check-structure
	cargo fmt --all --check
	rustfmt --edition 2024 --check $(REGISTERED)
	cargo clippy --release --locked --workspace --all-targets -- -D warnings
	"$$(tests/setup/ruff.sh)" check .
	shellcheck .ci/run tests/suites/arm64/init deploy/kubernetes/kubectl-profd deploy/preload/slurm-task-prolog \
		deploy/debian/postinst deploy/debian/prerm deploy/debian/postrm $$(find deploy scripts tests -name '*.sh')

check-structure:
	tests/harness/tools/test_check_structure.py
	tests/harness/tools/check_structure.py

include deploy/deploy.mk $(wildcard tests/harness/make/*.mk)
