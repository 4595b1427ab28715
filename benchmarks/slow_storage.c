/* LD_PRELOAD this to slow every read of the file SLOW_FILE.
 *
 * SLOW_US_PER_KIB and SLOW_US_PER_READ delay each reader by itself, as a distant server does.
 * SLOW_MB_PER_S is one link that all readers share. Its queue is kept in the file SLOW_LINK.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static struct stat slow;
static long us_per_kib, us_per_read, mb_per_s;
static atomic_long *link_free_at;

static long setting(const char *name) { return getenv(name) ? atol(getenv(name)) : 0; }

__attribute__((constructor)) static void configure(void) {
    if (!getenv("SLOW_FILE") || stat(getenv("SLOW_FILE"), &slow) != 0) return;
    us_per_kib = setting("SLOW_US_PER_KIB");
    us_per_read = setting("SLOW_US_PER_READ");
    if ((mb_per_s = setting("SLOW_MB_PER_S"))) {
        int fd = open(getenv("SLOW_LINK"), O_RDWR);
        link_free_at = mmap(NULL, sizeof *link_free_at, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        close(fd);
    }
}

/* Takes the link's next free turn, and returns the microseconds until that is over. */
static long queue_for_link(size_t bytes) {
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    long now = clock.tv_sec * 1000000 + clock.tv_nsec / 1000, free_at = *link_free_at, end;
    do end = (free_at > now ? free_at : now) + bytes / mb_per_s;
    while (!atomic_compare_exchange_weak(link_free_at, &free_at, end));
    return end - now;
}

static void delay(int fd, size_t bytes) {
    struct stat file;
    /* Headers are spared, or opening the slide would take longer than the run. */
    if (slow.st_ino && bytes > 1024 && fstat(fd, &file) == 0 && file.st_ino == slow.st_ino &&
        file.st_dev == slow.st_dev)
        usleep(us_per_read + us_per_kib * bytes / 1024 + (mb_per_s ? queue_for_link(bytes) : 0));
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
