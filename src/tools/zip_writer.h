/* Writes a zip of uncompressed members, one after another. */
#ifndef WP_TOOLS_ZIP_WRITER_H
#define WP_TOOLS_ZIP_WRITER_H

#include "os/file.h"

/* Starts as {file}. Free `directory` whatever the result. */
typedef struct wp_zip_writer {
    const wp_file *file;
    uint64_t alignment; /* of each member's content; 0 for none */
    uint64_t offset;
    uint64_t count;
    wp_buffer directory;
} wp_zip_writer;

/* Where the content of the next member goes. Its header holds the content's CRC, so write the
 * content first, and then add the member. */
uint64_t wp_zip_next_offset(const wp_zip_writer *zip, const char *name);
wp_status wp_zip_add(wp_zip_writer *zip, const char *name, uint64_t size_bytes, uint32_t crc,
                     wp_error *error);
/* Both steps, for content in memory. */
wp_status wp_zip_store(wp_zip_writer *zip, const char *name, const void *data, size_t size_bytes,
                       wp_error *error);
wp_status wp_zip_finish(wp_zip_writer *zip, wp_error *error);

#endif
