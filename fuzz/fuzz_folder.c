/* Finding a model: detection, shard indexes, split GGUF and TensorFlow's "checkpoint" file. The
 * input is a folder. */
#include "support.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *last = fuzz_write_folder(data, size);
    fuzz_source(NULL, fuzz_folder());
    if (last) {
        fuzz_source(NULL, last);
    }
    return 0;
}
