ARG BASE

# Real package managers and servers.
FROM ${BASE} AS tools
COPY ca.pem /tmp/ca.pem
RUN apt-get update -qq \
 && apt-get install -qq -y --no-install-recommends busybox-static curl docker-registry gcc git libc6-dev make redis-server \
 && python3 -m pip install --quiet --cert /tmp/ca.pem --break-system-packages --no-cache-dir behave uv \
 && rm -rf /var/lib/apt/lists/* /tmp/ca.pem
COPY rust /usr/local/

# Every toolchain that has a profile, and the wheels that the tests' stand-in for PyPI serves.
FROM tools AS languages
COPY ca.pem /tmp/ca.pem
RUN apt-get update -qq \
 && apt-get install -qq -y --no-install-recommends golang-go nodejs npm python3-dev \
 && python3 -m pip download --quiet --cert /tmp/ca.pem --no-cache-dir --dest /wheels cython pytest setuptools \
 && rm -rf /var/lib/apt/lists/* /tmp/ca.pem

FROM tools AS parts
RUN mkdir -p /root-fs/bin /root-fs/opt/git \
 && cp /bin/busybox /root-fs/bin/ \
 && for name in $(busybox --list | grep -vx busybox); do ln -s busybox "/root-fs/bin/$name"; done \
 && cp /usr/bin/git $(ldd /usr/bin/git | grep -o '/[^ ]*') /root-fs/opt/git/ \
 && printf '#!/bin/sh\nexec /opt/git/ld-linux* --library-path /opt/git /opt/git/git "$@"\n' >/git \
 && chmod +x /git

FROM scratch AS no-sh
COPY --from=parts /root-fs/opt /opt

FROM scratch AS no-git
COPY --from=parts /root-fs /

# No C library where a program would look for one, no /etc/passwd, and a user of its own.
FROM no-git AS static
COPY --from=parts /git /bin/git
USER 4321
