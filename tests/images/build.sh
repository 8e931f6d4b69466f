#!/bin/sh
# Builds the images that the end-to-end tests use, unless they are up to date.
set -eu
here=$(dirname "$0")
base=ralphbox-base:local
docker image inspect $base >/dev/null 2>&1 || base=python:3.13-slim-bookworm
inputs=$({ cat "$here/Dockerfile" "$0"; docker image inspect -f '{{.Id}}' $base; rustc --version; } | sha256sum | cut -c1-16)

context=
for target in tools languages static no-git no-sh; do
  image=ralphbox-test:$target
  [ "$(docker image inspect -f '{{index .Config.Labels "inputs"}}' $image 2>/dev/null)" != "$inputs" ] || continue
  if [ -z "$context" ]; then
    context=$(mktemp -d)
    trap 'rm -rf "$context"' EXIT
    cp "$here/Dockerfile" "$context"
    cp "${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}" "$context/ca.pem"
    # The host's own Rust, since no registry may be there to pull one from.
    mkdir "$context/rust"
    (cd "$(rustc --print sysroot)" && cp -a --parents bin/cargo bin/rustc bin/rustdoc lib/lib* \
      "lib/rustlib/$(rustc --print host-tuple)" "$context/rust")
  fi
  echo "Building $image" >&2
  docker build --quiet --network host --build-arg BASE=$base --label inputs="$inputs" --target $target -t $image "$context"
done
