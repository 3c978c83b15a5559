/* NumPy's files, alone and in a zip. */
#include "support.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_source(size && data[0] == 'P' ? &wp_npz_format : &wp_npy_format,
                fuzz_write("input", data, size));
    return 0;
}
