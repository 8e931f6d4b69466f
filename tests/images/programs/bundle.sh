#!/bin/sh
# Copies these programs to /bundle with their libraries and loader, so that they run on any Linux.
set -eu
mkdir -p /bundle/bin /bundle/lib
# tmux does not start without a UTF-8 locale.
cp -RL /usr/lib/locale /bundle/lib/
for name; do
  program=$(command -v "$name")
  ldd "$program" | grep -o '/[^ ]*' | xargs cp -t /bundle/lib "$program"
  # git-crypt writes its own name into git's config, and that name must lead back to this script.
  cat >"/bundle/bin/$name" <<END
#!/bin/sh
lib=\${0%/*}/../lib
LOCPATH=\$lib/locale exec "\$lib"/ld-linux* --library-path "\$lib" --argv0 $name "\$lib/$name" "\$@"
END
done
chmod 755 /bundle/bin/* /bundle/lib/*
