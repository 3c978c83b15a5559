/* Pairing the leaves of two checkpoints, and finding those that differ. */
#include "common/compare.h"

#include <stdlib.h>
#include <string.h>

enum { VALUE_BYTES = 48 };

/* One rank's share of a comparison. */
struct pass {
    wp_reader *readers[2];
    int rank;
    bool same_format;
    const cli_scope *scope;
    size_t first; /* of the differences between these two readers */
    cli_meter meter;
    cli_comparison *out;
};

static bool is_sequence(const wp_node *node) {
    return wp_node_kind(node) == WP_LIST || wp_node_kind(node) == WP_TUPLE;
}

/* Tags record types that only one format knows, so across formats only the content counts. */
static bool same_content(const wp_node *a, const wp_node *b) {
    if (wp_node_kind(a) != wp_node_kind(b) && !(is_sequence(a) && is_sequence(b))) {
        return false;
    }
    if (wp_node_kind(a) > WP_TENSOR) {
        bool same = wp_node_count(a) == wp_node_count(b);
        for (size_t i = 0; same && i < wp_node_count(a); i++) {
            same = same_content(wp_node_child(a, i), wp_node_child(b, i));
        }
        return same;
    }
    return wp_node_equal(a, b);
}

static bool same_members(const wp_node *a, const wp_node *b) {
    size_t count = wp_node_count(a);
    bool found = count == wp_node_count(b);
    for (size_t i = 0; found && i < count; i++) {
        found = false;
        for (size_t j = 0; !found && j < count; j++) {
            found = wp_node_equal(wp_node_child(a, i), wp_node_child(b, (i + j) % count));
        }
    }
    return found;
}

static bool same_value(const struct pass *pass, const wp_node *a, const wp_node *b) {
    if (wp_node_kind(a) == WP_SET && wp_node_kind(b) == WP_SET) {
        return same_members(a, b);
    }
    return pass->same_format ? wp_node_equal(a, b) : same_content(a, b);
}

static char *describe(const cli_leaf *leaf) {
    if (leaf == NULL) {
        return NULL;
    }
    if (leaf->entry == NULL) {
        return cli_value_text(leaf->node, VALUE_BYTES);
    }
    char *shape = cli_shape_text(leaf->entry);
    char *text = cli_format("%s %s", leaf->entry->dtype_name, shape);
    free(shape);
    return text;
}

/* For values that read the same when cut short: says what sets this one apart from `other`. */
static char *describe_closely(const wp_node *node, const wp_node *other) {
    for (size_t i = 0; is_sequence(node) && i < wp_node_count(node) && i < wp_node_count(other);
         i++) {
        if (!wp_node_equal(wp_node_child(node, i), wp_node_child(other, i))) {
            char *item = cli_value_text(wp_node_child(node, i), VALUE_BYTES);
            char *text = cli_format("%s at item %zu", item, i);
            free(item);
            return text;
        }
    }
    size_t sizes[2] = {0};
    const char *mine = wp_node_data(node, &sizes[0]);
    const char *theirs = wp_node_data(other, &sizes[1]);
    for (size_t i = 0; i < sizes[0] && i < sizes[1]; i++) {
        if (mine[i] != theirs[i]) {
            return cli_format("0x%02x at byte %zu of %zu", (unsigned char)mine[i], i, sizes[0]);
        }
    }
    char *value = cli_value_text(node, VALUE_BYTES);
    const wp_node *detail = wp_node_detail(node);
    char *type = detail != NULL ? cli_value_text(detail, VALUE_BYTES)
                                : cli_format("%s", wp_node_tag(node) ? wp_node_tag(node) : "plain");
    char *text = cli_format("%s (%s)", value, type);
    free(value);
    free(type);
    return text;
}

static bool same_text(const char *a, const char *b) {
    return a == NULL || b == NULL ? a == b : strcmp(a, b) == 0;
}

static void free_difference(cli_difference *difference) {
    free(difference->name);
    free(difference->a);
    free(difference->b);
}

/* Values that all ranks share would otherwise be reported once for each. */
static bool repeats_rank_zero(const struct pass *pass, const cli_difference *difference) {
    const cli_comparison *out = pass->out;
    for (size_t i = pass->first; i < out->count && out->items[i].rank == 0; i++) {
        const cli_difference *known = &out->items[i];
        if (strcmp(known->name, difference->name) == 0 && same_text(known->a, difference->a) &&
            same_text(known->b, difference->b)) {
            return true;
        }
    }
    return false;
}

static void add(struct pass *pass, const cli_leaf *a, const cli_leaf *b, cli_change change,
                cli_distance distance) {
    const cli_leaf *either = a != NULL ? a : b;
    cli_difference difference = {.name = cli_format("%s", either->name),
                                 .rank = pass->rank,
                                 .is_tensor = either->entry != NULL,
                                 .change = change,
                                 .a = describe(a),
                                 .b = describe(b),
                                 .distance = distance};
    if (change == CLI_CHANGED_VALUE && same_text(difference.a, difference.b)) {
        free(difference.a);
        free(difference.b);
        difference.a = describe_closely(a->node, b->node);
        difference.b = describe_closely(b->node, a->node);
    }
    cli_comparison *out = pass->out;
    if (pass->rank > 0 && distance.count == 0 && repeats_rank_zero(pass, &difference)) {
        free_difference(&difference);
        return;
    }
    out->items = cli_grow(out->items, out->count, sizeof difference);
    out->items[out->count++] = difference;
}

static bool have_same_shape(const wp_entry *a, const wp_entry *b) {
    bool same = a->ndim == b->ndim;
    for (int i = 0; same && i < a->ndim; i++) {
        same = a->shape[i] == b->shape[i];
    }
    return same;
}

static wp_status compare_tensors(struct pass *pass, const cli_leaf *a, const cli_leaf *b,
                                 wp_error *error) {
    const wp_entry *left = a->entry;
    const wp_entry *right = b->entry;
    cli_distance distance = {0};
    bool same_shape = have_same_shape(left, right);
    bool same_dtype = strcmp(left->dtype_name, right->dtype_name) == 0;
    bool opaque = left->dtype == WP_OPAQUE || right->dtype == WP_OPAQUE;
    if (!same_shape || (opaque && (!same_dtype || left->size_bytes != right->size_bytes))) {
        add(pass, a, b,
            !same_shape  ? CLI_CHANGED_SHAPE
            : same_dtype ? CLI_CHANGED_DATA
                         : CLI_CHANGED_DTYPE,
            distance);
        return WP_OK;
    }
    wp_status status = cli_distance_measure(pass->readers, (const cli_leaf *const[]){a, b},
                                            &pass->meter, &distance, error);
    if (status == WP_OK && (!same_dtype || distance.differing_count > 0)) {
        add(pass, a, b, same_dtype ? CLI_CHANGED_DATA : CLI_CHANGED_DTYPE, distance);
    }
    return status;
}

/* Whether another rank could see something else here than rank 0 does. */
static bool can_vary(const cli_leaf *leaf) {
    return leaf != NULL && (leaf->entry == NULL || leaf->entry->placement == WP_OWN);
}

static wp_status compare_pair(struct pass *pass, const cli_leaf *a, const cli_leaf *b,
                              wp_error *error) {
    const cli_leaf *either = a != NULL ? a : b;
    bool is_value = either->entry == NULL || strcmp(either->entry->dtype_name, "bytes") == 0;
    bool alone = a == NULL || b == NULL;
    if (pass->rank > 0 && !can_vary(a) && !can_vary(b)) {
        return WP_OK;
    }
    for (const char *const *each = pass->scope->left_out; each != NULL && *each != NULL; each++) {
        if (cli_name_matches(either->name, *each)) {
            return WP_OK;
        }
    }
    if (alone && is_value && !pass->same_format &&
        !(wp_reader_abilities(pass->readers[a != NULL]) & WP_HOLDS_VALUES)) {
        pass->out->ignored_count += pass->rank == 0;
        return WP_OK;
    }
    if (pass->rank == 0) {
        ++*(is_value ? &pass->out->value_count : &pass->out->tensor_count);
    }
    if (alone) {
        add(pass, a, b, a != NULL ? CLI_ONLY_IN_A : CLI_ONLY_IN_B, (cli_distance){0});
    } else if (a->entry != NULL && b->entry != NULL) {
        return compare_tensors(pass, a, b, error);
    } else if (!same_value(pass, a->node, b->node)) {
        add(pass, a, b, CLI_CHANGED_VALUE, (cli_distance){0});
    }
    return WP_OK;
}

/* Values can share a name, as the keys 0 and "0" do. Those are paired in the tree's order. */
static int by_name(const void *a, const void *b) {
    const cli_leaf *left = *(const cli_leaf *const *)a;
    const cli_leaf *right = *(const cli_leaf *const *)b;
    int order = strcmp(left->name, right->name);
    return order != 0 ? order : (left > right) - (left < right);
}

static const cli_leaf **sort_by_name(const cli_leaves *leaves) {
    const cli_leaf **sorted = cli_allocate(leaves->count, sizeof *sorted);
    for (size_t i = 0; i < leaves->count; i++) {
        sorted[i] = &leaves->items[i];
    }
    qsort(sorted, leaves->count, sizeof *sorted, by_name);
    return sorted;
}

/* Fills in each leaf's namesake on the other side. */
static void pair_up(const cli_leaves leaves[2], const cli_leaf **partners[2]) {
    const cli_leaf **a = sort_by_name(&leaves[0]);
    const cli_leaf **b = sort_by_name(&leaves[1]);
    for (size_t i = 0, j = 0; i < leaves[0].count && j < leaves[1].count;) {
        int order = strcmp(a[i]->name, b[j]->name);
        if (order == 0) {
            partners[0][a[i] - leaves[0].items] = b[j];
            partners[1][b[j] - leaves[1].items] = a[i];
        }
        i += order <= 0;
        j += order >= 0;
    }
    free(a);
    free(b);
}

/* Tells each reader which of its tensors will be compared, in A's order. */
static wp_status announce(const struct pass *pass, const cli_leaves *leaves,
                          const cli_leaf *const *partners, wp_error *error) {
    size_t *entries = cli_allocate(2 * leaves->count, sizeof *entries);
    size_t *theirs = entries + leaves->count;
    size_t count = 0;
    for (size_t i = 0; i < leaves->count; i++) {
        const cli_leaf *a = &leaves->items[i];
        const cli_leaf *b = partners[i];
        if (b != NULL && a->entry != NULL && b->entry != NULL &&
            have_same_shape(a->entry, b->entry) &&
            (pass->rank == 0 || can_vary(a) || can_vary(b))) {
            entries[count] = a->index;
            theirs[count++] = b->index;
        }
    }
    wp_status status = wp_reader_expect(pass->readers[0], entries, count, error);
    if (status == WP_OK) {
        status = wp_reader_expect(pass->readers[1], theirs, count, error);
    }
    free(entries);
    return status;
}

static wp_status compare_rank(struct pass *pass, const cli_call *call, wp_error *error) {
    wp_status status = WP_OK;
    cli_leaves leaves[2] = {0};
    const cli_leaf **partners[2];
    for (size_t side = 0; side < 2; side++) {
        if (status == WP_OK) {
            status = cli_leaves_collect_as(pass->readers[side], call, pass->scope->prefix,
                                           &leaves[side], error);
        }
        partners[side] = cli_allocate(leaves[side].count, sizeof *partners[side]);
        for (size_t i = 0; i < leaves[side].count; i++) {
            const cli_leaf *leaf = &leaves[side].items[i];
            bool read = leaf->entry != NULL && (pass->rank == 0 || can_vary(leaf));
            pass->meter.total_bytes += read ? leaf->entry->size_bytes : 0;
        }
    }
    pair_up(leaves, partners);
    if (status == WP_OK) {
        status = announce(pass, &leaves[0], partners[0], error);
    }
    for (size_t i = 0; i < leaves[0].count && status == WP_OK; i++) {
        status = compare_pair(pass, &leaves[0].items[i], partners[0][i], error);
    }
    for (size_t i = 0; i < leaves[1].count && status == WP_OK; i++) {
        if (partners[1][i] == NULL) {
            status = compare_pair(pass, NULL, &leaves[1].items[i], error);
        }
    }
    for (size_t side = 0; side < 2; side++) {
        free(partners[side]);
        cli_leaves_free(&leaves[side]);
    }
    return status;
}

wp_status cli_compare(wp_reader *a, wp_reader *b, const cli_call *call, cli_comparison *out,
                      wp_error *error) {
    *out = (cli_comparison){0};
    return cli_compare_more(a, b, call, &(cli_scope){0}, out, error);
}

wp_status cli_compare_more(wp_reader *a, wp_reader *b, const cli_call *call, const cli_scope *scope,
                           cli_comparison *out, wp_error *error) {
    size_t first = out->count;
    int world_size = cli_world_size(a) > cli_world_size(b) ? cli_world_size(a) : cli_world_size(b);
    bool same_format = strcmp(wp_reader_format(a), wp_reader_format(b)) == 0;
    out->world_size = world_size > out->world_size ? world_size : out->world_size;
    wp_status status = WP_OK;
    for (int rank = 0; rank < world_size && status == WP_OK; rank++) {
        struct pass pass = {.readers = {a, b},
                            .rank = rank,
                            .same_format = same_format,
                            .scope = scope,
                            .first = first,
                            .out = out};
        wp_reader *opened[2] = {NULL, NULL};
        for (size_t side = 0; side < 2 && status == WP_OK; side++) {
            if (rank > 0 && cli_world_size(pass.readers[side]) > 1) {
                wp_reader_options options = {.struct_size = sizeof options, .rank = rank};
                status = wp_reader_open(wp_reader_checkpoint(pass.readers[side])->path, &options,
                                        &opened[side], error);
                pass.readers[side] = opened[side];
            }
        }
        if (status == WP_OK) {
            status = compare_rank(&pass, call, error);
        }
        wp_reader_close(opened[0]);
        wp_reader_close(opened[1]);
    }
    return status;
}

void cli_comparison_free(cli_comparison *comparison) {
    for (size_t i = 0; i < comparison->count; i++) {
        free_difference(&comparison->items[i]);
    }
    free(comparison->items);
    *comparison = (cli_comparison){0};
}
