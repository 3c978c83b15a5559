/* The input is the folder of a Waypost checkpoint, which is listed, read and verified. */
#include "base/checked.h"
#include "support.h"

#include <stdlib.h>
#include <string.h>

static const wp_io one_thread = {.struct_size = sizeof one_thread, .threads = 1};

/* As a whole and as bytes, into buffers of the exact size. Both ways must agree. */
static void read_entry(wp_reader *reader, size_t index, bool verified) {
    const wp_entry *entry = wp_reader_entry(reader, index);
    if (entry->size_bytes == 0 || entry->size_bytes > WP_MIB) {
        return;
    }
    wp_error error = {0};
    char *whole = malloc(entry->size_bytes);
    char *bytes = malloc(entry->size_bytes);
    FUZZ_REQUIRE(whole && bytes);
    wp_read read = {index, NULL, {entry->dtype, entry->ndim, entry->shape, .data = whole}};
    if (entry->dtype == WP_OPAQUE) {
        read.target.opaque_type = entry->dtype_name;
        read.target.opaque_bytes = entry->size_bytes;
    }
    wp_status status = wp_reader_read(reader, &read, 1, &one_thread, &error);
    fuzz_check_error(status, &error);
    FUZZ_REQUIRE(status == WP_OK || !verified);
    FUZZ_REQUIRE(wp_reader_read_bytes(reader, index, 0, bytes, entry->size_bytes, NULL) == status);
    FUZZ_REQUIRE(status != WP_OK || memcmp(whole, bytes, entry->size_bytes) == 0);
    free(whole);
    free(bytes);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    wp_error error = {0};
    wp_listing *listing = NULL;
    wp_reader *reader = NULL;
    const wp_reader_options options = {.struct_size = sizeof options, .rank = (int)(size % 2)};
    fuzz_write_folder(data, size);
    fuzz_check_error(wp_listing_open(fuzz_folder(), NULL, &listing, &error), &error);
    wp_listing_free(listing);
    wp_status status = wp_reader_open(fuzz_folder(), &options, &reader, &error);
    fuzz_check_error(status, &error);
    if (status == WP_OK) {
        status = wp_reader_verify(reader, &one_thread, &error);
        fuzz_check_error(status, &error);
        for (size_t i = 0; i < wp_reader_count(reader); i++) {
            read_entry(reader, i, status == WP_OK);
        }
    }
    wp_reader_close(reader);
    return 0;
}
