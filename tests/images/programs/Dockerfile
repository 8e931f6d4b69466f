# The programs that the tests use outside a sandbox, so that the host needs none of them.
ARG BASE
FROM ${BASE}
RUN apt-get update -qq \
 && apt-get install -qq -y --no-install-recommends chromium-headless-shell curl fonts-dejavu-core git-crypt git-lfs mount tmux \
 && rm -rf /var/lib/apt/lists/*
COPY bundle.sh /
RUN /bundle.sh curl git-crypt git-lfs mount tmux unshare
