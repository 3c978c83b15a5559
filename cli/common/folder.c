#include "common/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { MAX_ENTRIES = 100000, MAX_LEVELS = 32, PRINTED_NAMES = 8 };

/* A file with such a name is never passed over, whatever is in it. */
static const char *const checkpoint_names[] = {
    "*.safetensors", "*.bin",    "*.pt",      "*.pth",         "*.pth.tar",  "*.ckpt",
    "*.pkl",         "*.pickle", "*.distcp",  "*.npy",         "*.npz",      "*.gguf",
    "*.h5",          "*.keras",  "*.msgpack", "*.params",      "*.onnx",     "*.tflite",
    "*.joblib",      "*.states", "*.index",   "*.data-*-of-*", "checkpoint", NULL};

/* Accelerate and the Trainer write these with torch.save or pickle, so other content is damage. */
static const char *const pickled_names[] = {"optimizer*.bin",
                                            "scheduler*.bin",
                                            "sampler*.bin",
                                            "dl_state_dict*.bin",
                                            "training_args.bin",
                                            "random_states_*.pkl",
                                            "custom_checkpoint_*.pkl",
                                            NULL};

struct walk {
    cli_folder *out;
    size_t root_bytes;
    char *real_root;
    size_t entry_count;
    size_t run_count;
    json_t *covered; /* as keys: the files and prefixes that a part stands for */
};

/* What wp_format_find says of a path. */
struct finding {
    wp_status status;
    const char *format;
    char file[PATH_MAX];
    wp_error error;
};

static void find(const char *path, struct finding *out) {
    out->format = "";
    out->status = wp_format_find(path, &out->format, out->file, sizeof out->file, &out->error);
}

static const char *name_of(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash != NULL ? slash + 1 : path;
}

static bool is_named(const char *path, const char *wildcard) {
    return fnmatch(wildcard, name_of(path), 0) == 0;
}

static bool is_among(const char *path, const char *const *wildcards) {
    while (*wildcards != NULL && !is_named(path, *wildcards)) {
        wildcards++;
    }
    return *wildcards != NULL;
}

static bool is_folder(const char *path) {
    struct stat facts;
    return stat(path, &facts) == 0 && S_ISDIR(facts.st_mode);
}

/* True the first time. */
static bool cover(struct walk *walk, const char *key) {
    bool is_new = json_object_get(walk->covered, key) == NULL;
    json_object_set_new_nocheck(walk->covered, key, json_null());
    return is_new;
}

static void add(struct walk *walk, cli_part_kind kind, const char *path) {
    cli_folder *out = walk->out;
    char *kept = cli_format("%s", path);
    out->parts = cli_grow(out->parts, out->count, sizeof *out->parts);
    out->parts[out->count++] =
        (cli_part){kind, kept, strlen(kept) > walk->root_bytes ? kept + walk->root_bytes + 1 : "."};
}

static void cover_shards(struct walk *walk, const char *index) {
    json_t *root = json_load_file(index, 0, NULL);
    const char *name = NULL;
    const json_t *shard = NULL;
    json_object_foreach(json_object_get(root, "weight_map"), name, shard) {
        char *path = cli_format("%.*s%s", (int)(name_of(index) - index), index,
                                json_is_string(shard) ? json_string_value(shard) : "");
        cover(walk, path);
        free(path);
    }
    json_decref(root);
}

/* Any of a model's files leads to the same finding, and the first of them adds it. */
static void add_found(struct walk *walk, cli_part_kind kind, const struct finding *found) {
    size_t length = strlen(found->file);
    bool is_split =
        is_named(found->file, "*-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9].gguf");
    char *key = cli_format("%.*s", (int)(length - (is_split ? strlen("00001-of-00002.gguf") : 0)),
                           found->file);
    if (cover(walk, key)) {
        add(walk, kind, found->file);
    }
    if (is_named(found->file, "*.json")) {
        cover_shards(walk, found->file);
    }
    free(key);
}

/* Several files can fail for one cause, as those of a save that did not finish do. */
static void add_failed(struct walk *walk, const char *path, const struct finding *found) {
    if (cover(walk, found->error.message)) {
        add(walk, CLI_PART_STATE, path);
    }
}

/* torch.save writes a zip under any name, and its tutorial suggests "*.tar". Other files that look
 * damaged may be none: a log may be empty, and a report a web page. */
static bool is_cut_off(const char *path, const struct finding *found) {
    char head[4] = {0};
    FILE *file = found->status == WP_CORRUPT ? fopen(path, "rb") : NULL;
    if (file == NULL) {
        return false;
    }
    bool is_zip = fread(head, sizeof head, 1, file) == 1 && memcmp(head, "PK\3\4", 4) == 0;
    fclose(file);
    return is_zip || is_named(path, "*.tar");
}

static void add_file(struct walk *walk, const char *path) {
    struct finding found;
    if (json_object_get(walk->covered, path) != NULL) {
        return;
    }
    find(path, &found);
    if (found.status == WP_OK) {
        add_found(walk, CLI_PART_STATE, &found);
    } else if (is_named(path, "*.json") && !is_named(path, "*.index.json")) {
        add(walk, CLI_PART_JSON, path);
    } else if (is_named(path, "*.index.json") || is_among(path, checkpoint_names) ||
               is_cut_off(path, &found)) {
        add_failed(walk, path, &found);
    } else {
        add(walk, CLI_PART_OTHER, path);
    }
}

static wp_status add_entries(struct walk *walk, const char *folder, int level, wp_error *error);

static bool is_one_thing(const struct finding *found) {
    return strcmp(found->format, "waypost") == 0 || strcmp(found->format, "orbax") == 0;
}

static bool is_within(const char *path, const char *folder) {
    size_t length = strlen(folder);
    return strncmp(path, folder, length) == 0 && (path[length] == '/' || path[length] == '\0');
}

/* A link is followed only to a checkpoint elsewhere, and once: it may lead to a data set, or back
 * to the folder. */
static bool follows(struct walk *walk, const char *link, const struct finding *found) {
    char *real = realpath(link, NULL);
    bool is_new = real != NULL && walk->real_root != NULL && !is_within(real, walk->real_root) &&
                  !is_within(walk->real_root, real) && cover(walk, real);
    free(real);
    return is_new && (found->status == WP_OK || found->status == WP_CORRUPT);
}

static wp_status add_folder(struct walk *walk, const char *path, int level, wp_error *error) {
    struct finding found;
    struct stat facts;
    find(path, &found);
    if (lstat(path, &facts) == 0 && S_ISLNK(facts.st_mode) && !follows(walk, path, &found)) {
        add(walk, CLI_PART_OTHER, path);
        return WP_OK;
    }
    if (is_one_thing(&found)) {
        walk->run_count += strcmp(found.format, "waypost") == 0;
        add(walk, CLI_PART_STATE, path);
        return WP_OK;
    }
    if (found.status == WP_OK && !is_folder(found.file)) {
        add_found(walk, CLI_PART_STATE, &found);
    }
    wp_status status = add_entries(walk, path, level, error);
    /* Only the folder as a whole shows that its index or its manifest is missing. */
    if (found.status == WP_CORRUPT) {
        add_failed(walk, path, &found);
    }
    return status;
}

static int is_visible(const struct dirent *entry) {
    return entry->d_name[0] != '.';
}

/* An index comes before its shards, so that they are known as such. */
static int in_order(const struct dirent **a, const struct dirent **b) {
    int order = is_named((*b)->d_name, "*.index.json") - is_named((*a)->d_name, "*.index.json");
    return order != 0 ? order : strcmp((*a)->d_name, (*b)->d_name);
}

static wp_status add_entries(struct walk *walk, const char *folder, int level, wp_error *error) {
    struct dirent **entries = NULL;
    int count = scandir(folder, &entries, is_visible, in_order);
    if (count < 0) {
        return wp_error_set(error, WP_STORAGE, "Could not list %s: %s.", folder, strerror(errno));
    }
    wp_status status = WP_OK;
    walk->entry_count += (size_t)count;
    if (walk->entry_count > MAX_ENTRIES || level > MAX_LEVELS) {
        status = wp_error_set(error, WP_UNSUPPORTED,
                              "%.*s is over the limit of %d entries in %d levels. Give a folder or "
                              "a file in it.",
                              (int)walk->root_bytes, folder, MAX_ENTRIES, MAX_LEVELS);
    }
    for (int i = 0; i < count; i++) {
        char *path = cli_format("%s/%s", folder, entries[i]->d_name);
        if (status == WP_OK && is_folder(path)) {
            status = add_folder(walk, path, level + 1, error);
        } else if (status == WP_OK) {
            add_file(walk, path);
        }
        free(path);
        free(entries[i]);
    }
    free((void *)entries);
    return status;
}

/* In the hub's cache, a model's folder stands for one snapshot. */
static char *root_of(const char *path, const struct finding *found) {
    size_t length = strlen(path);
    while (length > 1 && path[length - 1] == '/') {
        length--;
    }
    const char *rest = found->status == WP_OK ? found->file + length : "";
    if (strncmp(rest, "/snapshots/", strlen("/snapshots/")) == 0) {
        length += strlen("/snapshots/") + strcspn(rest + strlen("/snapshots/"), "/");
        return cli_format("%.*s", (int)length, found->file);
    }
    return cli_format("%.*s", (int)length, path);
}

wp_status cli_folder_list(const char *path, cli_folder *out, wp_error *error) {
    struct finding found;
    *out = (cli_folder){0};
    path += strncmp(path, "file://", strlen("file://")) == 0 ? strlen("file://") : 0;
    if (!is_folder(path)) {
        return WP_OK;
    }
    find(path, &found);
    if (found.status == WP_OK && is_folder(found.file)) {
        return WP_OK;
    }
    char *root = root_of(path, &found);
    struct walk walk = {out, strlen(root), realpath(root, NULL), .covered = json_object()};
    if (found.status == WP_OK) {
        add_found(&walk, CLI_PART_MODEL, &found);
    }
    wp_status status = add_entries(&walk, root, 0, error);
    if (found.status == WP_CORRUPT) {
        add_failed(&walk, root, &found);
    }
    json_decref(walk.covered);
    free(walk.real_root);
    free(root);
    size_t checkpoint_count = 0;
    for (size_t i = 0; i < out->count; i++) {
        checkpoint_count += out->parts[i].kind <= CLI_PART_STATE;
    }
    if (checkpoint_count == walk.run_count) {
        cli_folder_free(out);
    }
    return status;
}

void cli_folder_free(cli_folder *folder) {
    for (size_t i = 0; i < folder->count; i++) {
        free(folder->parts[i].path);
    }
    free(folder->parts);
    *folder = (cli_folder){0};
}

wp_status cli_part_open(const cli_part *part, wp_reader **out, wp_error *error) {
    if (part->kind == CLI_PART_JSON) {
        return cli_json_file_open(part->path, out, error);
    }
    wp_status status = wp_reader_open(part->path, NULL, out, error);
    if (status == WP_UNSUPPORTED && is_among(part->path, pickled_names)) {
        struct finding found;
        find(part->path, &found);
        status = error->status = found.status == WP_OK ? status : WP_CORRUPT;
    }
    return status;
}

void cli_names_print(const char *lead, const json_t *names) {
    size_t count = json_array_size(names);
    for (size_t i = 0; i < count && i < PRINTED_NAMES; i++) {
        cli_write(CLI_DIM, "%s%s%s", i == 0 ? lead : "", i == 0 ? ": " : ", ",
                  json_string_value(json_array_get(names, i)));
    }
    if (count > PRINTED_NAMES) {
        cli_write(CLI_DIM, " and %zu more", count - PRINTED_NAMES);
    }
    if (count > 0) {
        cli_line(CLI_DIM, ".");
    }
}
