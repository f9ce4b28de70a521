/* Preloaded into a server. Once its working folder has a file "step" that holds a count and a signal, the server gets
   that signal before that many more syncs, renames and removals. The file is then gone. */
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

static void take_step(void) {
    static atomic_int taken;
    int count, signal;
    FILE *file = fopen("step", "r");
    if (!file) return;
    int is_due = fscanf(file, "%d %d", &count, &signal) == 2 && ++taken == count;
    fclose(file);
    if (is_due && unlinkat(AT_FDCWD, "step", 0) == 0) kill(getpid(), signal);
}

int fsync(int file) { return take_step(), syscall(SYS_fsync, file); }
int fdatasync(int file) { return take_step(), syscall(SYS_fdatasync, file); }
int rename(const char *from, const char *to) { return take_step(), renameat(AT_FDCWD, from, AT_FDCWD, to); }
int unlink(const char *path) { return take_step(), unlinkat(AT_FDCWD, path, 0); }
