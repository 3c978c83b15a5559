/* Chooses the format, refuses what it cannot hold before anything is written, and says afterwards
 * what was left behind. */
#include "base/error.h"
#include "format/json.h"
#include "format/safetensors.h"
#include "format/tree.h"
#include "source/reader.h"
#include "tools/writers.h"

#include <fnmatch.h>
#include <string.h>
#include <strings.h>

typedef struct format {
    const char *name;
    /* All three are NULL for the format that holds everything. */
    wp_fill_file *fill;
    const char *(*dtype_name)(wp_dtype dtype);
    const char *(*name_problem)(const char *name);
} format;

enum { CHECKPOINT, SAFETENSORS, NPZ, FORMAT_COUNT };

static const format FORMATS[FORMAT_COUNT] = {
    [CHECKPOINT] = {.name = "waypost"},
    [SAFETENSORS] = {"safetensors", wp_fill_safetensors, wp_safetensors_dtype_name,
                     wp_safetensors_name_problem},
    [NPZ] = {"npz", wp_fill_npz, wp_npy_descriptor, wp_npz_name_problem},
};

/* A folder called best.pt is not what anybody who typed that name had in mind. */
static bool is_foreign_ending(const char *ending) {
    static const char *const endings[] = {
        "pt",   "pth",  "bin",  "ckpt", "pkl",        "npy", "h5", "hdf5",    "keras", "params",
        "gguf", "onnx", "json", "zip",  "safetensor", "tar", "pb", "msgpack", "pickle"};
    for (size_t i = 0; i < WP_COUNT(endings); i++) {
        if (strcasecmp(ending, endings[i]) == 0) {
            return true;
        }
    }
    return false;
}

static const format *find_format(const char *name) {
    for (size_t i = 0; i < FORMAT_COUNT; i++) {
        if (strcasecmp(name, FORMATS[i].name) == 0) {
            return &FORMATS[i];
        }
    }
    return NULL;
}

static wp_status choose_format(const wp_conversion *job, const format **out, wp_error *error) {
    const char *path = job->path.text;
    const char *asked = job->options.format;
    const char *dot = strrchr(wp_path_name(path), '.');
    const char *ending = dot ? dot + 1 : "";
    bool sharded = job->options.shard_bytes;
    *out = find_format(asked ? asked : ending);
    if (!*out && (asked || is_foreign_ending(ending))) {
        return WP_FAIL(error, WP_INVALID,
                       "Cannot write %s as %s. End the name with .safetensors or .npz, or give it "
                       "no ending for a Waypost checkpoint.",
                       path, asked ? asked : ending);
    }
    if (sharded && *out && (*out != &FORMATS[SAFETENSORS] || !asked)) {
        return WP_FAIL(
            error, WP_INVALID,
            "Cannot shard %s: shards are safetensors files in a folder. Name the folder.", path);
    }
    *out = *out ? *out : &FORMATS[sharded ? SAFETENSORS : CHECKPOINT];
    return WP_OK;
}

static wp_status check_fits(const format *to, const wp_move *move, wp_error *error) {
    const char *name = move->pair.target_name;
    wp_dtype dtype = move->pair.dtype;
    if (!to->dtype_name) {
        return WP_OK;
    }
    if (!to->dtype_name(dtype)) {
        const char *cure = dtype == WP_OPAQUE ? ""
                           : wp_dtype_family(dtype) == wp_dtype_family(WP_COMPLEX64)
                               ? "cast it to complex64, "
                               : "cast it to float32, ";
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "Nothing was written: %s is %s, which %s cannot hold. Either %sskip it, or "
                       "write a Waypost checkpoint.",
                       name, dtype == WP_OPAQUE ? move->from->dtype_name : wp_dtype_name(dtype),
                       to->name, cure);
    }
    const char *problem =
        wp_utf8_is_valid(name, strlen(name)) ? to->name_problem(name) : "the name is not UTF-8";
    if (problem) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "Nothing was written: %s cannot hold %.300s, as %s. Rename it.", to->name,
                       name, problem);
    }
    return WP_OK;
}

/* Every checkpoint of TensorFlow 2 has a tensor of strings, which is bookkeeping and no weight.
 * Bytes are a value, also where their size has made them a tensor. */
static bool is_left_out(const format *to, const wp_move *move) {
    return to->dtype_name && move->pair.outcome == WP_LOADED &&
           (!move->from || strcmp(move->from->dtype_name, "string") == 0 ||
            strcmp(move->from->dtype_name, "bytes") == 0);
}

/* The sequence, stored by column, that a leaf is a part of, or NULL. */
static const wp_node *rows_around(const wp_match *match, const wp_node *node) {
    while (node && node != match->branch) {
        node = node->parent;
        if (node && node->tag && strcmp(node->tag, "rows") == 0) {
            return node;
        }
    }
    return NULL;
}

/* Some of the columns, under the tag of the whole, would be a checkpoint that cannot be loaded. */
static wp_status check_rows_stay_whole(const wp_match *match, wp_error *error) {
    for (size_t i = 1; i < match->count; i++) {
        const wp_pair *before = &match->moves[i - 1].pair;
        const wp_pair *pair = &match->moves[i].pair;
        const wp_node *rows = rows_around(match, pair->source);
        if (rows && pair->outcome != before->outcome &&
            rows == rows_around(match, before->source)) {
            return WP_FAIL(error, WP_MISMATCH,
                           "Nothing was written: %s and %s are parts of one sequence of rows, and "
                           "the filters take only one. Take or skip the whole sequence.",
                           before->source_name, pair->source_name);
        }
    }
    return WP_OK;
}

/* transformers and PEFT would open such files, find none of their names, and start from new
 * weights. */
static wp_status check_not_peft(const wp_conversion *job, const char *name, wp_error *error) {
    const char *file = wp_path_name(job->path.text);
    bool is_model = job->options.shard_bytes || strcmp(file, "model.safetensors") == 0;
    bool is_adapter = strcmp(file, "adapter_model.safetensors") == 0;
    bool has_adapter_name = fnmatch("*.lora_[AB].*.weight", name, 0) == 0;
    bool is_wrapped = strstr(name, ".base_layer.") || strncmp(name, "prompt_encoder.", 15) == 0;
    if (wp_reader_checkpoint(job->pieces.reader) &&
        ((is_model && is_wrapped) || ((is_model || is_adapter) && has_adapter_name))) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "Nothing was written: %.300s is named as PEFT has it in memory, so "
                       "from_pretrained would start from new weights. Use 'waypost export'. For "
                       "load_state_dict, convert to a file of another name, such as "
                       "state.safetensors.",
                       name);
    }
    return WP_OK;
}

static wp_status list_tensors(wp_conversion *job, const format *to, wp_error *error) {
    wp_match *match = job->match;
    WP_TRY(WP_ALLOCATE(&match->arena, job->tensors, match->count + 1, error));
    for (size_t i = 0; i < match->count; i++) {
        const wp_move *move = &match->moves[i];
        if (move->from && move->pair.outcome == WP_LOADED && !is_left_out(to, move)) {
            wp_tensor result = wp_move_result(move);
            WP_TRY(wp_tensor_check(&result, error));
            WP_TRY(check_fits(to, move, error));
            WP_TRY(check_not_peft(job, move->pair.target_name, error));
            if (!wp_add(job->pieces.progress.total_bytes, wp_tensor_bytes(&result),
                        &job->pieces.progress.total_bytes)) {
                return WP_FAIL(error, WP_UNSUPPORTED, "%s is too large to write.",
                               match->source.label);
            }
            job->tensors[job->count++] = move;
        }
    }
    if (!job->count) {
        return WP_FAIL(error, WP_MISMATCH, "Nothing was written: %s %s.", match->source.label,
                       match->tally[WP_SKIPPED] ? "has no tensor that the filters leave"
                                                : "holds no tensors");
    }
    return WP_OK;
}

static wp_status announce_tensors(const wp_conversion *job, wp_error *error) {
    size_t *entries;
    WP_TRY(WP_ALLOCATE(&job->match->arena, entries, job->count, error));
    for (size_t i = 0; i < job->count; i++) {
        entries[i] = wp_node_entry(job->tensors[i]->pair.source);
    }
    return wp_reader_expect(job->pieces.reader, entries, job->count, error);
}

static void tell(const wp_conversion *job, wp_level level, wp_buffer *text) {
    if (!text->failed) {
        job->options.on_message(job->options.context, level, wp_buffer_string(text));
    }
    wp_buffer_free(text);
}

static void tell_of_values(const wp_conversion *job, const format *to) {
    enum { SHOWN = 5 };
    const wp_match *match = job->match;
    size_t count = match->tally[WP_LOADED] - job->count;
    if (!count) {
        return;
    }
    wp_buffer text = {0};
    wp_buffer_printf(&text,
                     "%s holds only numeric tensors, so %zu other value%s left out: ", to->name,
                     count, count == 1 ? " was" : "s were");
    for (size_t i = 0, shown = 0; i < match->count && shown < SHOWN; i++) {
        if (is_left_out(to, &match->moves[i])) {
            wp_buffer_text(&text, shown++ ? ", " : "");
            wp_name_write(&text, match->moves[i].pair.source_name);
        }
    }
    wp_buffer_text(&text, count > SHOWN ? ", ..." : ".");
    tell(job, WP_WARNING, &text);
}

static void tell_of_ties(const wp_conversion *job, const format *to) {
    const wp_move *example = NULL;
    size_t count = 0;
    for (size_t i = 0; i < job->count; i++) {
        const wp_move *move = job->tensors[i];
        if (move->from->stored_as != wp_node_entry(move->pair.source)) {
            example = count++ ? example : move;
        }
    }
    if (example) {
        wp_buffer text = {0};
        wp_buffer_printf(&text, "%s cannot tie tensors, so ", to->name);
        wp_name_write(&text, example->pair.target_name);
        if (count > 1) {
            wp_buffer_printf(&text, " and %zu more", count - 1);
        }
        wp_buffer_text(&text, count > 1 ? " got copies of their own." : " got a copy of its own.");
        tell(job, WP_WARNING, &text);
    }
}

static void tell_result(const wp_conversion *job, const format *to) {
    wp_buffer text = {0};
    const char *unread_key = job->pieces.reader->source->unread_key;
    if (unread_key) {
        wp_buffer_text(&text, "The source's __metadata__, such as ");
        wp_name_write(&text, unread_key);
        wp_buffer_text(&text, ", was left out.");
        tell(job, WP_WARNING, &text);
    }
    if (to != &FORMATS[CHECKPOINT]) {
        tell_of_values(job, to);
        tell_of_ties(job, to);
    }
    const wp_checkpoint *checkpoint = wp_reader_checkpoint(job->pieces.reader);
    if (checkpoint && checkpoint->world_size > 1) {
        wp_buffer_printf(&text,
                         "%d ranks saved this. Shards were joined; of what each rank has for "
                         "itself, one rank's was written.",
                         checkpoint->world_size);
        tell(job, WP_WARNING, &text);
    }
    char size[32];
    wp_buffer_printf(&text, "Wrote %zu tensor%s (%s) to %s as %s.", job->count,
                     job->count == 1 ? "" : "s",
                     wp_size_format(job->pieces.progress.total_bytes, size), job->path.text,
                     to == &FORMATS[CHECKPOINT] ? "a Waypost checkpoint" : to->name);
    tell(job, WP_INFO, &text);
}

wp_status wp_convert(wp_reader *source, const char *path, const wp_convert_options *options,
                     wp_error *error) {
    wp_conversion job = {0};
    const format *to;
    wp_status status;
    WP_TRY(wp_options_copy(&job.options, sizeof job.options, options, "wp_convert_options", error));
    WP_TRY(wp_path_clean(&job.path, path, error));
    if (strstr(path, "://")) {
        return WP_FAIL(error, WP_INVALID,
                       "%s is a URL, so nothing was written. Convert to a local path, and upload "
                       "that.",
                       path);
    }
    WP_TRY(choose_format(&job, &to, error));
    WP_CHECK(wp_piece_reader_open(&job.pieces, source, job.options.io, error));
    WP_CHECK(wp_match_open(source, NULL, job.options.rules, true, &job.match, error));
    WP_CHECK(to->fill ? WP_OK : check_rows_stay_whole(job.match, error));
    WP_CHECK(list_tensors(&job, to, error));
    WP_CHECK(announce_tensors(&job, error));
    WP_CHECK(!to->fill                 ? wp_write_checkpoint(&job, error)
             : job.options.shard_bytes ? wp_output_shards(&job, error)
                                       : wp_output_file(&job, to->fill, error));
    if (job.options.on_message) {
        tell_result(&job, to);
    }
done:
    wp_piece_reader_free(&job.pieces);
    wp_match_free(job.match);
    return status;
}
