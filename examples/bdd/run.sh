#!/bin/sh
# From requirements to features, and from features to code. Setup installs behave.
ralphbox run --image claude --until bdd "$@"
