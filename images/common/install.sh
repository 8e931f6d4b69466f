#!/bin/sh
# Installs what an agent image needs, on Debian, Ubuntu, Alpine or Fedora.
#
#   install.sh tools NAME...         commands that the base lacks, from its package manager
#   install.sh wheel FOLDER          the wheel that requirements.txt pins, unpacked into FOLDER
#   install.sh fetch URL SHA256      a file, checked, into this script's folder
#   install.sh npm PACKAGE           the commands of NAME@VERSION or a tarball, on a Node of their own
set -eu
here=$(dirname "$0")
node_version=22.23.0

# The host's certificate authorities, for networks that inspect TLS. They stay out of the system's store.
if [ -s "$here/ca-bundle.pem" ]; then
  export SSL_CERT_FILE="$here/ca-bundle.pem" PIP_CERT="$here/ca-bundle.pem"
  export CURL_CA_BUNDLE="$here/ca-bundle.pem" NODE_EXTRA_CA_CERTS="$here/ca-bundle.pem"
fi

packages() {
  if command -v apt-get >/dev/null; then
    set -- -o "Acquire::https::CaInfo=$here/ca-bundle.pem" "$@"
    apt-get update -q "$1" "$2"
    DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends "$@" ca-certificates
    rm -rf /var/lib/apt/lists/*
  elif command -v apk >/dev/null; then
    # shellcheck disable=SC2046 # one word for each package
    apk add --no-cache $(echo "$@" | sed s/python3-pip/py3-pip/)
  elif command -v dnf >/dev/null; then
    dnf install -y "$@" && dnf clean all
  else
    echo "The base image lacks $*, and has no apt-get, apk or dnf to install it with." >&2
    exit 1
  fi
}

tools() {
  missing=
  for tool; do command -v "$tool" >/dev/null || missing="$missing $tool"; done
  # A base without git is as bare as the default one, and many checks begin with make.
  case "$missing " in *" git "*) command -v make >/dev/null || missing="$missing make" ;; esac
  # shellcheck disable=SC2086 # one word for each package
  [ -z "$missing" ] || packages $missing
}

download() {
  tools curl
  curl --fail --silent --show-error --location --retry 3 --output "$here/${1##*/}" "$1"
}

fetch() {
  download "$1"
  echo "$2  $here/${1##*/}" | sha256sum -c -
}

# Debian 12's Node is too old for the agents. This one stays off PATH, so the project keeps its own.
install_node() {
  if command -v apk >/dev/null; then
    # nodejs.org builds for glibc.
    command -v npm >/dev/null || packages nodejs npm
    node=$(command -v node)
    return
  fi
  node=/opt/node/bin/node
  [ ! -x $node ] || return 0
  release=${NODEJS_ORG_MIRROR:-https://nodejs.org/dist}/v$node_version
  archive=node-v$node_version-linux-$(uname -m | sed 's/x86_64/x64/; s/aarch64/arm64/').tar.gz
  tools tar gzip
  download "$release/SHASUMS256.txt"
  fetch "$release/$archive" "$(grep " $archive\$" "$here/SHASUMS256.txt" | cut -d' ' -f1)"
  mkdir -p /opt/node
  tar -xzf "$here/$archive" -C /opt/node --strip-components 1 --no-same-owner
}

action=$1
shift
case $action in
tools) tools "$@" ;;
fetch) fetch "$@" ;;
wheel)
  python3 -m pip --version >/dev/null 2>&1 || packages python3-pip
  python3 -m pip download --no-deps --only-binary :all: --require-hashes --no-cache-dir \
    --disable-pip-version-check --progress-bar off -r "$here/requirements.txt" -d "$here/wheel"
  python3 -m zipfile -e "$here"/wheel/*.whl "$1"
  ;;
npm)
  install_node
  PATH=${node%/*}:$PATH npm install --global --prefix /opt/npm --no-audit --no-fund --cache "$here/npm" "$1"
  mkdir -p /usr/local/bin
  for program in /opt/npm/bin/*; do
    launcher=/usr/local/bin/${program##*/}
    if head -c 80 "$program" | head -n 1 | grep -q '^#!.*node'; then run="$node $program"; else run=$program; fi
    # It may be a link into the base's own packages.
    rm -f "$launcher"
    printf '#!/bin/sh\nexec %s "$@"\n' "$run" >"$launcher"
    chmod 755 "$launcher"
  done
  ;;
esac
