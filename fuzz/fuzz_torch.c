/* Files from torch.save: legacy ones, and zips whose CRCs are 0 so that changes get past them. */
#include "support.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_source(&wp_torch_format, fuzz_write("input", data, size));
    return 0;
}
