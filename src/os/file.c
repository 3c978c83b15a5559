#include "os/file.h"

#include "base/checked.h"
#include "base/error.h"
#include "os/path.h"
#include "os/sys.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

/* O_NONBLOCK keeps a named pipe from hanging the open. But a file that another process has a lease
 * on, such as an NFS or Samba server, then gives EAGAIN instead of waiting for the holder. */
static int open_descriptor(const char *path, int flags) {
    struct stat facts;
    int fd = WP_RETRY(wp_sys->open(path, flags | O_CLOEXEC | O_NONBLOCK, 0666));
    bool leased = fd < 0 && errno == EAGAIN && wp_sys->stat(path, &facts, true) == 0 &&
                  S_ISREG(facts.st_mode);
    return leased ? WP_RETRY(wp_sys->open(path, flags | O_CLOEXEC, 0666)) : fd;
}

static wp_status open_with(wp_file *file, const char *path, int flags, wp_error *error) {
    struct stat facts;
    wp_status status = WP_OK;
    *file = (wp_file){0};
    int fd = open_descriptor(path, flags);
    if (fd < 0) {
        return errno == EEXIST
                   ? WP_FAIL(error, WP_EXISTS, "%s already exists.", path)
                   : WP_FAIL_SYSTEM(error, errno, flags & O_CREAT ? "create" : "open", path);
    }
    if (WP_RETRY(wp_sys->fstat(fd, &facts)) != 0) {
        status = WP_FAIL_SYSTEM(error, errno, "look at", path);
    } else if (!S_ISREG(facts.st_mode)) {
        status = WP_FAIL(error, WP_UNSUPPORTED, "%s is not a regular file.", path);
    } else {
        *file = (wp_file){.path = strdup(path), .fd = fd, .size_bytes = (uint64_t)facts.st_size};
        file->stamp = facts.st_ino ^ ((uint64_t)facts.st_mtim.tv_sec * WP_SECOND_NS +
                                      (uint64_t)facts.st_mtim.tv_nsec);
        status = file->path ? WP_OK : WP_OUT_OF_MEMORY(error);
    }
    if (status != WP_OK) {
        wp_sys->close(fd);
    }
    return status;
}

wp_status wp_file_open(wp_file *file, const char *path, wp_error *error) {
    return open_with(file, path, O_RDONLY, error);
}

wp_status wp_file_create(wp_file *file, const char *path, wp_error *error) {
    return open_with(file, path, O_WRONLY | O_CREAT | O_EXCL, error);
}

wp_status wp_file_open_shared(wp_file *file, const char *path, wp_error *error) {
    return open_with(file, path, O_RDWR | O_CREAT, error);
}

/* A new descriptor has the lowest free number, so it tells how many are in use. */
bool wp_file_may_stay_open(const wp_file *file) {
    enum { MARGIN = 64 };
    struct rlimit limit;
    return getrlimit(RLIMIT_NOFILE, &limit) == 0 && (rlim_t)file->fd + MARGIN < limit.rlim_cur / 2;
}

void wp_file_prefer_direct(const wp_file *file, bool direct) {
    (void)wp_sys->set_direct(file->fd, direct);
}

bool wp_file_is_cached(const wp_file *file, uint64_t offset, uint64_t size) {
    return size == 0 || wp_sys->is_cached(file->fd, (off_t)offset, size);
}

wp_status wp_file_reserve(const wp_file *file, uint64_t size, wp_error *error) {
    if (wp_sys->fallocate(file->fd, (off_t)size) != 0 &&
        (errno == ENOSPC || errno == EDQUOT || errno == EFBIG || errno == EIO)) {
        return WP_FAIL_SYSTEM(error, errno, "write", file->path);
    }
    return WP_OK;
}

/* EINVAL is how a file system refuses a direct transfer, also the unaligned rest of a short one. */
static bool may_retry(const wp_file *file, bool *went_buffered) {
    int number = errno;
    if (number == EINVAL && !*went_buffered) {
        *went_buffered = true;
        (void)wp_sys->set_direct(file->fd, false);
        return true;
    }
    return number == EINTR;
}

wp_status wp_file_read_blocks(const wp_file *file, uint64_t offset, void *data, size_t size,
                              size_t room, wp_error *error) {
    bool went_buffered = false;
    for (size_t done = 0; done < size;) {
        ssize_t got = 0;
        if (offset + room <= INT64_MAX && offset <= INT64_MAX) {
            got = wp_sys->pread(file->fd, (char *)data + done, room - done, (off_t)(offset + done));
        }
        if (got > 0) {
            done += (size_t)got;
        } else if (got == 0) {
            return WP_FAIL(error, WP_CORRUPT, "%s is truncated: it ends before byte %" PRIu64 ".",
                           file->path, offset + size);
        } else if (!may_retry(file, &went_buffered)) {
            return WP_FAIL_SYSTEM(error, errno, "read", file->path);
        }
    }
    return WP_OK;
}

wp_status wp_file_read(const wp_file *file, uint64_t offset, void *data, size_t size,
                       wp_error *error) {
    return wp_file_read_blocks(file, offset, data, size, size, error);
}

wp_status wp_file_write(const wp_file *file, uint64_t offset, const void *data, size_t size,
                        wp_error *error) {
    bool went_buffered = false;
    for (size_t done = 0; done < size;) {
        ssize_t put = wp_sys->pwrite(file->fd, (const char *)data + done, size - done,
                                     (off_t)(offset + done));
        if (put > 0) {
            done += (size_t)put;
        } else if (put == 0 || !may_retry(file, &went_buffered)) {
            return WP_FAIL_SYSTEM(error, put == 0 ? ENOSPC : errno, "write", file->path);
        }
    }
    return WP_OK;
}

wp_status wp_file_truncate(const wp_file *file, uint64_t size, wp_error *error) {
    int result = WP_RETRY(wp_sys->ftruncate(file->fd, (off_t)size));
    return result == 0 ? WP_OK : WP_FAIL_SYSTEM(error, errno, "set the size of", file->path);
}

wp_status wp_file_sync(const wp_file *file, wp_error *error) {
    int result = WP_RETRY(wp_sys->fsync(file->fd));
    return result == 0 ? WP_OK : WP_FAIL_SYSTEM(error, errno, "sync", file->path);
}

wp_status wp_file_close_written(wp_file *file, wp_error *error) {
    /* Linux has closed the descriptor even when close reports EINTR. */
    bool closed = wp_sys->close(file->fd) == 0 || errno == EINTR;
    wp_status status = closed ? WP_OK : WP_FAIL_SYSTEM(error, errno, "close", file->path);
    free(file->path);
    *file = (wp_file){0};
    return status;
}

wp_status wp_file_finish(wp_file *file, wp_error *error) {
    wp_status status = wp_file_sync(file, error);
    wp_status closing = wp_file_close_written(file, status == WP_OK ? error : NULL);
    return status == WP_OK ? closing : status;
}

void wp_file_close(wp_file *file) {
    if (file->path) {
        wp_sys->close(file->fd);
        free(file->path);
    }
    *file = (wp_file){0};
}

wp_status wp_file_load(const char *path, uint64_t limit_bytes, wp_buffer *out, wp_error *error) {
    wp_file file;
    wp_status status = WP_OK;
    WP_TRY(wp_file_open(&file, path, error));
    if (file.size_bytes > limit_bytes) {
        char limit[32];
        WP_CHECK(WP_FAIL(error, WP_UNSUPPORTED, "%s is over the limit of %s for such a file.", path,
                         wp_size_format(limit_bytes, limit)));
    }
    WP_CHECK(WP_RESERVE(out->data, out->capacity, file.size_bytes + 1, error));
    WP_CHECK(wp_file_read(&file, 0, out->data, file.size_bytes, error));
    out->size = file.size_bytes;
    out->data[out->size] = '\0';
done:
    wp_file_close(&file);
    return status;
}

wp_status wp_file_read_start(const char *folder, const char *name, void *data, size_t *size,
                             wp_error *error) {
    wp_path path;
    wp_file file;
    WP_TRY(wp_path_join(&path, folder, name, error));
    WP_TRY(wp_file_open(&file, path.text, error));
    *size = wp_min(*size, file.size_bytes);
    wp_status status = wp_file_read(&file, 0, data, *size, error);
    wp_file_close(&file);
    return status;
}

wp_status wp_file_store(const char *path, const void *data, size_t size, wp_error *error) {
    wp_file file;
    WP_TRY(wp_file_create(&file, path, error));
    wp_status status = wp_file_write(&file, 0, data, size, error);
    if (status == WP_OK) {
        status = wp_file_finish(&file, error);
    }
    wp_file_close(&file);
    return status;
}
