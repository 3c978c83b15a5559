/* Open files. Reads and writes are whole or fail, and may run on several threads at once. */
#ifndef WP_OS_FILE_H
#define WP_OS_FILE_H

#include "os/path.h"

/* Offsets, sizes and addresses of direct I/O are multiples of this. */
#define WP_BLOCK_BYTES UINT64_C(4096)

/* Starts as {0}, which is closed. */
typedef struct wp_file {
    char *path; /* NULL when closed */
    int fd;
    uint64_t size_bytes; /* when it was opened */
    uint64_t stamp;      /* of its inode and time of writing, to tell it from a later version */
} wp_file;

/* Opens a regular file for reading. */
wp_status wp_file_open(wp_file *file, const char *path, wp_error *error);
/* Creates a file for writing. WP_EXISTS if the name is taken. */
wp_status wp_file_create(wp_file *file, const char *path, wp_error *error);
/* Opens a file for both, creating it if need be. */
wp_status wp_file_open_shared(wp_file *file, const char *path, wp_error *error);

/* An open file stays readable when it is replaced or deleted, but a model can have more files than
 * a process has descriptors. True while about half of those are left for others. */
bool wp_file_may_stay_open(const wp_file *file);

/* Bypasses the page cache where the file system allows. If a transfer is then refused, the file
 * goes back to buffered I/O by itself. */
void wp_file_prefer_direct(const wp_file *file, bool direct);
bool wp_file_is_cached(const wp_file *file, uint64_t offset, uint64_t size);
/* Reserves space where the file system can. */
wp_status wp_file_reserve(const wp_file *file, uint64_t size, wp_error *error);

/* A file that ends too early gives WP_CORRUPT. */
wp_status wp_file_read(const wp_file *file, uint64_t offset, void *data, size_t size,
                       wp_error *error);
/* Asks for `room` bytes, as direct I/O must, of which the first `size` have to exist. */
wp_status wp_file_read_blocks(const wp_file *file, uint64_t offset, void *data, size_t size,
                              size_t room, wp_error *error);
wp_status wp_file_write(const wp_file *file, uint64_t offset, const void *data, size_t size,
                        wp_error *error);
wp_status wp_file_truncate(const wp_file *file, uint64_t size, wp_error *error);

/* Never try a failed sync again: the kernel may have dropped the pages, and then reports success.
 */
wp_status wp_file_sync(const wp_file *file, wp_error *error);
/* Syncs and closes a written file. It is closed whatever the result. */
wp_status wp_file_finish(wp_file *file, wp_error *error);
/* The same for one that is synced already. */
wp_status wp_file_close_written(wp_file *file, wp_error *error);
void wp_file_close(wp_file *file);

/* Reads a whole file into an empty buffer, which the caller frees whatever the result. A file over
 * `limit_bytes` gives WP_UNSUPPORTED. */
wp_status wp_file_load(const char *path, uint64_t limit_bytes, wp_buffer *out, wp_error *error);
/* Reads a file's first `*size` bytes, and lowers that number if it has fewer. */
wp_status wp_file_read_start(const char *folder, const char *name, void *data, size_t *size,
                             wp_error *error);
/* Creates, writes and syncs a file. Its name is not durable until its folder is synced. */
wp_status wp_file_store(const char *path, const void *data, size_t size, wp_error *error);

#endif
