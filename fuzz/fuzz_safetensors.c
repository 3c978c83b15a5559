/* The input is a safetensors file, with a zero byte after the header in the place of its length, so
 * that the header can grow and shrink. */
#include "support.h"

#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const uint8_t *end = memchr(data, 0, size);
    wp_buffer file = {0};
    if (end) {
        uint64_t length = (uint64_t)(end - data);
        wp_buffer_add(&file, &length, sizeof length);
        wp_buffer_add(&file, data, length);
        wp_buffer_add(&file, end + 1, size - length - 1);
    } else {
        wp_buffer_add(&file, data, size);
    }
    fuzz_source(&wp_safetensors_format, fuzz_write("model.safetensors", file.data, file.size));
    wp_buffer_free(&file);
    return 0;
}
