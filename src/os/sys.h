/* The one seam to the disk. Every file system call of the library passes through `wp_sys`, so a
 * test can fail each in turn or simulate a power cut. The calls behave as POSIX says: -1 and errno
 * on failure, and short counts and EINTR are allowed. Only src/os uses this header. */
#ifndef WP_OS_SYS_H
#define WP_OS_SYS_H

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/types.h>
#include <unistd.h>

typedef struct wp_sys_calls {
    int (*open)(const char *path, int flags, mode_t mode);
    int (*close)(int fd);
    ssize_t (*pread)(int fd, void *data, size_t size, off_t offset);
    ssize_t (*pwrite)(int fd, const void *data, size_t size, off_t offset);
    int (*fsync)(int fd);
    int (*fallocate)(int fd, off_t size);
    int (*ftruncate)(int fd, off_t size);
    /* Turns O_DIRECT on or off. */
    int (*set_direct)(int fd, bool direct);
    /* Whether the page cache holds most of a range. It cannot fail. */
    bool (*is_cached)(int fd, off_t offset, size_t size);
    /* An exclusive open-file-description lock on the whole file. */
    int (*lock)(int fd, bool wait);
    /* 1 if another holds such a lock, else 0. It takes none. */
    int (*is_locked)(int fd);
    int (*fstat)(int fd, struct stat *facts);
    int (*stat)(const char *path, struct stat *facts, bool follow);
    int (*statvfs)(const char *path, struct statvfs *facts);
    int (*mkdir)(const char *path);
    int (*rmdir)(const char *path);
    int (*unlink)(const char *path);
    int (*link)(const char *from, const char *to);
    /* `flags` are those of renameat2. */
    int (*rename)(const char *from, const char *to, unsigned flags);
    /* Fills `records` with struct dirent64, as getdents64 does. */
    ssize_t (*read_folder)(int fd, void *records, size_t size);
} wp_sys_calls;

extern const wp_sys_calls wp_sys_posix;
extern const wp_sys_calls *wp_sys;

#define WP_RETRY(call) ((int)TEMP_FAILURE_RETRY(call))

#endif
