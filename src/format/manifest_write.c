#include "format/manifest.h"

#include "base/error.h"
#include "format/tensor.h"

#include <inttypes.h>
#include <stdio.h>

static void write_count(wp_buffer *out, const char *key, uint64_t count) {
    wp_buffer_text(out, key);
    wp_buffer_integer(out, (int64_t)count);
}

static void write_piece(const wp_piece *piece, wp_buffer *out) {
    const wp_tensor *tensor = &piece->tensor;
    wp_buffer_text(out, "{\"name\":");
    wp_json_write_string(out, piece->name);
    wp_buffer_text(out, ",\"dtype\":");
    wp_json_write_string(out, wp_tensor_type(tensor));
    wp_buffer_text(out, ",\"shape\":");
    wp_json_write_dims(out, tensor->ndim, tensor->shape);
    if (piece->order) {
        int64_t order[WP_MAX_DIMS];
        for (int d = 0; d < tensor->ndim; d++) {
            order[d] = piece->order[d];
        }
        wp_buffer_text(out, ",\"order\":");
        wp_json_write_dims(out, tensor->ndim, order);
    }
    if (tensor->placement == WP_OWN) {
        wp_buffer_text(out, ",\"placement\":\"own\"");
    } else if (tensor->placement == WP_SHARDED) {
        wp_buffer_text(out, ",\"placement\":\"sharded\",\"full_shape\":");
        wp_json_write_dims(out, tensor->ndim, tensor->full_shape);
        wp_buffer_text(out, ",\"start\":");
        wp_json_write_dims(out, tensor->ndim, tensor->start);
        wp_buffer_text(out, piece->is_cut ? ",\"cut\":true" : "");
    }
    if (piece->holds) {
        wp_buffer_printf(out, ",\"holds\":\"%s\"", piece->holds == WP_HAS_NAN ? "nan" : "infinity");
    }
    write_count(out, ",\"offset\":", piece->offset);
    write_count(out, ",\"bytes\":", piece->size_bytes);
    wp_buffer_text(out, ",\"hashes\":[");
    for (uint64_t i = 0; i < wp_chunk_count(piece->size_bytes, WP_CHUNK_BYTES); i++) {
        wp_buffer_text(out, i ? "," : "");
        wp_json_write_hash(out, piece->hashes[i]);
    }
    wp_buffer_text(out, "]}");
}

void wp_files_write(const wp_data_file *files, size_t count, wp_buffer *out) {
    wp_buffer_text(out, "[");
    for (size_t i = 0; i < count; i++) {
        const wp_data_file *file = &files[i];
        wp_buffer_printf(out, "%s{\"name\":\"%s\",\"linked\":%s", i ? "," : "", file->name,
                         file->linked ? "true" : "false");
        write_count(out, ",\"header_bytes\":", file->header_bytes);
        wp_buffer_text(out, ",\"header_hash\":");
        wp_json_write_hash(out, file->header_hash);
        wp_buffer_text(out, ",\"tensors\":[");
        for (size_t k = 0; k < file->piece_count; k++) {
            wp_buffer_text(out, k ? "," : "");
            write_piece(&file->pieces[k], out);
        }
        wp_buffer_text(out, "]}");
    }
    wp_buffer_text(out, "]");
}

wp_status wp_data_file_digest(const wp_data_file *file, uint64_t chunk_bytes, wp_hash *out,
                              wp_error *error) {
    wp_buffer hashes = {0};
    wp_buffer_add(&hashes, &file->header_hash, sizeof(wp_hash));
    for (size_t i = 0; i < file->piece_count; i++) {
        const wp_piece *piece = &file->pieces[i];
        wp_buffer_add(&hashes, piece->hashes,
                      wp_chunk_count(piece->size_bytes, chunk_bytes) * sizeof(wp_hash));
    }
    wp_status status = wp_buffer_check(&hashes, error);
    *out = wp_hash_bytes(wp_buffer_string(&hashes), hashes.size);
    wp_buffer_free(&hashes);
    return status;
}

wp_status wp_data_file_describe(const wp_data_file *file, wp_file_size *out, wp_error *error) {
    *out = (wp_file_size){file->name, file->size_bytes, file->size_bytes >= WP_LINK_FROM_BYTES,
                          .supplied = file->supplied};
    return out->has_digest ? wp_data_file_digest(file, WP_CHUNK_BYTES, &out->digest, error) : WP_OK;
}

void wp_summary_derive(wp_summary *summary) {
    wp_checkpoint *about = &summary->about;
    bool in_run = !wp_hash_equal(summary->run, (wp_hash){0});
    for (size_t i = 0; in_run && i < sizeof summary->run.bytes; i++) {
        (void)snprintf(about->run_id + 2 * i, 3, "%02x", summary->run.bytes[i]);
    }
    about->poisoned = false;
    for (size_t i = 0; i < about->poison_count; i++) {
        about->poisoned = about->poisoned || about->poisons[i].nan;
    }
}

static void add_member(wp_buffer *members, const char *name) {
    wp_buffer_text(members, members->size ? "," : "");
    wp_json_write_string(members, name);
}

void wp_draft_add_file(wp_draft *draft, const wp_file_size *file, bool linked) {
    add_member(&draft->sizes, file->name);
    write_count(&draft->sizes, ":", file->size_bytes);
    if (file->has_digest) {
        add_member(&draft->contents, file->name);
        wp_buffer_text(&draft->contents, ":{\"digest\":");
        wp_json_write_hash(&draft->contents, file->digest);
        wp_buffer_text(&draft->contents, file->supplied ? ",\"supplied\":true}" : "}");
    }
    if (linked && !file->supplied) {
        draft->unsupplied_links += wp_hash_word(file->digest);
    }
    draft->size_bytes += file->size_bytes;
    draft->new_bytes += linked ? 0 : file->size_bytes;
}

void wp_draft_add_part(wp_draft *draft, const char *files, const char *patch) {
    wp_buffer_text(&draft->parts, draft->part_count++ ? ",\n{\"files\":" : "{\"files\":");
    wp_buffer_text(&draft->parts, files);
    wp_buffer_text(&draft->parts, ",\"own\":");
    wp_buffer_text(&draft->parts, patch ? patch : "[]");
    wp_buffer_text(&draft->parts, "}");
}

static void write_keep(const wp_keep *keep, wp_buffer *out) {
    write_count(out, "{\"last\":", wp_min(keep->last, INT64_MAX));
    write_count(out, ",\"every_ns\":", keep->every_ns);
    write_count(out, ",\"every_steps\":", keep->every_steps);
    wp_buffer_text(out, ",\"best\":[");
    for (size_t i = 0; i < keep->best_count; i++) {
        wp_buffer_text(out, i ? ",{\"metric\":" : "{\"metric\":");
        wp_json_write_string(out, keep->best[i].metric);
        write_count(out, ",\"count\":", wp_min(keep->best[i].count, INT64_MAX));
        wp_buffer_text(out, keep->best[i].highest ? ",\"highest\":true}" : ",\"highest\":false}");
    }
    for (size_t i = 0; i < keep->only_count; i++) {
        wp_buffer_text(out, i ? "," : "],\"only\":[");
        wp_json_write_string(out, keep->only[i]);
    }
    wp_buffer_text(out, "]}");
}

static void write_poisons(const wp_checkpoint *about, wp_buffer *out) {
    for (size_t i = 0; i < about->poison_count; i++) {
        wp_buffer_text(out, i ? ",{\"tensor\":" : ",\"poisons\":[{\"tensor\":");
        wp_json_write_string(out, about->poisons[i].tensor);
        write_count(out, ",\"healthy\":", about->poisons[i].healthy_commit);
        wp_buffer_text(out, about->poisons[i].nan ? ",\"nan\":true}" : ",\"nan\":false}");
    }
    wp_buffer_text(out, about->poison_count ? "]" : "");
}

static void write_abandons(const wp_checkpoint *about, wp_buffer *out) {
    for (size_t i = 0; i < about->abandon_count; i++) {
        write_count(out, i ? ",[" : ",\"abandons\":[[", about->abandons[i].first);
        write_count(out, ",", about->abandons[i].last);
        wp_buffer_text(out, i + 1 < about->abandon_count ? "]" : "]]");
    }
}

wp_status wp_draft_finish(wp_draft *draft, wp_summary *summary, const char *tree, wp_buffer *out,
                          wp_error *error) {
    wp_checkpoint *about = &summary->about;
    WP_TRY(wp_buffer_check(&draft->parts, error));
    WP_TRY(wp_buffer_check(&draft->sizes, error));
    WP_TRY(wp_buffer_check(&draft->contents, error));
    wp_summary_derive(summary);
    summary->unsupplied_links = draft->unsupplied_links;
    about->world_size = draft->part_count;
    about->size_bytes = draft->size_bytes;
    about->new_bytes = draft->new_bytes;

    wp_envelope_begin(out);
    wp_buffer_text(out, "\"summary\":{\"run\":");
    wp_json_write_hash(out, summary->run);
    wp_buffer_printf(out,
                     ",\"commit\":%" PRIu64 ",\"parent\":%" PRIu64 ",\"step\":%" PRId64
                     ",\"time_ns\":%" PRId64 ",\"world_size\":%d,\"pinned\":%s",
                     about->commit, about->parent_commit, about->step, about->time_ns,
                     about->world_size, about->pinned ? "true" : "false");
    write_count(out, ",\"tensors\":", about->tensor_count);
    write_count(out, ",\"new_bytes\":", about->new_bytes);
    write_count(out, ",\"chunk_bytes\":", WP_CHUNK_BYTES);
    wp_buffer_text(out, ",\"metrics\":");
    wp_json_write_metrics(out, about->metrics, about->metric_count);
    wp_buffer_text(out, ",\"keep\":");
    write_keep(&summary->keep, out);
    write_poisons(about, out);
    write_abandons(about, out);
    if (about->repeat_count) {
        wp_buffer_text(out, ",\"repeats\":");
        wp_json_write_metrics(out, about->repeats, about->repeat_count);
    }
    if (summary->rolled_back) {
        write_count(out, ",\"resume_step\":", summary->resume_step);
    }
    if (summary->copy_of) {
        write_count(out, ",\"copy_of\":", summary->copy_of);
    }
    if (about->trimmed_to) {
        wp_buffer_text(out, ",\"trimmed_to\":");
        wp_json_write_string(out, about->trimmed_to);
        wp_buffer_text(out, ",\"origin\":");
        wp_json_write_hash(out, summary->origin);
    }
    if (draft->contents.size) {
        wp_buffer_printf(out, ",\"contents\":{%s}", draft->contents.data);
    }
    wp_buffer_text(out, ",\"files\":{");
    wp_buffer_add(out, draft->sizes.data, draft->sizes.size);
    wp_buffer_text(out, "}},\n\"tree\":");
    wp_buffer_text(out, tree);
    wp_buffer_text(out, ",\n\"parts\":[\n");
    wp_buffer_add(out, draft->parts.data, draft->parts.size);
    wp_buffer_text(out, "\n]}\n");
    if (out->size > WP_MANIFEST_LIMIT_BYTES) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "The values of the state pass the manifest's limit of 2 GiB. "
                       "Keep large data in tensors.");
    }
    return wp_envelope_seal(out, error);
}

void wp_draft_free(wp_draft *draft) {
    wp_buffer_free(&draft->parts);
    wp_buffer_free(&draft->sizes);
    wp_buffer_free(&draft->contents);
    *draft = (wp_draft){0};
}
