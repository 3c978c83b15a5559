/* Writes a Waypost checkpoint. wp_save pulls each tensor from the source as it needs it. */
#include "base/error.h"
#include "tools/writers.h"

static wp_status pull(void *context, const wp_transfer *items, size_t count, wp_error *error) {
    for (const wp_transfer *item = items; item < items + count; item++) {
        wp_box box = {.ndim = item->ndim};
        for (int d = 0; d < item->ndim; d++) {
            box.start[d] = item->start[d];
            box.shape[d] = item->shape[d];
        }
        WP_TRY(wp_piece_reader_read(context, item->token, &box, item->host, error));
    }
    return WP_OK;
}

static bool relay_progress(void *context, uint64_t done_bytes, uint64_t total_bytes) {
    const wp_piece_reader *pieces = context;
    return !pieces->io.progress || pieces->io.progress(pieces->io.context, done_bytes, total_bytes);
}

wp_status wp_write_checkpoint(wp_conversion *job, wp_error *error) {
    wp_io io = {.struct_size = sizeof io,
                .threads = job->pieces.io.threads,
                .context = &job->pieces,
                .transfer = pull,
                .progress = relay_progress};
    wp_save_options options = {.struct_size = sizeof options, .io = &io};
    const wp_checkpoint *checkpoint = wp_reader_checkpoint(job->pieces.reader);
    if (checkpoint) {
        options.step = checkpoint->step;
        options.metrics = checkpoint->metrics;
        options.metric_count = checkpoint->metric_count;
    }
    wp_node *tree;
    WP_TRY(wp_match_tree(job->match, &tree, error));
    wp_status status =
        wp_save_checkpoint(job->path.text, tree, &options, job->options.overwrite, error);
    wp_node_free(tree);
    return status;
}
