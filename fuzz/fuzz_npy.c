/* NumPy's files, alone and in a zip. */
#include "source/npy.h"
#include "support.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_source(size && data[0] == 'P' ? wp_npz_open : wp_npy_open,
                fuzz_write("input", data, size));
    return 0;
}
