/* Picks the model in a folder as the tool that wrote it would, and never guesses among several. */
#include "source/source.h"

#include "base/checked.h"
#include "base/error.h"
#include "os/file.h"
#include "source/dcp/dcp.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

/* A data set given by mistake is refused without opening each of its files. */
#define MAX_SNIFFED_FILES 10000
#define MAX_PROBED_FOLDERS 100

/* In the order in which transformers, diffusers and PEFT look for them. */
static const char *const usual_names[] = {
    "model.safetensors",
    "model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
    "diffusion_pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "saved_model.pb",
    "saved_model.pbtxt",
};

/* Folders whose files may look readable one by one, but are only pieces. */
static const struct {
    const char *pattern;
    wp_status status;
    const char *verdict;
} other_layouts[] = {
    {"data-[0-9][0-9][0-9][0-9][0-9]*.safetensors", WP_CORRUPT,
     "has the data files of a Waypost checkpoint but no manifest.json. Its save or copy did not "
     "finish"},
    {"shard-[0-9]*-model-[0-9]*-of-[0-9]*.safetensors", WP_UNSUPPORTED,
     "holds each rank's pieces of the tensors, from torch's HuggingFaceStorageWriter, and nothing "
     "tells whether all are there. Join them first: save with enable_consolidation=True, or call "
     "torch's consolidate_safetensors_files"},
};

/* Formats that are a whole folder, by a name in it. */
static const struct {
    const char *pattern;
    const wp_file_format *format;
    bool in_steps; /* a folder with a numbered folder for each step counts too */
} folder_formats[] = {
    {"_CHECKPOINT_METADATA", &wp_orbax_format, true},
    {"_METADATA", &wp_orbax_format, true},
    {"*mp_rank_[0-9]*_model_states.pt", &wp_deepspeed_format, true},
    {"*mp_rank_[0-9]*_optim_states.pt", &wp_deepspeed_format, true},
    {"zero_to_fp32.py", &wp_deepspeed_format, false},
};

typedef struct survey {
    const char *folder;
    wp_folder_names all;
    const char **models; /* one name for each model */
    size_t model_count;
    size_t model_capacity;
    const char *loose_shard; /* a part of a model, whether or not its index is there */
    bool has_index;
} survey;

static const char *first_match(const wp_folder_names *names, const char *pattern) {
    for (size_t i = 0; i < names->count; i++) {
        if (fnmatch(pattern, names->names[i], 0) == 0) {
            return names->names[i];
        }
    }
    return NULL;
}

/* A listed name can be a link that leads nowhere, which is how a hub cache loses a file. */
static wp_status locate_child(const char *folder, const char *name, wp_located *out,
                              wp_error *error) {
    wp_path path;
    wp_path_facts facts;
    WP_TRY(wp_path_join(&path, folder, name, error));
    WP_TRY(wp_path_inspect(path.text, &facts, error));
    return facts.kind == WP_PATH_MISSING ? wp_path_explain_missing(path.text, error)
                                         : wp_locate_file(path.text, out, error);
}

static wp_status sniff_child(const char *folder, const char *name, bool *is_folder,
                             const wp_file_format **format, wp_error *error) {
    wp_path path;
    wp_path_facts facts;
    WP_TRY(wp_path_join(&path, folder, name, error));
    WP_TRY(wp_path_inspect(path.text, &facts, error));
    *is_folder = facts.kind == WP_PATH_FOLDER;
    *format = NULL;
    return facts.kind == WP_PATH_FILE ? wp_sniff(wp_formats, path.text, format, error) : WP_OK;
}

/* The length of the part of a name that the files of one TensorFlow checkpoint or of one split
 * GGUF model share, or 0. */
static size_t shared_stem(const char *name) {
    unsigned count = 0;
    if (wp_sniff_ends_with(name, ".index")) {
        return strlen(name) - strlen(".index");
    }
    return wp_max(wp_sniff_part(name, ".data-", "", &count),
                  wp_sniff_part(name, "-", ".gguf", &count));
}

static wp_status add_model(survey *s, const char *name, wp_error *error) {
    const char *last = s->model_count ? s->models[s->model_count - 1] : "";
    size_t stem = shared_stem(name);
    if (stem && stem == shared_stem(last) && strncmp(name, last, stem + 1) == 0) {
        s->models[s->model_count - 1] = wp_sniff_ends_with(name, ".index") ? name : last;
        return WP_OK;
    }
    WP_TRY(WP_RESERVE(s->models, s->model_capacity, s->model_count + 1, error));
    s->models[s->model_count++] = name;
    return WP_OK;
}

static bool is_indexed_shard(const char *name) {
    return fnmatch("*-[0-9]*[0-9]-of-[0-9]*[0-9].safetensors", name, 0) == 0 ||
           fnmatch("*-[0-9]*[0-9]-of-[0-9]*[0-9].bin", name, 0) == 0 ||
           fnmatch("*_[0-9][0-9][0-9][0-9][0-9].weights.h5", name, 0) == 0;
}

static wp_status find_models(survey *s, wp_error *error) {
    if (s->all.count > MAX_SNIFFED_FILES) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "%s is over the limit of %d entries for finding a model in a folder. Give "
                       "the model's file.",
                       s->folder, MAX_SNIFFED_FILES);
    }
    for (size_t i = 0; i < s->all.count; i++) {
        const char *name = s->all.names[i];
        const wp_file_format *format = NULL;
        bool is_folder = false;
        if (name[0] == '.' || strcmp(name, "training_args.bin") == 0) {
            continue;
        }
        if (is_indexed_shard(name)) {
            s->loose_shard = s->loose_shard ? s->loose_shard : name;
            continue;
        }
        WP_TRY(sniff_child(s->folder, name, &is_folder, &format, error));
        s->has_index |= format == &wp_shard_index_format ||
                        wp_sniff_ends_with(name, ".index.json") ||
                        wp_sniff_ends_with(name, ".weights.json");
        /* A damaged file counts, so that its damage is what gets reported. */
        if (format ||
            (!is_folder && (wp_sniff_promises_weights(wp_formats, name) || shared_stem(name)))) {
            WP_TRY(add_model(s, name, error));
        }
    }
    return WP_OK;
}

static bool holds_checkpoints(const char *folder, const char *name) {
    wp_path path;
    wp_folder_names inside = {0};
    bool holds = false;
    if (name[0] != '.' && wp_path_join(&path, folder, name, NULL) == WP_OK &&
        wp_folder_list(path.text, &inside, NULL) == WP_OK) {
        holds = first_match(&inside, "[0-9]*-step-*") || first_match(&inside, "manifest.json") ||
                first_match(&inside, "saved_model.pb") || first_match(&inside, "*.distcp") ||
                first_match(&inside, "_CHECKPOINT_METADATA");
        for (size_t i = 0; !holds && i < inside.count; i++) {
            holds = wp_sniff_promises_weights(wp_formats, inside.names[i]);
        }
    }
    wp_folder_names_free(&inside);
    return holds;
}

static wp_status refuse(const survey *s, wp_error *error) {
    wp_error list = {0};
    size_t count = 0;
    const char *verdict = "holds several models or checkpoints. Give one of them: ";
    for (; count < s->model_count; count++) {
        wp_sniff_list(&list, count, s->models[count]);
    }
    for (size_t i = 0; !s->model_count && i < wp_min(s->all.count, MAX_PROBED_FOLDERS); i++) {
        if (holds_checkpoints(s->folder, s->all.names[i])) {
            verdict = "holds no checkpoint itself, but these runs or folders in it do. Give one of "
                      "them: ";
            wp_sniff_list(&list, count++, s->all.names[i]);
        }
    }
    for (size_t i = 0; !count && i < s->all.count; i++) {
        verdict = "holds no checkpoint that Waypost reads, only ";
        wp_sniff_list(&list, i, s->all.names[i]);
    }
    return WP_FAIL(error, s->model_count ? WP_UNSUPPORTED : WP_NOT_FOUND, "%s %s%s.", s->folder,
                   s->all.count ? verdict : "is empty: it holds no checkpoint", list.message);
}

static wp_status locate_by_content(survey *s, wp_located *out, wp_error *error) {
    WP_TRY(find_models(s, error));
    if (s->loose_shard && !s->has_index && !s->model_count) {
        return WP_FAIL(error, WP_CORRUPT,
                       "%s holds the shard %s, but the index that lists the shards, such as "
                       "model.safetensors.index.json, is missing. Copy it too, or give one shard.",
                       s->folder, s->loose_shard);
    }
    if (s->loose_shard && !s->has_index) {
        WP_TRY(add_model(s, s->loose_shard, error));
    }
    const char *graph = first_match(&s->all, "*.meta");
    if (!s->model_count && graph) {
        return locate_child(s->folder, graph, out, error);
    }
    if (s->model_count != 1) {
        return refuse(s, error);
    }
    unsigned parts = 0;
    if (wp_sniff_part(s->models[0], "-", ".gguf", &parts)) {
        out->format = &wp_split_gguf_format;
        return wp_path_format(&out->path, error, "%s/%s", s->folder, s->models[0]);
    }
    return locate_child(s->folder, s->models[0], out, error);
}

/* In the hub's cache, "refs/main" holds the name of a model's current snapshot. */
static wp_status find_snapshot(const char *folder, wp_path *snapshot, wp_error *error) {
    wp_path reference;
    wp_buffer text = {0};
    wp_path_facts facts;
    wp_status status = WP_OK;
    WP_TRY(wp_path_join(&reference, folder, "refs/main", error));
    WP_TRY(wp_path_inspect(reference.text, &facts, error));
    if (facts.kind != WP_PATH_FILE) {
        return wp_path_format(snapshot, error, "%s", folder);
    }
    WP_CHECK(wp_file_load(reference.text, WP_KIB, &text, error));
    size_t length = strspn(text.data, "0123456789abcdef");
    if (!length || text.data[length + strspn(text.data + length, "\r\n")]) {
        WP_CHECK(WP_FAIL(error, WP_CORRUPT, "%s does not name a snapshot.", reference.text));
    }
    status = wp_path_format(snapshot, error, "%s/snapshots/%.*s", folder, (int)length, text.data);
done:
    wp_buffer_free(&text);
    return status;
}

static const wp_file_format *format_of_folder(const wp_folder_names *names, bool is_step) {
    for (size_t i = 0; i < WP_COUNT(folder_formats); i++) {
        if ((!is_step || folder_formats[i].in_steps) &&
            first_match(names, folder_formats[i].pattern)) {
            return folder_formats[i].format;
        }
    }
    return NULL;
}

static const wp_file_format *format_of_steps(const survey *s) {
    const wp_file_format *format = NULL;
    for (size_t i = 0, probed = 0; !format && i < s->all.count && probed < MAX_PROBED_FOLDERS;
         i++) {
        wp_path path;
        wp_folder_names inside = {0};
        if (fnmatch("*[0-9]", s->all.names[i], 0) == 0 &&
            wp_path_join(&path, s->folder, s->all.names[i], NULL) == WP_OK &&
            wp_folder_list(path.text, &inside, NULL) == WP_OK) {
            format = format_of_folder(&inside, true);
            probed++;
        }
        wp_folder_names_free(&inside);
    }
    return format;
}

static wp_status choose(survey *s, wp_located *out, wp_error *error) {
    const wp_file_format *format = NULL;
    bool is_folder = false;
    for (size_t i = 0; i < WP_COUNT(usual_names); i++) {
        if (first_match(&s->all, usual_names[i])) {
            return locate_child(s->folder, usual_names[i], out, error);
        }
    }
    WP_TRY(sniff_child(s->folder, "checkpoint", &is_folder, &format, error));
    if (format == &wp_tf_state_format) {
        return locate_child(s->folder, "checkpoint", out, error);
    }
    for (size_t i = 0; i < WP_COUNT(other_layouts); i++) {
        if (first_match(&s->all, other_layouts[i].pattern)) {
            return wp_error_set(error, other_layouts[i].status, "%s %s.", s->folder,
                                other_layouts[i].verdict);
        }
    }
    wp_path_facts metadata;
    WP_TRY(wp_path_inspect_in(s->folder, WP_DCP_METADATA_NAME, &metadata, error));
    if (first_match(&s->all, "*.distcp") || (s->all.count == 1 && metadata.kind == WP_PATH_FILE)) {
        return wp_locate_dcp(s->folder, out, error);
    }
    format = format_of_folder(&s->all, false);
    if (!format) {
        wp_status status = locate_by_content(s, out, error);
        format = status == WP_NOT_FOUND ? format_of_steps(s) : NULL;
        if (!format) {
            return status;
        }
    }
    out->format = format;
    return wp_path_format(&out->path, error, "%s", s->folder);
}

static wp_status locate_in_folder(const char *folder, wp_located *out, wp_error *error) {
    wp_path snapshot;
    survey s = {.folder = snapshot.text};
    WP_TRY(find_snapshot(folder, &snapshot, error));
    wp_status status = wp_folder_list(s.folder, &s.all, error);
    if (status == WP_OK) {
        status = choose(&s, out, error);
    }
    free(s.models);
    wp_folder_names_free(&s.all);
    return status;
}

wp_status wp_locate(const char *path, wp_located *out, wp_error *error) {
    wp_path clean;
    wp_path_facts facts;
    *out = (wp_located){0};
    WP_TRY(wp_path_clean(&clean, path, error));
    WP_TRY(wp_path_inspect(clean.text, &facts, error));
    switch (facts.kind) {
    case WP_PATH_MISSING:
        return wp_locate_prefix(clean.text, out, error);
    case WP_PATH_FOLDER:
        return locate_in_folder(clean.text, out, error);
    case WP_PATH_FILE:
        return wp_locate_file(clean.text, out, error);
    default:
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "%s is a pipe, a socket or a device. Save it to a file first.", clean.text);
    }
}
