/* The metadata of torch.distributed.checkpoint, and the items that it points to. The input is a
 * folder. */
#include "os/path.h"
#include "support.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    wp_path metadata;
    fuzz_write_folder(data, size);
    FUZZ_REQUIRE(wp_path_join(&metadata, fuzz_folder(), ".metadata", NULL) == WP_OK);
    fuzz_source(&wp_dcp_format, metadata.text);
    return 0;
}
