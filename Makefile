.PHONY: demo test bench lint base test-images crash-test slow-test

# The whole loop on a small project, with a scripted model and no key. EXAMPLE picks another folder of examples/.
demo: base
	cargo build --locked --bin ralphbox --example demo
	cargo run --locked --quiet --example demo -- $(EXAMPLE)

test: test-images
	cargo test --locked

lint:
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings

# Kills the controller at every journal boundary and at 200 random moments. `make test` runs a few.
crash-test: test-images
	CRASH_TEST=full cargo test --locked --test e2e crash:: -- --nocapture

# Mends a published crate and a published Python package, with their dependencies through the gateway,
# and builds a guest in a container.
slow-test: test-images
	cargo test --locked --test e2e -- --ignored

# ONLY picks groups: hand-over setup doors commands memory methods report shapes huge.
bench: test-images
	cargo bench --locked --quiet --bench speed -- $(ONLY)

base:
	@scripts/base-image.sh

test-images: base
	@tests/images/build.sh
