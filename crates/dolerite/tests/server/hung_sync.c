/* Preloaded into a server: its syncs hang for as long as the file $HANG_WHILE exists. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

int fdatasync(int file) {
    while (access(getenv("HANG_WHILE"), F_OK) == 0) usleep(5000);
    return syscall(SYS_fdatasync, file);
}
