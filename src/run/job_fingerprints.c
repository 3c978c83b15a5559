/* Telling that a file of frozen tensors on a device is unchanged, without moving it to the host.
 *
 * A file's fingerprint is taken in the same pause in which its bytes are copied or compared, and is
 * remembered only with a save that commits. It is never stored. */
#include "base/error.h"
#include "run/save_job.h"

#include <string.h>

static bool is_frozen_on_device(const wp_data_file *file) {
    for (size_t i = 0; i < file->piece_count; i++) {
        uint32_t flags = file->pieces[i].tensor.flags & (WP_FROZEN | WP_INDIRECT | WP_DEFERRED);
        if (flags != (WP_FROZEN | WP_INDIRECT)) {
            return false;
        }
    }
    return true;
}

/* The tensor that was asked about last. The slices of a cut one share the whole's digest. */
typedef struct last_digest {
    const void *token;
    bool known;
    wp_hash hash;
} last_digest;

static wp_status take_fingerprint(const wp_io *io, wp_packed_file *packed, last_digest *last,
                                  wp_error *error) {
    const wp_data_file *file = packed->data;
    wp_hash chain[2] = {file->header_hash};
    for (size_t i = 0; i < file->piece_count; i++) {
        const wp_piece *piece = &file->pieces[i];
        if (piece->first_byte == 0 || piece->tensor.data != last->token) {
            *last = (last_digest){.token = piece->tensor.data};
            WP_TRY(io->fingerprint(io->context, piece->tensor.data, last->hash.bytes, &last->known,
                                   error));
        }
        if (!last->known) {
            return WP_OK;
        }
        chain[1] = last->hash;
        chain[0] = wp_hash_bytes(chain, sizeof chain);
    }
    packed->fingerprint = (wp_device_fingerprint){true, chain[0]};
    return WP_OK;
}

static void compare(wp_packed_file *packed) {
    const wp_data_file *file = packed->data;
    const wp_past_file *past = packed->previous;
    if (!past || !past->fingerprint.known || !packed->fingerprint.known ||
        !wp_hash_equal(past->fingerprint.hash, packed->fingerprint.hash)) {
        return;
    }
    for (size_t i = 0; i < file->piece_count; i++) {
        memcpy(file->pieces[i].hashes, past->pieces[i].hashes,
               wp_chunk_count(file->pieces[i].size_bytes, WP_CHUNK_BYTES) * sizeof(wp_hash));
    }
    packed->compared = true;
}

wp_status wp_job_compare_on_device(wp_save_job *job, wp_error *error) {
    const wp_io *io = &job->config->io;
    last_digest last = {0};
    if (!io->fingerprint || job->config->options.never_link) {
        return WP_OK;
    }
    for (size_t i = 0; i < job->packing.file_count; i++) {
        wp_packed_file *packed = &job->packing.packed_files[i];
        bool worthwhile =
            packed->data->size_bytes >= WP_LINK_FROM_BYTES || packed->data->pieces->is_cut;
        if (worthwhile && is_frozen_on_device(packed->data)) {
            WP_TRY(take_fingerprint(io, packed, &last, error));
            compare(packed);
        }
    }
    return WP_OK;
}
