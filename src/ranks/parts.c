#include "ranks/parts.h"

#include "base/error.h"
#include "format/stored.h"
#include "format/tree_json.h"
#include "os/file.h"
#include "store/layout.h"

#include <stdlib.h>

#define FAILED ".failed"

static wp_status part_path(wp_path *path, const char *folder, int rank, const char *suffix,
                           wp_error *error) {
    return wp_path_format(path, error, "%s/%s%s", folder, wp_name_part(rank).text, suffix);
}

/* A report need not survive a power cut, since the commit that it leads to would not. */
static wp_status post(const char *folder, int rank, const char *suffix, const wp_buffer *text,
                      wp_error *error) {
    wp_path draft;
    wp_path final;
    wp_file file;
    WP_TRY(part_path(&draft, folder, rank, *suffix ? ".draft" FAILED : ".draft", error));
    WP_TRY(part_path(&final, folder, rank, suffix, error));
    WP_TRY(wp_file_create(&file, draft.text, error));
    wp_status status = wp_file_write(&file, 0, text->data, text->size, error);
    wp_file_close(&file);
    /* A failure is worth reporting even when a full disk takes none of its words. */
    return status == WP_OK || *suffix ? wp_path_rename(draft.text, final.text, error) : status;
}

static void write_not_finite(const wp_packing *packing, wp_buffer *text) {
    size_t count = 0;
    for (size_t f = 0; f < packing->file_count; f++) {
        for (size_t i = 0; i < packing->files[f].piece_count; i++) {
            const wp_piece *piece = &packing->files[f].pieces[i];
            if (piece->holds) {
                wp_buffer_text(text, count++ ? ",[" : "[");
                wp_json_write_string(text, piece->name);
                wp_buffer_printf(text, ",%d,%d]", piece->holds == WP_HAS_NAN, piece->worsened);
            }
        }
    }
}

wp_status wp_part_write(const wp_packing *packing, const char *tree, wp_buffer *text,
                        wp_error *error) {
    wp_envelope_begin(text);
    wp_buffer_text(text, "\"sizes\":[");
    for (size_t i = 0; i < packing->file_count; i++) {
        wp_file_size file;
        WP_TRY(wp_data_file_describe(&packing->files[i], &file, error));
        wp_buffer_printf(text, "%s[\"%s\",%llu,%d,%d,", i ? "," : "", file.name,
                         (unsigned long long)file.size_bytes, packing->files[i].linked,
                         file.supplied);
        wp_json_write_hash(text, file.digest);
        wp_buffer_text(text, "]");
    }
    wp_buffer_text(text, "],\"not_finite\":[");
    write_not_finite(packing, text);
    wp_buffer_text(text, "],\"tree\":");
    wp_buffer_text(text, tree);
    wp_buffer_text(text, "}\n");
    wp_files_write(packing->files, packing->file_count, text);
    return wp_envelope_seal(text, error);
}

wp_status wp_part_post(const char *folder, int rank, const wp_packing *packing, const char *tree,
                       wp_error *error) {
    wp_buffer text = {0};
    wp_status status = wp_part_write(packing, tree, &text, error);
    status = status == WP_OK ? post(folder, rank, "", &text, error) : status;
    wp_buffer_free(&text);
    return status;
}

void wp_part_post_failure(const char *folder, int rank, const char *message) {
    wp_buffer text = {.data = (char *)message, .size = strlen(message)};
    (void)post(folder, rank, FAILED, &text, NULL);
}

/* Marks the ranks that have reported, counts them, and finds the first that failed. */
static wp_status look(const char *folder, int world_size, bool *reported, int *count, int *failed,
                      wp_error *error) {
    wp_folder_names names;
    wp_status status = wp_folder_list(folder, &names, error);
    for (size_t i = 0; status == WP_OK && i < names.count; i++) {
        char *rest = NULL;
        long rank = strncmp(names.names[i], "part-", 5) ? 0 : strtol(names.names[i] + 5, &rest, 10);
        if (rank <= 0 || rank >= world_size || reported[rank]) {
            continue;
        }
        bool failure = strcmp(rest, WP_UNFINISHED FAILED) == 0;
        reported[rank] = failure || strcmp(rest, WP_UNFINISHED) == 0;
        *count += reported[rank];
        *failed = failure && !*failed ? (int)rank : *failed;
    }
    wp_folder_names_free(&names);
    return status;
}

static wp_status explain_silence(const char *folder, int world_size, const bool *reported,
                                 int64_t timeout_ns, wp_error *error) {
    enum { SHOWN = 8 };
    char duration[32];
    int shown = 0;
    wp_error_set(error, WP_TIMEOUT, "%s: no part came from", folder);
    for (int rank = 1; rank < world_size && shown <= SHOWN; rank++) {
        if (!reported[rank] && shown++ < SHOWN) {
            wp_error_append(error, "%s rank %d", shown > 1 ? "," : "", rank);
        }
    }
    wp_error_append(error, "%s within %s, so nothing was committed. That process may have died.",
                    shown > SHOWN ? " and others" : "", wp_duration_format(timeout_ns, duration));
    return WP_TIMEOUT;
}

static wp_status explain_failure(const char *folder, int rank, wp_error *error) {
    wp_path path;
    wp_buffer message = {0};
    WP_TRY(part_path(&path, folder, rank, FAILED, error));
    (void)wp_file_load(path.text, sizeof error->message, &message, NULL);
    wp_error_set(error, WP_CORRUPT, "Rank %d could not write its part. %s", rank,
                 message.size ? message.data : "");
    wp_buffer_free(&message);
    return WP_CORRUPT;
}

wp_status wp_parts_await(const char *folder, int world_size, const wp_timeouts *timeouts,
                         wp_progress *progress, wp_error *error) {
    enum { SHORTEST_PAUSE_NS = 200000, LONGEST_PAUSE_NS = 100000000 };
    wp_status status = WP_OK;
    int count = 1;
    int failed = 0;
    int64_t heard_ns = wp_clock_steady_ns();
    bool *reported = calloc((size_t)world_size, sizeof *reported);
    WP_CHECK(reported ? WP_OK : WP_OUT_OF_MEMORY(error));
    while (count < world_size) {
        int before = count;
        WP_CHECK(look(folder, world_size, reported, &count, &failed, error));
        heard_ns = count > before ? wp_clock_steady_ns() : heard_ns;
        int64_t silent_ns = wp_clock_steady_ns() - heard_ns;
        int64_t timeout_ns = *timeouts->failing ? timeouts->failing_ns : timeouts->usual_ns;
        if (silent_ns > timeout_ns) {
            WP_CHECK(explain_silence(folder, world_size, reported, timeout_ns, error));
        }
        if (count < world_size) {
            WP_CHECK(wp_progress_poll(progress, error));
            wp_clock_sleep((int64_t)wp_min(SHORTEST_PAUSE_NS + silent_ns / 32, LONGEST_PAUSE_NS));
        }
    }
    status = failed ? explain_failure(folder, failed, error) : WP_OK;
done:
    free(reported);
    return status;
}

/* What rank 0 gathers from all the parts. */
typedef struct joining {
    wp_draft draft;
    uint64_t parent_commit;
    const wp_poisons *parent;
    wp_poisons *poisons;
} joining;

static wp_status note_poison(const joining *job, const char *name, bool nan, bool worsened,
                             wp_error *error) {
    return job->poisons && name ? wp_poisons_note(job->poisons, job->parent, job->parent_commit,
                                                  name, nan, worsened, error)
                                : WP_OK;
}

static wp_status add_own_file(joining *job, const wp_data_file *file, wp_error *error) {
    wp_file_size listed;
    WP_TRY(wp_data_file_describe(file, &listed, error));
    wp_draft_add_file(&job->draft, &listed, file->linked);
    for (const wp_piece *piece = file->pieces; piece < file->pieces + file->piece_count; piece++) {
        WP_TRY(piece->holds ? note_poison(job, piece->name, piece->holds == WP_HAS_NAN,
                                          piece->worsened, error)
                            : WP_OK);
    }
    return WP_OK;
}

static json_int_t number_at(const json_t *row, size_t index) {
    return json_integer_value(json_array_get(row, index));
}

static wp_status add_reported_files(joining *job, const json_t *report, wp_error *error) {
    size_t i = 0;
    const json_t *row = NULL;
    json_array_foreach(json_object_get(report, "sizes"), i, row) {
        const char *name = json_string_value(json_array_get(row, 0));
        wp_file_size file = {name ? name : "", number_at(row, 1), .supplied = number_at(row, 3)};
        file.has_digest =
            file.size_bytes >= WP_LINK_FROM_BYTES &&
            wp_json_read_hex(json_array_get(row, 4), &file.digest, sizeof file.digest);
        wp_draft_add_file(&job->draft, &file, number_at(row, 2));
    }
    json_array_foreach(json_object_get(report, "not_finite"), i, row) {
        WP_TRY(note_poison(job, json_string_value(json_array_get(row, 0)), number_at(row, 1),
                           number_at(row, 2), error));
    }
    return WP_OK;
}

/* A report is one JSON object, and then its files on a line of their own, which is copied as it is.
 */
static wp_status add_report(const char *text, size_t size, const char *label, const json_t *base,
                            joining *job, wp_error *error) {
    wp_status status = WP_OK;
    wp_buffer patch = {0};
    json_t *report = NULL;
    size_t body = 0;
    wp_hash seal;
    WP_TRY(wp_envelope_open(text, size, label, &body, &seal, error));
    const char *files = strrchr(text, '\n');
    WP_TRY(files ? WP_OK : wp_json_malformed(label, "layout", error));
    WP_CHECK(wp_json_parse(text, (size_t)(files - text), label, &report, error));
    WP_CHECK(add_reported_files(job, report, error));
    wp_tree_write_patch(base, json_object_get(report, "tree"), &patch);
    WP_CHECK(wp_buffer_check(&patch, error));
    wp_draft_add_part(&job->draft, files + 1, patch.data);
done:
    json_decref(report);
    wp_buffer_free(&patch);
    return status;
}

static wp_status take_report(const char *folder, int rank, const json_t *base, joining *job,
                             wp_error *error) {
    wp_status status = WP_OK;
    wp_path path;
    wp_buffer text = {0};
    WP_TRY(part_path(&path, folder, rank, "", error));
    WP_CHECK(wp_file_load(path.text, WP_MANIFEST_LIMIT_BYTES, &text, error));
    WP_CHECK(add_report(text.data, text.size, path.text, base, job, error));
    status = wp_path_remove(path.text, error);
done:
    wp_buffer_free(&text);
    return status;
}

/* A checkpoint that could not be read back must not be committed. */
static wp_status check_whole(const wp_buffer *text, wp_error *error) {
    static const char label[] = "The state cannot be saved";
    wp_status status = WP_OK;
    wp_manifest manifest;
    wp_stored_index index = {0};
    wp_node *tree = NULL;
    WP_CHECK(wp_manifest_read(text->data, text->size, label, 0, &manifest, error));
    WP_CHECK(wp_stored_index_build(&manifest, 0, label, &index, error));
    status = wp_stored_tree(&manifest, &index, label, &tree, error);
done:
    wp_node_free(tree);
    wp_stored_index_free(&index);
    wp_manifest_free(&manifest);
    if (status == WP_CORRUPT && error) {
        error->status = WP_INVALID;
    }
    return status == WP_CORRUPT ? WP_INVALID : status;
}

wp_status wp_parts_join(const char *folder, int world_size, const wp_packing *packing,
                        const char *tree, wp_summary *summary, const wp_poisons *parent,
                        wp_poisons *poisons, wp_buffer *manifest, wp_error *error) {
    wp_status status = WP_OK;
    joining job = {
        .parent_commit = summary->about.parent_commit, .parent = parent, .poisons = poisons};
    wp_buffer files = {0};
    json_t *base = NULL;
    for (size_t i = 0; i < packing->file_count; i++) {
        WP_CHECK(add_own_file(&job, &packing->files[i], error));
    }
    wp_files_write(packing->files, packing->file_count, &files);
    WP_CHECK(wp_buffer_check(&files, error));
    wp_draft_add_part(&job.draft, files.data, NULL);
    if (world_size > 1) {
        WP_CHECK(wp_json_parse(tree, strlen(tree), folder, &base, error));
    }
    for (int rank = 1; rank < world_size; rank++) {
        WP_CHECK(take_report(folder, rank, base, &job, error));
    }
    summary->about.poisons = poisons ? poisons->items : NULL;
    summary->about.poison_count = poisons ? poisons->count : 0;
    summary->about.tensor_count = packing->leaves.count;
    WP_CHECK(wp_draft_finish(&job.draft, summary, tree, manifest, error));
    if (world_size > 1 || packing->any_sharded) {
        status = check_whole(manifest, error);
    }
done:
    json_decref(base);
    wp_buffer_free(&files);
    wp_draft_free(&job.draft);
    return status;
}

wp_status wp_reports_join(const char *const *reports, int world_size, const char *tree,
                          wp_summary *summary, const wp_poisons *parent, wp_poisons *poisons,
                          wp_buffer *manifest, wp_error *error) {
    wp_status status = WP_OK;
    const char *label = summary->about.path;
    joining job = {
        .parent_commit = summary->about.parent_commit, .parent = parent, .poisons = poisons};
    json_t *base = NULL;
    WP_CHECK(wp_json_parse(tree, strlen(tree), label, &base, error));
    for (int rank = 0; rank < world_size; rank++) {
        WP_CHECK(add_report(reports[rank], strlen(reports[rank]), label, base, &job, error));
    }
    summary->about.poisons = poisons->items;
    summary->about.poison_count = poisons->count;
    WP_CHECK(wp_draft_finish(&job.draft, summary, tree, manifest, error));
    status = check_whole(manifest, error);
done:
    json_decref(base);
    wp_draft_free(&job.draft);
    return status;
}
