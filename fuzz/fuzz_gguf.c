/* The input is a GGUF file. */
#include "support.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_source(&wp_gguf_format, fuzz_write("model.gguf", data, size));
    return 0;
}
