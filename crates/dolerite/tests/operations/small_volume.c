/* Mounts a tmpfs with the options argv[2] on argv[1], in namespaces of its own, and stays in it until its input
   ends. Others reach it as /proc/PID/cwd. It prints a line once it is mounted.
   Exits with 77 where namespaces are not allowed. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <sys/mount.h>
#include <unistd.h>

static int put(const char *path, const char *format, unsigned id) {
    int file = open(path, O_WRONLY);
    return file < 0 || dprintf(file, format, id, id) < 0 || close(file);
}

int main(int argc, char **argv) {
    unsigned user = geteuid(), group = getegid();
    if (argc != 3) return 2;
    if (unshare(CLONE_NEWUSER | CLONE_NEWNS) || put("/proc/self/setgroups", "deny", 0)
        || put("/proc/self/uid_map", "%u %u 1", user) || put("/proc/self/gid_map", "%u %u 1", group)
        || mount("tmpfs", argv[1], "tmpfs", 0, argv[2]))
        return 77;
    if (chdir(argv[1])) return 1;
    puts("mounted");
    fflush(stdout);
    while (getchar() != EOF) {}
    return 0;
}
