/* Preloaded into a server by faulty_sync.rs. While the file $SYNC_FAULT exists, its first letter says what each sync
   does: s takes a second, h hangs, and f fails. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static char fault(void) {
    char letter = 0;
    int file = open(getenv("SYNC_FAULT"), O_RDONLY | O_CLOEXEC);
    if (file >= 0) {
        if (read(file, &letter, 1) != 1) letter = 0;
        close(file);
    }
    return letter;
}

static int sync_with(long call, int file) {
    while (fault() == 'h') usleep(5000);
    if (fault() == 's') sleep(1);
    if (fault() == 'f') {
        errno = EIO;
        return -1;
    }
    return syscall(call, file);
}

int fsync(int file) { return sync_with(SYS_fsync, file); }
int fdatasync(int file) { return sync_with(SYS_fdatasync, file); }
