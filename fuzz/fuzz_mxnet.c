/* MXNet's .params files. */
#include "source/mxnet.h"
#include "support.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_source(wp_mxnet_open, fuzz_write("input", data, size));
    return 0;
}
