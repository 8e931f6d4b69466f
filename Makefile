.PHONY: demo check test bench lint base test-images crash-test slow-test

# The whole loop on a small project, with a scripted model and no key. EXAMPLE picks another folder of examples/.
demo: base
	cargo build --locked --bin ralphbox --example demo
	cargo run --locked --quiet --example demo -- $(EXAMPLE)

# The linters, and the tests that need no Docker.
check: lint
	cargo test --locked --quiet --lib --bins --test hostile_input

# The tests mostly wait for containers, so two run on each processor.
test: test-images
	cargo test --locked -- --test-threads $$(($$(getconf _NPROCESSORS_ONLN) * 2))

# Formatting, clippy, and the layering of modules.
lint:
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	cargo test --locked --quiet --test layers

# Kills the controller at every journal boundary and at 200 random moments, with and without a setup.
# `make test` runs a few.
crash-test: test-images
	CRASH_TEST=full cargo test --locked --test e2e crash:: -- --nocapture

# Mends a published crate and a published Python package, with their dependencies through the gateway,
# builds a guest in a container, takes fifty tasks through a queue, and compares 200 changes with fresh clones.
slow-test: test-images
	cargo test --locked --test e2e -- --ignored

# ONLY picks groups: hand-over setup proxies commands memory methods report queue shapes huge.
bench: test-images
	cargo bench --locked --quiet --bench speed -- $(ONLY)

base:
	@scripts/base-image.sh

test-images: base
	@tests/images/build.sh
	@tests/images/programs/build.sh
