/* Preloaded into ralphbox and the git that it runs, to fail at one of their writes. Each write adds
 * a byte to the file DISK_COUNT. DISK_FAULT is "N:full" (no space from write N on) or "N:kill"
 * (the process dies before it). */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

/* A rename may need a new block for its folder, but not the one that undoes it. A removal needs none. */
enum need { NEVER, ONCE, ALWAYS };

static int fails(enum need need) {
  long at;
  char kind;
  sscanf(getenv("DISK_FAULT"), "%ld:%c", &at, &kind);
  int is_git = strcmp(program_invocation_short_name, "git") == 0;
  if (kind == 'k' ? is_git : need == NEVER) return 0;
  int counter = syscall(SYS_openat, AT_FDCWD, getenv("DISK_COUNT"), O_WRONLY | O_APPEND);
  syscall(SYS_write, counter, ".", 1);
  long count = lseek(counter, 0, SEEK_CUR);
  close(counter);
  if (count < at || (count > at && need == ONCE)) return 0;
  if (kind == 'k') raise(SIGKILL);
  errno = ENOSPC;
  return 1;
}

static int is_on_disk(int file) {
  struct stat data;
  return file > STDERR_FILENO && fstat(file, &data) == 0 && S_ISREG(data.st_mode);
}

#define WRAP(type, name, parameters, arguments, failure) \
  type name parameters { return (failure) ? -1 : REAL(name) arguments; }

WRAP(ssize_t, write, (int f, const void *b, size_t n), (f, b, n), is_on_disk(f) && fails(ALWAYS))
WRAP(ssize_t, pwrite64, (int f, const void *b, size_t n, off64_t o), (f, b, n, o), fails(ALWAYS))
WRAP(int, fsync, (int f), (f), fails(ALWAYS))
WRAP(int, mkdir, (const char *p, mode_t m), (p, m), access(p, F_OK) && fails(ALWAYS))
WRAP(int, symlink, (const char *a, const char *b), (a, b), fails(ALWAYS))
WRAP(int, rename, (const char *a, const char *b), (a, b), fails(ONCE))
WRAP(int, unlinkat, (int d, const char *p, int f), (d, p, f), fails(NEVER))

int open64(const char *path, int flags, ...) {
  va_list more;
  va_start(more, flags);
  mode_t mode = flags & O_CREAT ? va_arg(more, mode_t) : 0;
  va_end(more);
  if (flags & O_CREAT && access(path, F_OK) && fails(ALWAYS)) return -1;
  return REAL(open64)(path, flags, mode);
}
