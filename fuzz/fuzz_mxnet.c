/* MXNet's .params files. */
#include "support.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_source(&wp_mxnet_format, fuzz_write("input", data, size));
    return 0;
}
