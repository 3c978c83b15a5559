/* Zip archives, as torch.save, numpy.savez and Keras write them and as zip tools repack them.
 *
 *     [local header, data]...  central directory  [zip64 end record, locator]  end record
 *
 * Opening reads only the central directory. */
#ifndef WP_SOURCE_ZIP_ZIP_H
#define WP_SOURCE_ZIP_ZIP_H

#include "base/buffer.h"
#include "base/table.h"
#include "source/input/region.h"

enum { WP_ZIP_STORED = 0, WP_ZIP_DEFLATED = 8 };

typedef struct wp_zip_member {
    const char *name;
    uint64_t header_offset;
    uint64_t data_offset; /* 0 until the local header is read */
    uint64_t packed_bytes;
    uint64_t size_bytes;
    uint32_t crc;
    uint16_t name_bytes;
    uint16_t method;
    bool encrypted;
    bool checked;
} wp_zip_member;

typedef struct wp_zip {
    wp_region file;
    uint64_t directory_offset;
    wp_zip_member *members;
    size_t count;
    wp_table by_name;
    wp_arena arena;
    struct wp_zip_inflater *inflater; /* made on first use */
} wp_zip;

/* A file that starts as a zip and has no central directory is reported as truncated. */
wp_status wp_zip_open(const wp_region *file, wp_zip **out, wp_error *error);
void wp_zip_close(wp_zip *zip);

/* The member with exactly this name, or WP_ABSENT. */
size_t wp_zip_find(const wp_zip *zip, const char *name);

/* A member's bytes, inflated. The first read of a member checks the CRC of all of it. */
wp_region wp_zip_region(wp_zip *zip, size_t member);
/* The same with no check, for a header that must be listed without reading the data after it. */
wp_region wp_zip_unchecked_region(wp_zip *zip, size_t member);
/* Compares the two copies of a member's name, as any read of it does. */
wp_status wp_zip_locate(wp_zip *zip, size_t index, wp_error *error);
/* Checks the members that no read has checked yet. */
wp_status wp_zip_verify(wp_zip *zip, wp_error *error);

void wp_zip_inflater_free(struct wp_zip_inflater *self);

#endif
