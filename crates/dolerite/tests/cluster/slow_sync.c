/* Preloaded into a server. While the file $SYNC_SWITCH exists, its first letter says what each fdatasync does:
   s takes a second, h hangs, and f fails. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static char mode(void) {
    char letter = 0;
    int file = open(getenv("SYNC_SWITCH"), O_RDONLY | O_CLOEXEC);
    if (file >= 0) {
        if (read(file, &letter, 1) != 1) letter = 0;
        close(file);
    }
    return letter;
}

int fdatasync(int file) {
    while (mode() == 'h') usleep(10000);
    if (mode() == 's') sleep(1);
    if (mode() == 'f') {
        errno = EIO;
        return -1;
    }
    return syscall(SYS_fdatasync, file);
}
