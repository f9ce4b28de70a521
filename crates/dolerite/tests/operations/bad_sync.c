/* Preloaded into a server. Its syncs fail while its working folder has a file "fail", and hang while that has a
   file "hang". */
#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

static int sync_by(long call, int file) {
    while (access("hang", F_OK) == 0) usleep(10000);
    if (access("fail", F_OK) == 0) {
        errno = EIO;
        return -1;
    }
    return syscall(call, file);
}

int fsync(int file) { return sync_by(SYS_fsync, file); }
int fdatasync(int file) { return sync_by(SYS_fdatasync, file); }
