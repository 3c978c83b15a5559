/* Zip archives, as torch.save, numpy.savez and Keras write them and as zip tools repack them.
 *
 *     [local header, data]...  central directory  [zip64 end record, locator]  end record
 *
 * Opening reads only the central directory. */
#ifndef WP_SOURCE_ZIP_H
#define WP_SOURCE_ZIP_H

#include "base/table.h"

typedef struct wp_zip wp_zip;

/* A file that starts as a zip and has no central directory is reported as truncated. */
wp_status wp_zip_open(const char *path, wp_zip **out, wp_error *error);
void wp_zip_close(wp_zip *zip);

const char *wp_zip_path(const wp_zip *zip);
size_t wp_zip_count(const wp_zip *zip);
const char *wp_zip_name(const wp_zip *zip, size_t member);
/* The size once inflated. */
uint64_t wp_zip_size(const wp_zip *zip, size_t member);
/* The member with exactly this name, or WP_ABSENT. */
size_t wp_zip_find(const wp_zip *zip, const char *name);

/* Copies bytes of a member. The first read of a member checks the CRC of all of it. */
wp_status wp_zip_read(wp_zip *zip, size_t member, uint64_t offset, void *target, size_t size,
                      wp_error *error);
/* The same with no check, for a header that must be listed without reading the data after it. */
wp_status wp_zip_peek(wp_zip *zip, size_t member, uint64_t offset, void *target, size_t size,
                      wp_error *error);
/* Checks the members that no read has checked yet. */
wp_status wp_zip_verify(wp_zip *zip, wp_error *error);

#endif
