/* Comparing two folders of another tool, file by file. */
#include "common/compare.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { BLOCK_BYTES = 1 << 16 };

/* The Trainer records where it wrote, in which any two runs differ. */
static const char *const locations[] = {
    "*training_args.bin/output_dir", "*training_args.bin/logging_dir",
    "*training_args.bin/run_name", "*trainer_state.json/best_model_checkpoint", NULL};

static bool has_model(const cli_folder *folder) {
    return folder->count > 0 && folder->parts[0].kind == CLI_PART_MODEL;
}

/* The models are paired whatever their formats, and all else by name. */
static const cli_part *partner_of(const cli_folder folders[2], size_t side, const cli_part *part) {
    const cli_folder *other = &folders[1 - side];
    bool both_have_one = has_model(&folders[0]) && has_model(&folders[1]);
    if (both_have_one && part->kind == CLI_PART_MODEL) {
        return &other->parts[0];
    }
    for (size_t i = both_have_one; i < other->count; i++) {
        if (strcmp(other->parts[i].name, part->name) == 0) {
            return &other->parts[i];
        }
    }
    return NULL;
}

/* Whether its bytes are all of it, so that equal bytes settle a file that cannot be read. */
static bool stands_alone(const cli_part *part) {
    static const char *const names[] = {"*.h5",     "*.keras",  "*.msgpack", "*.onnx",
                                        "*.tflite", "*.joblib", "*.pkl",     "*.pt",
                                        "*.bin",    "*.npy",    "*.npz"};
    struct stat facts;
    bool is_named = false;
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        is_named = is_named || fnmatch(names[i], part->name, 0) == 0;
    }
    return is_named && stat(part->path, &facts) == 0 && S_ISREG(facts.st_mode);
}

static bool same_bytes(const char *first, const char *second) {
    FILE *a = fopen(first, "rb");
    FILE *b = fopen(second, "rb");
    char *blocks = cli_allocate(2, BLOCK_BYTES);
    bool same = a != NULL && b != NULL;
    while (same && !feof(a)) {
        size_t size = fread(blocks, 1, BLOCK_BYTES, a);
        same = !ferror(a) && fread(blocks + BLOCK_BYTES, 1, BLOCK_BYTES, b) == size && !ferror(b) &&
               memcmp(blocks, blocks + BLOCK_BYTES, size) == 0;
    }
    free(blocks);
    if (a != NULL) {
        fclose(a);
    }
    if (b != NULL) {
        fclose(b);
    }
    return same;
}

static bool is_selected(const cli_call *call, const cli_part *part) {
    bool selected = true;
    return wp_rules_select(call->rules, part->name, &selected, NULL) != WP_OK || selected;
}

static wp_status compare_parts(const cli_part *a, const cli_part *b, const cli_call *call,
                               cli_comparison *out, wp_error *error) {
    wp_reader *readers[2] = {NULL, NULL};
    bool are_models = a->kind == CLI_PART_MODEL && b->kind == CLI_PART_MODEL;
    wp_status status = cli_part_open(a, &readers[0], error);
    if (status == WP_OK) {
        status = cli_part_open(b, &readers[1], error);
    }
    if (status == WP_OK) {
        cli_scope scope = {are_models ? NULL : a->name, locations};
        status = cli_compare_more(readers[0], readers[1], call, &scope, out, error);
    } else if (!are_models && !is_selected(call, a)) {
        status = WP_OK;
    } else if (status == WP_UNSUPPORTED && stands_alone(a) && stands_alone(b) &&
               same_bytes(a->path, b->path)) {
        out->value_count++;
        status = WP_OK;
    }
    wp_reader_close(readers[0]);
    wp_reader_close(readers[1]);
    return status;
}

static void add_lone(const cli_part *part, size_t side, cli_comparison *out) {
    out->items = cli_grow(out->items, out->count, sizeof *out->items);
    out->items[out->count++] = (cli_difference){.name = cli_format("%s", part->name),
                                                .change = side == 0 ? CLI_ONLY_IN_A : CLI_ONLY_IN_B,
                                                .a = side == 0 ? cli_format("a file") : NULL,
                                                .b = side == 0 ? NULL : cli_format("a file")};
    out->value_count++;
}

/* A folder of converted weights lacks the configuration, and is still the same model. */
static bool is_state(const cli_part *part) {
    return part->kind <= CLI_PART_STATE ||
           (part->kind == CLI_PART_JSON && cli_name_matches(part->name, "*state*.json"));
}

wp_status cli_compare_folders(const cli_folder folders[2], const cli_call *call,
                              cli_comparison *out, json_t *passed_over, wp_error *error) {
    wp_status status = WP_OK;
    *out = (cli_comparison){.world_size = 1};
    for (size_t side = 0; side < 2; side++) {
        for (size_t i = 0; i < folders[side].count && status == WP_OK; i++) {
            const cli_part *part = &folders[side].parts[i];
            const cli_part *partner = partner_of(folders, side, part);
            if (partner != NULL && side == 1) {
                continue;
            }
            if (partner != NULL && (part->kind != CLI_PART_OTHER || is_state(partner))) {
                status = compare_parts(part, partner, call, out, error);
            } else if (!is_state(part)) {
                cli_json_add(passed_over, NULL, cli_json_text(part->name));
            } else if (is_selected(call, part)) {
                add_lone(part, side, out);
            }
        }
    }
    return status;
}
