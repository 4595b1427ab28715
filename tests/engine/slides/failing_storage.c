/* LD_PRELOAD this to fail reads of the files whose paths contain `failing_part`.
   The process sets these variables through ctypes. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { SOUND, ERROR, SHORT_THEN_ERROR, EMPTY, NO_OPENING };
int failure;
char failing_part[PATH_MAX];

static int fails(int fd) {
    char link[64], path[PATH_MAX] = "";
    if (failure == SOUND) return 0;
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, failing_part);
}

ssize_t pread64(int fd, void *buffer, size_t bytes, off64_t offset) {
    static __thread int was_short;
    ssize_t (*real)(int, void *, size_t, off64_t) = dlsym(RTLD_NEXT, "pread64");
    if (!fails(fd)) return real(fd, buffer, bytes, offset);
    if (failure == EMPTY) return 0;
    /* As the kernel does when only the start of a range is cached. */
    if (failure == SHORT_THEN_ERROR && (was_short = !was_short)) return real(fd, buffer, 1, offset);
    errno = EIO;
    return -1;
}

size_t fread(void *buffer, size_t size, size_t count, FILE *file) {
    size_t (*real)(void *, size_t, size_t, FILE *) = dlsym(RTLD_NEXT, "fread");
    if (!fails(fileno(file))) return real(buffer, size, count, file);
    if (failure != EMPTY) errno = EIO;
    return 0;
}

int open64(const char *path, int flags, ...) {
    int (*real)(const char *, int, ...) = dlsym(RTLD_NEXT, "open64");
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    if (failure != NO_OPENING || !strstr(path, failing_part)) return real(path, flags, mode);
    errno = EIO;
    return -1;
}
