/* Hashing a checkpoint's state. Two digests are equal where `waypost diff` would find nothing. */
#include "check/check.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

const check_generator check_generators[CHECK_GENERATORS] = {
    {WP_GENERATORS_KEY "/python", "random.seed()"},
    {WP_GENERATORS_KEY "/numpy", "numpy.random.seed()"},
    {WP_GENERATORS_KEY "/torch", "torch.manual_seed()"},
    {WP_GENERATORS_KEY "/cuda", "torch.cuda.manual_seed_all()"}};

int check_generator_of(const char *name, bool is_tensor) {
    for (int i = 0; i < CHECK_GENERATORS; i++) {
        if (cli_name_matches(name, check_generators[i].branch)) {
            return i;
        }
    }
    return !is_tensor && wp_clue_of(name) == WP_CLUE_MEASUREMENT ? CHECK_MEASUREMENTS : -1;
}

static uint64_t mix(uint64_t hash, uint64_t value) {
    return XXH3_64bits_withSeed(&value, sizeof value, hash);
}

static uint64_t mix_text(uint64_t hash, const char *text) {
    return text != NULL ? XXH3_64bits_withSeed(text, strlen(text), hash) : hash;
}

static uint64_t hash_value(const wp_node *node) {
    if (node == NULL) {
        return 0;
    }
    wp_kind kind = wp_node_kind(node);
    uint64_t hash = mix(mix_text(kind, wp_node_tag(node)), hash_value(wp_node_detail(node)));
    size_t size_bytes = 0;
    const char *data = wp_node_data(node, &size_bytes);
    if (data != NULL) {
        return XXH3_64bits_withSeed(data, size_bytes, hash);
    }
    if (kind == WP_REAL) {
        double real = wp_node_real(node);
        return XXH3_64bits_withSeed(&real, sizeof real, hash);
    }
    if (kind == WP_FLAG || kind == WP_INTEGER) {
        return mix(hash, kind == WP_FLAG ? wp_node_flag(node) : (uint64_t)wp_node_integer(node));
    }
    for (size_t i = 0; i < wp_node_count(node); i++) {
        /* The order of a set changes from launch to launch. */
        uint64_t child = hash_value(wp_node_child(node, i));
        hash = kind == WP_SET ? hash + child : mix(hash, child);
    }
    return hash;
}

static wp_status hash_tensor(wp_reader *reader, const cli_leaf *leaf, void *piece, uint64_t *hash,
                             wp_error *error) {
    const wp_entry *entry = leaf->entry;
    *hash = mix_text(0, entry->dtype_name);
    for (int i = 0; i < entry->ndim; i++) {
        *hash = mix(*hash, (uint64_t)entry->shape[i]);
    }
    cli_meter unseen = {0};
    for (uint64_t at = 0; at < entry->size_bytes; at += CLI_PIECE_BYTES) {
        uint64_t left = entry->size_bytes - at;
        size_t size_bytes = left < CLI_PIECE_BYTES ? left : CLI_PIECE_BYTES;
        wp_status status =
            cli_read_piece(reader, leaf->index, at, piece, size_bytes, &unseen, error);
        if (status != WP_OK) {
            return status;
        }
        *hash = XXH3_64bits_withSeed(piece, size_bytes, *hash);
    }
    return WP_OK;
}

static wp_status add_rank(wp_reader *reader, int rank, const cli_call *call, check_digest *digest,
                          wp_error *error) {
    cli_leaves leaves;
    void *piece = cli_resize(NULL, CLI_PIECE_BYTES, 1);
    wp_status status = cli_leaves_collect(reader, call, &leaves, error);
    for (size_t i = 0; i < leaves.count && status == WP_OK; i++) {
        const cli_leaf *leaf = &leaves.items[i];
        uint64_t hash = 0;
        if (leaf->entry == NULL) {
            hash = hash_value(leaf->node);
        } else if (rank == 0 || leaf->entry->placement == WP_OWN) {
            status = hash_tensor(reader, leaf, piece, &hash, error);
        }
        /* A sum, because a restore may rebuild a dict in another order. */
        int generator = check_generator_of(leaf->name, leaf->entry != NULL);
        uint64_t *sum = generator >= 0 ? &digest->generators[generator] : &digest->state;
        *sum += mix(mix_text(hash, leaf->name), (uint64_t)rank);
        digest->has_position = digest->has_position || wp_clue_of(leaf->name) == WP_CLUE_POSITION;
        if (wp_node_kind(leaf->node) == WP_INTEGER && cli_name_matches(leaf->name, "*/epoch")) {
            digest->epoch = wp_node_integer(leaf->node);
        }
    }
    free(piece);
    cli_leaves_free(&leaves);
    return status;
}

wp_status check_digest_take(const char *path, const cli_call *call, check_digest *digest,
                            wp_error *error) {
    *digest = (check_digest){0};
    wp_status status = WP_OK;
    for (int rank = 0, world_size = 1; rank < world_size && status == WP_OK; rank++) {
        wp_reader_options options = {.struct_size = sizeof options, .rank = rank};
        wp_reader *reader = NULL;
        status = wp_reader_open(path, &options, &reader, error);
        if (status == WP_OK) {
            world_size = cli_world_size(reader);
            digest->step = wp_reader_checkpoint(reader)->step;
            status = add_rank(reader, rank, call, digest, error);
        }
        wp_reader_close(reader);
    }
    return status;
}
