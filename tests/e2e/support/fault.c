/* Preloaded into ralphbox. Only the journal is written with pwrite, so this can fail at exactly
 * one record. FAULT is "N:kill" (after record N), "N:tear" (halfway through it) or "N:full"
 * (no space from record N on). With SYNCED, it lists in that file the inode and size of each file
 * that is synced. */
#define _GNU_SOURCE
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static int at, written;
static char kind;

__attribute__((constructor)) static void read_fault(void) {
  sscanf(getenv("FAULT"), "%d:%c", &at, &kind);
  unsetenv("LD_PRELOAD");
}

ssize_t pwrite64(int file, const void *bytes, size_t count, off64_t offset) {
  int is_due = ++written >= at;
  if (is_due && kind == 'f') {
    errno = ENOSPC;
    return -1;
  }
  ssize_t result = syscall(SYS_pwrite64, file, bytes, is_due && kind == 't' ? count / 2 : count, offset);
  if (is_due) raise(SIGKILL);
  return result;
}

int fsync(int file) {
  struct stat data;
  FILE *list = getenv("SYNCED") ? fopen(getenv("SYNCED"), "a") : NULL;
  if (list) {
    if (fstat(file, &data) == 0) fprintf(list, "%llu %lld\n", (unsigned long long)data.st_ino, (long long)data.st_size);
    fclose(list);
  }
  return syscall(SYS_fsync, file);
}

int fdatasync(int file) { return fsync(file); }
