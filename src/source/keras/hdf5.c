/* Keras's weights: an HDF5 file, a zip that holds one, or the JSON index of several. They are
 * recognised here, and read by the Python package. */
#include "base/bytes.h"
#include "base/checked.h"
#include "base/error.h"
#include "source/common/foreign.h"
#include "source/common/sniff.h"

#include <string.h>

#define HDF5_MAGIC "\x89HDF\r\n\x1a\n"

/* The superblock may follow a block of the user's, of 512 bytes or a larger power of two. */
static size_t find_superblock(const wp_sample *file) {
    for (size_t offset = 0; offset < WP_SAMPLE_BYTES; offset = wp_max(2 * offset, 512)) {
        if (wp_sample_has(file, offset, WP_MAGIC(HDF5_MAGIC))) {
            return offset;
        }
    }
    return WP_ABSENT;
}

static bool recognise(const wp_sample *file) {
    return find_superblock(file) != WP_ABSENT ||
           (file->text[0] == '{' && strstr(file->text, "\"weight_map\"") &&
            wp_sniff_ends_with(file->path, ".weights.json"));
}

static bool recognise_zip(const wp_zip *zip) {
    return wp_zip_find(zip, "model.weights.h5") != WP_ABSENT;
}

/* The superblock's end-of-file address, which is the third of its addresses. 0 if unknown. */
static uint64_t hdf5_size(const wp_sample *file) {
    static const size_t addresses_at[] = {24, 28, 12, 12};
    size_t start = find_superblock(file);
    size_t version = start == WP_ABSENT ? SIZE_MAX : (uint8_t)file->head[start + 8];
    if (version >= WP_COUNT(addresses_at)) {
        return 0;
    }
    size_t width = (uint8_t)file->head[start + (version < 2 ? 13 : 9)];
    size_t at = start + addresses_at[version] + 2 * width;
    if (at + width > file->head_bytes) {
        return at + width;
    }
    wp_bytes address = {.at = (const uint8_t *)file->head + at, .left = width};
    return width <= 8 ? wp_bytes_little(&address, width) : 0;
}

static wp_status refuse(wp_foreign *source, const char *path, wp_error *error) {
    (void)source;
    wp_sample file;
    WP_TRY(wp_sample_take(path, &file, error));
    uint64_t needed = hdf5_size(&file);
    if (needed > file.size_bytes) {
        return wp_foreign_truncated(path, file.size_bytes, needed, error);
    }
    return WP_FAIL(error, WP_UNSUPPORTED,
                   "%s holds Keras weights in HDF5, which Waypost reads only from Python, through "
                   "h5py. After `pip install h5py`, use waypost.load(path), or make a copy that "
                   "this command reads with waypost.save(\"copy\", waypost.load(path)).",
                   path);
}

const wp_file_format wp_hdf5_format = {"hdf5",
                                       "Keras",
                                       .endings = {".h5", ".keras"},
                                       .magics = {{WP_MAGIC(HDF5_MAGIC)}},
                                       .recognise = recognise,
                                       .recognise_zip = recognise_zip,
                                       .read = refuse};
