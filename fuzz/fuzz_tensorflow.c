/* The input is a u16 size, a data file of that size, then one block of an index with its
 * compression byte. The rest of the index is built here, so that its checksums hold. */
#include "base/buffer.h"
#include "source/tensorflow/table.h"
#include "support.h"

#define HANDLE_BYTES 6

/* Appends a block, and gives its offset and size as varints padded to three bytes. */
static void add_block(wp_buffer *index, const uint8_t *block, size_t size,
                      uint8_t handle[HANDLE_BYTES]) {
    const size_t numbers[] = {index->size, size - 1};
    for (size_t i = 0; i < HANDLE_BYTES; i++) {
        handle[i] = (uint8_t)((numbers[i / 3] >> 7 * (i % 3) & 0x7fU) | (i % 3 < 2 ? 0x80U : 0));
    }
    uint32_t crc = wp_crc32c_mask(wp_crc32c(0, block, size));
    wp_buffer_add(index, block, size);
    wp_buffer_add(index, &crc, sizeof crc);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    wp_bytes input = {.at = data, .left = size};
    size_t data_bytes = wp_bytes_little(&input, 2);
    const uint8_t *tensors = wp_bytes_take(&input, data_bytes);
    if (!input.left) {
        return 0;
    }
    /* Each ends in a count of no restart points and the byte for no compression. */
    const uint8_t no_entries[4 + 1] = {0};
    uint8_t one_entry[3 + HANDLE_BYTES + 4 + 1] = {0, 0, HANDLE_BYTES};
    uint8_t footer[40] = {0};
    const uint64_t magic = WP_TF_TABLE_MAGIC;
    wp_buffer index = {0};
    add_block(&index, input.at, input.left, one_entry + 3);
    add_block(&index, no_entries, sizeof no_entries, footer);
    add_block(&index, one_entry, sizeof one_entry, footer + HANDLE_BYTES);
    wp_buffer_add(&index, footer, sizeof footer);
    wp_buffer_add(&index, &magic, sizeof magic);
    fuzz_write("model.index", index.data, index.size);
    fuzz_source(NULL, fuzz_write("model.data-00000-of-00001", tensors, data_bytes));
    wp_buffer_free(&index);
    return 0;
}
