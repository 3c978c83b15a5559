/* A manifest is validated here, so that no later code need distrust it. */
#include "format/manifest.h"

#include "base/error.h"
#include "format/part_search.h"
#include "format/splice.h"
#include "format/tensor.h"
#include "format/tree_json.h"

enum { MAX_RANKS = 1 << 24, CHUNK_UNIT_BYTES = 4096 };

typedef struct parser {
    const char *at;
    const char *end;
    const char *label;
    wp_arena *arena;
    wp_error *error;
} parser;

static wp_status malformed(const parser *in, const char *what) {
    return WP_FAIL(in->error, WP_CORRUPT, "%s is damaged: its %s is malformed.", in->label, what);
}

#define ALLOCATE(in, items, count) WP_ALLOCATE((in)->arena, items, count, (in)->error)

static bool skip(parser *in, const char *text) {
    size_t size = strlen(text);
    if ((size_t)(in->end - in->at) < size || memcmp(in->at, text, size) != 0) {
        return false;
    }
    in->at += size;
    return true;
}

/* Parses the one value between `prefix` and the end of the line, less a final comma. */
static wp_status parse_line(parser *in, const char *prefix, json_t **out) {
    const char *end = skip(in, prefix) ? memchr(in->at, '\n', (size_t)(in->end - in->at)) : NULL;
    const char *start = in->at;
    *out = NULL;
    if (!end || end == start) {
        return malformed(in, "layout");
    }
    in->at = end + 1;
    return wp_json_parse(start, (size_t)(end - start) - (end[-1] == ','), in->label, out,
                         in->error);
}

static bool get_count(const json_t *object, const char *key, uint64_t *count) {
    return wp_json_read_count(json_object_get(object, key), count);
}

static wp_status get_text(const parser *in, const json_t *object, const char *key,
                          const char **out) {
    const char *text = json_string_value(json_object_get(object, key));
    if (!text) {
        return malformed(in, key);
    }
    *out = wp_arena_text(in->arena, text);
    return *out ? WP_OK : WP_OUT_OF_MEMORY(in->error);
}

bool wp_is_data_file_name(const char *name) {
    if (strncmp(name, "data-", 5) != 0) {
        return false;
    }
    size_t digits = strspn(name + 5, "0123456789-");
    return digits > 0 && digits < 32 && strcmp(name + 5 + digits, ".safetensors") == 0;
}

static wp_status read_only(const parser *in, const json_t *list, wp_keep *keep) {
    const char **only = NULL;
    WP_TRY(ALLOCATE(in, only, json_array_size(list)));
    keep->only = only;
    keep->only_count = json_array_size(list);
    for (size_t i = 0; i < keep->only_count; i++) {
        const char *text = json_string_value(json_array_get(list, i));
        WP_TRY(text ? wp_arena_keep(in->arena, text, &only[i], in->error)
                    : malformed(in, "list of rules"));
    }
    return WP_OK;
}

static wp_status read_keep(const parser *in, const json_t *value, wp_keep *keep) {
    const json_t *rules = json_object_get(value, "best");
    uint64_t every_ns = 0;
    uint64_t every_steps = 0;
    wp_best *best = NULL;
    if (!get_count(value, "last", &keep->last) || !get_count(value, "every_ns", &every_ns) ||
        !get_count(value, "every_steps", &every_steps)) {
        return malformed(in, "list of rules");
    }
    WP_TRY(ALLOCATE(in, best, json_array_size(rules)));
    *keep = (wp_keep){sizeof *keep,         keep->last, (int64_t)every_ns,
                      (int64_t)every_steps, best,       .best_count = json_array_size(rules)};
    WP_TRY(read_only(in, json_object_get(value, "only"), keep));
    for (size_t i = 0; i < keep->best_count; i++) {
        const json_t *rule = json_array_get(rules, i);
        WP_TRY(get_text(in, rule, "metric", &best[i].metric));
        best[i].highest = json_is_true(json_object_get(rule, "highest"));
        if (!get_count(rule, "count", &best[i].count)) {
            return malformed(in, "list of rules");
        }
    }
    return WP_OK;
}

static wp_status read_poisons(const parser *in, const json_t *list, wp_checkpoint *about) {
    wp_poison *poisons = NULL;
    WP_TRY(ALLOCATE(in, poisons, json_array_size(list)));
    about->poisons = poisons;
    about->poison_count = json_array_size(list);
    for (size_t i = 0; i < about->poison_count; i++) {
        const json_t *value = json_array_get(list, i);
        WP_TRY(get_text(in, value, "tensor", &poisons[i].tensor));
        poisons[i].nan = json_is_true(json_object_get(value, "nan"));
        if (!get_count(value, "healthy", &poisons[i].healthy_commit)) {
            return malformed(in, "list of poisons");
        }
    }
    return WP_OK;
}

static wp_status read_abandons(const parser *in, const json_t *list, wp_checkpoint *about) {
    wp_commit_range *ranges = NULL;
    WP_TRY(ALLOCATE(in, ranges, json_array_size(list)));
    about->abandons = ranges;
    about->abandon_count = json_array_size(list);
    for (size_t i = 0; i < about->abandon_count; i++) {
        const json_t *pair = json_array_get(list, i);
        if (!wp_json_read_count(json_array_get(pair, 0), &ranges[i].first) ||
            !wp_json_read_count(json_array_get(pair, 1), &ranges[i].last)) {
            return malformed(in, "list of abandoned commits");
        }
    }
    return WP_OK;
}

static wp_status read_sizes(const parser *in, json_t *value, const json_t *contents,
                            wp_summary *out) {
    wp_file_size *file = NULL;
    const char *name = NULL;
    json_t *size = NULL;
    out->file_count = json_object_size(value);
    WP_TRY(ALLOCATE(in, file, out->file_count));
    out->files = file;
    json_object_foreach(value, name, size) {
        /* The form of the name also keeps it inside the checkpoint's folder. */
        if (!wp_is_data_file_name(name) || !wp_json_read_count(size, &file->size_bytes) ||
            !wp_add(out->about.size_bytes, file->size_bytes, &out->about.size_bytes)) {
            return malformed(in, "list of files");
        }
        const json_t *content = json_object_get(contents, name);
        file->has_digest = wp_json_read_hex(json_object_get(content, "digest"), &file->digest,
                                            sizeof file->digest);
        file->supplied = json_is_true(json_object_get(content, "supplied"));
        file->name = wp_arena_text(in->arena, name);
        if (!file++->name) {
            return WP_OUT_OF_MEMORY(in->error);
        }
    }
    return out->file_count ? WP_OK : malformed(in, "list of files");
}

static wp_status read_summary_members(const parser *in, json_t *value, wp_summary *out) {
    wp_checkpoint *about = &out->about;
    const json_t *time = json_object_get(value, "time_ns");
    uint64_t step = 0;
    uint64_t ranks = 0;
    if (!wp_json_read_hex(json_object_get(value, "run"), &out->run, sizeof out->run) ||
        !get_count(value, "commit", &about->commit) ||
        !get_count(value, "parent", &about->parent_commit) || !get_count(value, "step", &step) ||
        !json_is_integer(time) || !get_count(value, "world_size", &ranks) || ranks == 0 ||
        ranks > MAX_RANKS || !get_count(value, "tensors", &about->tensor_count) ||
        !get_count(value, "new_bytes", &about->new_bytes) ||
        !get_count(value, "chunk_bytes", &out->chunk_bytes) || out->chunk_bytes == 0 ||
        out->chunk_bytes % CHUNK_UNIT_BYTES || out->chunk_bytes > WP_CHUNK_LIMIT_BYTES) {
        return malformed(in, "summary");
    }
    about->step = (int64_t)step;
    about->time_ns = json_integer_value(time);
    about->world_size = (int)ranks;
    about->pinned = json_is_true(json_object_get(value, "pinned"));
    WP_TRY(wp_json_read_metrics(json_object_get(value, "metrics"), in->label, in->arena,
                                &about->metrics, &about->metric_count, in->error));
    WP_TRY(read_keep(in, json_object_get(value, "keep"), &out->keep));
    const json_t *repeats = json_object_get(value, "repeats");
    WP_TRY(repeats ? wp_json_read_metrics(repeats, in->label, in->arena, &about->repeats,
                                          &about->repeat_count, in->error)
                   : WP_OK);
    WP_TRY(read_poisons(in, json_object_get(value, "poisons"), about));
    WP_TRY(read_abandons(in, json_object_get(value, "abandons"), about));
    WP_TRY(json_object_get(value, "trimmed_to")
               ? get_text(in, value, "trimmed_to", &about->trimmed_to)
               : WP_OK);
    if (!wp_json_read_hex(json_object_get(value, "origin"), &out->origin, sizeof out->origin)) {
        out->origin = out->seal;
    }
    (void)get_count(value, "copy_of", &out->copy_of);
    out->rolled_back = get_count(value, "resume_step", &step);
    out->resume_step = (int64_t)step;
    wp_summary_derive(out);
    return read_sizes(in, json_object_get(value, "files"), json_object_get(value, "contents"), out);
}

static wp_status read_summary(parser *in, wp_summary *out) {
    size_t body = 0;
    json_t *value = NULL;
    *out = (wp_summary){0};
    WP_TRY(wp_envelope_open(in->at, (size_t)(in->end - in->at), in->label, &body, &out->seal,
                            in->error));
    in->at += body;
    WP_TRY(parse_line(in, "\"summary\":", &value));
    wp_status status = read_summary_members(in, value, out);
    json_decref(value);
    return status;
}

wp_status wp_summary_read(const char *text, size_t size, const char *label, wp_arena *arena,
                          wp_summary *out, wp_error *error) {
    parser in = {text, text + size, label, arena, error};
    return read_summary(&in, out);
}

static wp_status get_dims(const parser *in, const json_t *object, const char *key, int ndim,
                          const int64_t **out) {
    const json_t *array = json_object_get(object, key);
    int64_t *dims = NULL;
    if (!json_is_array(array) || json_array_size(array) != (size_t)ndim) {
        return malformed(in, key);
    }
    WP_TRY(ALLOCATE(in, dims, (size_t)ndim));
    for (int d = 0; d < ndim; d++) {
        uint64_t count = 0;
        if (!wp_json_read_count(json_array_get(array, (size_t)d), &count)) {
            return malformed(in, key);
        }
        dims[d] = (int64_t)count;
    }
    *out = dims;
    return WP_OK;
}

static wp_status read_order(const parser *in, const json_t *value, wp_piece *piece) {
    const int64_t *dims = NULL;
    uint8_t *order = NULL;
    uint64_t seen = 0;
    WP_TRY(get_dims(in, value, "order", piece->tensor.ndim, &dims));
    WP_TRY(ALLOCATE(in, order, (size_t)piece->tensor.ndim));
    for (int d = 0; d < piece->tensor.ndim; d++) {
        if (dims[d] >= piece->tensor.ndim || (seen >> dims[d] & 1U)) {
            return malformed(in, "order");
        }
        seen |= UINT64_C(1) << dims[d];
        order[d] = (uint8_t)dims[d];
    }
    piece->order = order;
    return WP_OK;
}

static wp_status read_tensor(const parser *in, const json_t *value, wp_piece *piece) {
    wp_tensor *tensor = &piece->tensor;
    const char *placement = json_string_value(json_object_get(value, "placement"));
    tensor->flags = WP_INDIRECT;
    tensor->dtype = wp_dtype_from_name(json_string_value(json_object_get(value, "dtype")));
    if (!tensor->dtype) {
        tensor->dtype = WP_OPAQUE;
        tensor->opaque_bytes = piece->size_bytes;
        WP_TRY(get_text(in, value, "dtype", &tensor->opaque_type));
    }
    tensor->ndim = (int)wp_min(json_array_size(json_object_get(value, "shape")), WP_MAX_DIMS);
    WP_TRY(get_dims(in, value, "shape", tensor->ndim, &tensor->shape));
    if (!placement || strcmp(placement, "replicated") == 0) {
        tensor->placement = WP_REPLICATED;
    } else if (strcmp(placement, "own") == 0) {
        tensor->placement = WP_OWN;
    } else if (strcmp(placement, "sharded") == 0) {
        tensor->placement = WP_SHARDED;
        WP_TRY(get_dims(in, value, "full_shape", tensor->ndim, &tensor->full_shape));
        WP_TRY(get_dims(in, value, "start", tensor->ndim, &tensor->start));
    } else {
        return malformed(in, "placement");
    }
    if (wp_tensor_check(tensor, NULL) != WP_OK || wp_tensor_bytes(tensor) != piece->size_bytes) {
        return malformed(in, "shape");
    }
    piece->is_cut = tensor->placement == WP_SHARDED && json_is_true(json_object_get(value, "cut"));
    for (int d = 0; piece->is_cut && d < tensor->ndim; d++) {
        piece->first_byte = piece->first_byte * (uint64_t)tensor->full_shape[d] +
                            (uint64_t)tensor->start[d] * wp_dtype_bytes(tensor->dtype);
    }
    return json_object_get(value, "order") ? read_order(in, value, piece) : WP_OK;
}

static wp_status read_piece(const parser *in, const json_t *value, uint64_t chunk_bytes,
                            wp_piece *piece) {
    const json_t *hashes = json_object_get(value, "hashes");
    if (!get_count(value, "offset", &piece->offset) ||
        !get_count(value, "bytes", &piece->size_bytes) ||
        json_array_size(hashes) != wp_chunk_count(piece->size_bytes, chunk_bytes)) {
        return malformed(in, "list of tensors");
    }
    const char *holds = json_string_value(json_object_get(value, "holds"));
    piece->holds = !holds ? WP_FINITE : strcmp(holds, "nan") == 0 ? WP_HAS_NAN : WP_HAS_INFINITY;
    WP_TRY(get_text(in, value, "name", &piece->name));
    WP_TRY(read_tensor(in, value, piece));
    WP_TRY(ALLOCATE(in, piece->hashes, json_array_size(hashes)));
    for (size_t i = 0; i < json_array_size(hashes); i++) {
        if (!wp_json_read_hex(json_array_get(hashes, i), &piece->hashes[i], sizeof(wp_hash))) {
            return malformed(in, "list of hashes");
        }
    }
    return WP_OK;
}

/* The pieces must tile the file, so that the hashes cover every byte of it. */
static wp_status read_file(const parser *in, const json_t *value, wp_manifest *out, int rank) {
    const json_t *pieces = json_object_get(value, "tensors");
    const char *name = json_string_value(json_object_get(value, "name"));
    const wp_file_size *listed = &out->summary.files[out->file_count];
    wp_data_file *file = &out->files[out->file_count];
    if (out->file_count == out->summary.file_count || !name || strcmp(name, listed->name) != 0 ||
        !get_count(value, "header_bytes", &file->header_bytes) ||
        file->header_bytes > 128 * WP_MIB ||
        !wp_json_read_hex(json_object_get(value, "header_hash"), &file->header_hash,
                          sizeof(wp_hash))) {
        return malformed(in, "list of files");
    }
    out->file_count++;
    file->name = listed->name;
    file->rank = rank;
    file->supplied = listed->supplied || !listed->has_digest;
    file->linked = json_is_true(json_object_get(value, "linked"));
    file->size_bytes = file->header_bytes;
    file->piece_count = json_array_size(pieces);
    WP_TRY(ALLOCATE(in, file->pieces, file->piece_count));
    for (size_t i = 0; i < file->piece_count; i++) {
        wp_piece *piece = &file->pieces[i];
        WP_TRY(read_piece(in, json_array_get(pieces, i), out->summary.chunk_bytes, piece));
        if (piece->offset != file->size_bytes ||
            !wp_add(piece->offset, piece->size_bytes, &file->size_bytes)) {
            return malformed(in, "list of tensors");
        }
    }
    return file->size_bytes == listed->size_bytes ? WP_OK : malformed(in, "list of files");
}

/* Where a part's files begin in the summary's list, or the end of that. */
static size_t first_file_of(const json_t *files, const wp_summary *summary) {
    const char *name = json_string_value(json_object_get(json_array_get(files, 0), "name"));
    size_t at = name ? 0 : summary->file_count;
    while (name && at < summary->file_count && strcmp(summary->files[at].name, name) != 0) {
        at++;
    }
    return at;
}

static wp_status read_part(parser *in, wp_manifest *out, int rank, bool mine) {
    json_t *part = NULL;
    WP_TRY(parse_line(in, "", &part));
    const json_t *files = json_object_get(part, "files");
    wp_status status = json_is_array(files) ? WP_OK : malformed(in, "list of parts");
    out->file_count = out->is_partial ? first_file_of(files, &out->summary) : out->file_count;
    for (size_t i = 0; status == WP_OK && i < json_array_size(files); i++) {
        status = read_file(in, json_array_get(files, i), out, rank);
    }
    if (status == WP_OK && mine) {
        status =
            wp_tree_apply_patch(&out->tree, json_object_get(part, "own"), in->label, in->error);
    }
    json_decref(part);
    return status;
}

static wp_status read_needed_parts(parser *in, wp_manifest *out, int rank) {
    wp_status status = WP_OK;
    wp_table lacking = {0};
    const char **lines = NULL;
    int ranks = out->summary.about.world_size;
    WP_TRY(ranks <= in->end - in->at ? WP_OK : malformed(in, "list of parts"));
    WP_TRY(ALLOCATE(in, lines, (size_t)ranks + 1));
    lines[0] = in->at;
    for (int r = 0; r < ranks; r++) {
        const char *end = memchr(lines[r], '\n', (size_t)(in->end - lines[r]));
        WP_TRY(end ? WP_OK : malformed(in, "list of parts"));
        lines[r + 1] = end + 1;
    }
    for (size_t f = 0; f < out->summary.file_count; f++) {
        const wp_file_size *listed = &out->summary.files[f];
        out->files[f] = (wp_data_file){listed->name, -1, listed->size_bytes,
                                       .header_hash = wp_hash_bytes("", 0)};
    }
    in->at = lines[rank];
    WP_TRY(read_part(in, out, rank, true));
    WP_CHECK(wp_part_search_begin(out, &lacking, in->error));
    for (int r = 0; r < ranks; r++) {
        in->at = lines[r];
        if (r != rank && wp_part_search_finds(&lacking, lines[r], lines[r + 1])) {
            WP_CHECK(read_part(in, out, r, false));
        }
    }
    in->at = lines[ranks];
    out->file_count = out->summary.file_count;
done:
    wp_table_free(&lacking);
    return status;
}

wp_status wp_manifest_read_for_rank(const char *text, size_t size, const char *label, int rank,
                                    size_t most_files, wp_manifest *out, wp_error *error) {
    parser in = {text, text + size, label, &out->arena, error};
    *out = (wp_manifest){0};
    WP_TRY(read_summary(&in, &out->summary));
    WP_TRY(parse_line(&in, "\"tree\":", &out->tree));
    WP_TRY(ALLOCATE(&in, out->files, out->summary.file_count));
    int ranks = out->summary.about.world_size;
    WP_TRY(skip(&in, "\"parts\":[\n") ? WP_OK : malformed(&in, "layout"));
    out->is_partial = ranks > 1 && rank >= 0 && out->summary.file_count > most_files;
    WP_TRY(out->is_partial ? read_needed_parts(&in, out, rank % ranks) : WP_OK);
    for (int r = 0; !out->is_partial && r < ranks; r++) {
        WP_TRY(read_part(&in, out, r, r == rank % ranks));
    }
    if (out->summary.about.trimmed_to) {
        wp_tree_unmark_trimmed(out->tree);
    }
    bool whole = skip(&in, "]") && out->file_count == out->summary.file_count;
    return whole ? WP_OK : malformed(&in, "list of parts");
}

wp_status wp_manifest_read(const char *text, size_t size, const char *label, int rank,
                           wp_manifest *out, wp_error *error) {
    return wp_manifest_read_for_rank(text, size, label, rank, SIZE_MAX, out, error);
}

void wp_manifest_free(wp_manifest *manifest) {
    json_decref(manifest->tree);
    wp_arena_free(&manifest->arena);
    *manifest = (wp_manifest){0};
}
