/* What zip.c, which reads the directory, shares with member.c, which reads the data. */
#ifndef WP_SOURCE_ZIP_INTERNAL_H
#define WP_SOURCE_ZIP_INTERNAL_H

#include "base/buffer.h"
#include "source/zip/zip.h"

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

struct wp_zip {
    wp_region file;
    uint64_t directory_offset;
    wp_zip_member *members;
    size_t count;
    wp_table by_name;
    wp_arena arena;
    struct wp_zip_inflater *inflater; /* made on first use */
};

void wp_zip_inflater_free(struct wp_zip_inflater *self);

#endif
