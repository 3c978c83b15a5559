#include "os/sys.h"

#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static int posix_open(const char *path, int flags, mode_t mode) {
    return open(path, flags, mode);
}

static int posix_allocate(int fd, off_t size) {
    return fallocate(fd, 0, 0, size);
}

static int posix_set_direct(int fd, bool direct) {
    int flags = fcntl(fd, F_GETFL);
    return flags < 0 ? -1 : fcntl(fd, F_SETFL, direct ? flags | O_DIRECT : flags & ~O_DIRECT);
}

static bool posix_is_cached(int fd, off_t offset, size_t size) {
    enum { SAMPLES = 16 };
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    size_t lead = (size_t)offset % page;
    char *map = mmap(NULL, lead + size, PROT_READ, MAP_SHARED, fd, offset - (off_t)lead);
    if (map == MAP_FAILED) {
        return false;
    }
    int cached = 0;
    for (size_t i = 0; i < SAMPLES; i++) {
        unsigned char resident = 0;
        size_t at = (lead + size) / SAMPLES * i / page * page;
        cached += mincore(map + at, 1, &resident) == 0 && (resident & 1U);
    }
    munmap(map, lead + size);
    return cached >= SAMPLES * 3 / 4;
}

static int posix_lock(int fd, bool wait) {
    struct flock whole = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
    return fcntl(fd, wait ? F_OFD_SETLKW : F_OFD_SETLK, &whole);
}

static int posix_is_locked(int fd) {
    struct flock whole = {.l_type = F_RDLCK, .l_whence = SEEK_SET};
    return fcntl(fd, F_OFD_GETLK, &whole) == 0 ? whole.l_type != F_UNLCK : -1;
}

static int posix_stat(const char *path, struct stat *facts, bool follow) {
    return follow ? stat(path, facts) : lstat(path, facts);
}

static int posix_mkdir(const char *path) {
    return mkdir(path, 0777);
}

static int posix_rename(const char *from, const char *to, unsigned flags) {
    return flags ? renameat2(AT_FDCWD, from, AT_FDCWD, to, flags) : rename(from, to);
}

/* glibc has a function for this only from 2.30 on. */
static ssize_t posix_read_folder(int fd, void *records, size_t size) {
    return syscall(SYS_getdents64, fd, records, size);
}

const wp_sys_calls wp_sys_posix = {
    .open = posix_open,
    .close = close,
    .pread = pread,
    .pwrite = pwrite,
    .fsync = fsync,
    .fallocate = posix_allocate,
    .ftruncate = ftruncate,
    .set_direct = posix_set_direct,
    .is_cached = posix_is_cached,
    .lock = posix_lock,
    .is_locked = posix_is_locked,
    .fstat = fstat,
    .stat = posix_stat,
    .statvfs = statvfs,
    .mkdir = posix_mkdir,
    .rmdir = rmdir,
    .unlink = unlink,
    .link = link,
    .rename = posix_rename,
    .read_folder = posix_read_folder,
};

const wp_sys_calls *wp_sys = &wp_sys_posix;
