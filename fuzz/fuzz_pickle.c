/* The pickle reader, with the NumPy, MXNet and torch values that a plain pickle can hold. */
#include "support.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_source(&wp_pickle_format, fuzz_write("input", data, size));
    return 0;
}
