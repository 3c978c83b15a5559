/* The calls of a source that serves one range of a tensor at a time. */
#include "base/error.h"
#include "format/tree.h"
#include "source/source.h"

#include <stdlib.h>

#define STEP_BYTES (8 * WP_MIB)

/* A request with no target is only checked. `*step` is allocated when it is first needed. */
static wp_status read_one(wp_source *source, const wp_read_request *request, char **step,
                          wp_progress *progress, wp_error *error) {
    const wp_tensor *tensor = request->entry->node->tensor;
    bool straight = !request->shape && request->target;
    uint64_t begin = 0;
    uint64_t end = 0;
    if (!wp_read_request_range(request, tensor, &begin, &end)) {
        return WP_OK;
    }
    if (!straight && !*step && !(*step = malloc(STEP_BYTES))) {
        return WP_OUT_OF_MEMORY(error);
    }
    for (uint64_t at = begin; at < end; at += STEP_BYTES) {
        uint64_t size = wp_min(STEP_BYTES, end - at);
        char *bytes = straight ? request->target + (at - begin) : *step;
        WP_TRY(source->read_range(source, tensor, at, bytes, size, error));
        if (request->shape) {
            wp_read_request_fill(request, tensor, at, bytes, size);
        }
        progress->done_bytes += size;
        WP_TRY(wp_progress_poll(progress, error));
    }
    return WP_OK;
}

wp_status wp_ranges_read(wp_source *source, const wp_read_request *requests, size_t count,
                         wp_progress *progress, wp_error *error) {
    wp_status status = WP_OK;
    char *step = NULL;
    for (size_t i = 0; status == WP_OK && i < count; i++) {
        status = read_one(source, &requests[i], &step, progress, error);
    }
    free(step);
    return status;
}

wp_status wp_ranges_verify(wp_source *source, const wp_entry *entries, size_t count,
                           const wp_io *io, wp_error *error) {
    wp_status status = WP_OK;
    wp_progress progress = {.io = io};
    char *step = NULL;
    for (size_t i = 0; i < count; i++) {
        progress.total_bytes += entries[i].stored_as == i ? entries[i].size_bytes : 0;
    }
    for (size_t i = 0; status == WP_OK && i < count; i++) {
        wp_read_request whole = {&entries[i], .size_bytes = entries[i].size_bytes};
        status =
            entries[i].stored_as == i ? read_one(source, &whole, &step, &progress, error) : WP_OK;
    }
    free(step);
    return status == WP_OK && source->verify_rest ? source->verify_rest(source, error) : status;
}
