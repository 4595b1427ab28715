/* LD_PRELOAD this to delay every read of the file SLOW_FILE by SLOW_US_PER_KIB a KiB. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static struct stat slow;
static long us_per_kib;

__attribute__((constructor)) static void configure(void) {
    const char *path = getenv("SLOW_FILE"), *delay = getenv("SLOW_US_PER_KIB");
    if (path && delay && stat(path, &slow) == 0) us_per_kib = atol(delay);
}

static void delay(int fd, size_t bytes) {
    struct stat file;
    /* Headers are spared, or opening the slide would take longer than the run. */
    if (us_per_kib && bytes > 1024 && fstat(fd, &file) == 0 && file.st_ino == slow.st_ino &&
        file.st_dev == slow.st_dev)
        usleep(us_per_kib * bytes / 1024);
}

ssize_t pread64(int fd, void *buffer, size_t bytes, off64_t offset) {
    static ssize_t (*real)(int, void *, size_t, off64_t);
    if (!real) real = dlsym(RTLD_NEXT, "pread64");
    delay(fd, bytes);
    return real(fd, buffer, bytes, offset);
}

size_t fread(void *buffer, size_t size, size_t count, FILE *file) {
    static size_t (*real)(void *, size_t, size_t, FILE *);
    if (!real) real = dlsym(RTLD_NEXT, "fread");
    delay(fileno(file), size * count);
    return real(buffer, size, count, file);
}
