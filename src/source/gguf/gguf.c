/* GGUF, versions 2 and 3, in either byte order.
 *
 *     "GGUF", u32 version, u64 tensor count, u64 metadata count
 *     metadata:  string key, u32 type, value
 *     tensors:   string name, u32 rank, u64 dimensions (innermost first), u32 type, u64 offset
 *     padding to general.alignment, data
 *
 * A string is a u64 length and its bytes. The format has no checksum. */

#include "base/checked.h"
#include "base/error.h"
#include "format/json.h"
#include "format/tree.h"
#include "source/common/foreign.h"
#include "source/common/sniff.h"
#include "source/input/cursor.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* docs/formats.md states these. The largest vocabularies take about 1.3 million values and 20 MB.
 */
#define MAX_VALUES 4000000
#define MAX_HEADER_BYTES (256 * WP_MIB)
#define MAX_NESTING 16

enum { U8, I8, U16, I16, U32, I32, F32, BOOL, STRING, ARRAY, U64, I64, F64, VALUE_TYPES };

/* For strings and arrays, the least that they take. */
static const uint8_t value_bytes[VALUE_TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8};

typedef struct tensor_type {
    wp_dtype dtype; /* 0 for a retired number */
    uint16_t block_elements;
    uint16_t block_bytes;
    const char *name;
} tensor_type;

static const tensor_type tensor_types[] = {
    [0] = {WP_FLOAT32, 1, 4, NULL},         [1] = {WP_FLOAT16, 1, 2, NULL},
    [2] = {WP_OPAQUE, 32, 18, "q4_0"},      [3] = {WP_OPAQUE, 32, 20, "q4_1"},
    [6] = {WP_OPAQUE, 32, 22, "q5_0"},      [7] = {WP_OPAQUE, 32, 24, "q5_1"},
    [8] = {WP_OPAQUE, 32, 34, "q8_0"},      [9] = {WP_OPAQUE, 32, 36, "q8_1"},
    [10] = {WP_OPAQUE, 256, 84, "q2_k"},    [11] = {WP_OPAQUE, 256, 110, "q3_k"},
    [12] = {WP_OPAQUE, 256, 144, "q4_k"},   [13] = {WP_OPAQUE, 256, 176, "q5_k"},
    [14] = {WP_OPAQUE, 256, 210, "q6_k"},   [15] = {WP_OPAQUE, 256, 292, "q8_k"},
    [16] = {WP_OPAQUE, 256, 66, "iq2_xxs"}, [17] = {WP_OPAQUE, 256, 74, "iq2_xs"},
    [18] = {WP_OPAQUE, 256, 98, "iq3_xxs"}, [19] = {WP_OPAQUE, 256, 50, "iq1_s"},
    [20] = {WP_OPAQUE, 32, 18, "iq4_nl"},   [21] = {WP_OPAQUE, 256, 110, "iq3_s"},
    [22] = {WP_OPAQUE, 256, 82, "iq2_s"},   [23] = {WP_OPAQUE, 256, 136, "iq4_xs"},
    [24] = {WP_INT8, 1, 1, NULL},           [25] = {WP_INT16, 1, 2, NULL},
    [26] = {WP_INT32, 1, 4, NULL},          [27] = {WP_INT64, 1, 8, NULL},
    [28] = {WP_FLOAT64, 1, 8, NULL},        [29] = {WP_OPAQUE, 256, 56, "iq1_m"},
    [30] = {WP_BFLOAT16, 1, 2, NULL},       [34] = {WP_OPAQUE, 256, 54, "tq1_0"},
    [35] = {WP_OPAQUE, 256, 66, "tq2_0"},   [39] = {WP_OPAQUE, 32, 17, "mxfp4"},
    [40] = {WP_OPAQUE, 64, 36, "nvfp4"},    [41] = {WP_OPAQUE, 128, 18, "q1_0"},
    [42] = {WP_OPAQUE, 64, 18, "q2_0"},
};

typedef struct parser {
    wp_foreign *source;
    const char *path;
    wp_error *error;
    wp_buffer text; /* the last string */
    uint64_t values_left;
    uint64_t *bounds; /* the tensors' offsets and the end of the data, sorted */
    size_t bound_count;
    uint64_t data_end;   /* of the furthest tensor, from the start of the data */
    uint64_t data_bytes; /* of all tensors together */
    wp_byte_cursor cursor;
} parser;

static wp_status damaged(const parser *p, const char *problem) {
    return WP_FAIL(p->error, WP_CORRUPT, "%s is damaged before byte %" PRIu64 ": %s.", p->path,
                   p->cursor.position, problem);
}

static uint64_t read_number(parser *p, size_t size) {
    return wp_cursor_expect(&p->cursor, size, 1) == WP_OK ? wp_cursor_number(&p->cursor, size) : 0;
}

static wp_status read_string(parser *p) {
    uint64_t size = read_number(p, 8);
    WP_TRY(wp_cursor_expect(&p->cursor, size, 1));
    if (p->cursor.position + size > MAX_HEADER_BYTES) {
        return WP_FAIL(p->error, WP_UNSUPPORTED, "%s has a header over the limit of 256 MiB.",
                       p->path);
    }
    return wp_cursor_text(&p->cursor, size, &p->text);
}

/* Vocabularies hold tokens that are parts of a character. */
static wp_node *string_node(const wp_buffer *text) {
    wp_kind kind = wp_utf8_is_valid(text->data, text->size) ? WP_TEXT : WP_BYTES;
    return wp_node_new_data(kind, text->data, text->size);
}

static wp_node *number_node(uint64_t type, uint64_t bits) {
    union {
        uint64_t bits;
        float single;
        double wide;
    } real = {bits};
    switch (type) {
    case I8:
        return wp_node_new_integer((int8_t)bits);
    case I16:
        return wp_node_new_integer((int16_t)bits);
    case I32:
        return wp_node_new_integer((int32_t)bits);
    case F32:
        return wp_node_new_real(real.single);
    case F64:
        return wp_node_new_real(real.wide);
    case BOOL:
        return wp_node_new_flag(bits != 0);
    default:
        break;
    }
    if (type == U64 && bits > INT64_MAX) {
        char text[24];
        int length = snprintf(text, sizeof text, "0x%" PRIx64, bits);
        return wp_node_new_data(WP_BIG_INTEGER, text, (size_t)length);
    }
    return wp_node_new_integer((int64_t)bits);
}

static wp_status claim_values(parser *p, uint64_t count, uint64_t least_bytes) {
    WP_TRY(wp_cursor_expect(&p->cursor, count, least_bytes));
    if (count > p->values_left) {
        return WP_FAIL(p->error, WP_UNSUPPORTED, "%s is over the limit of %d metadata values.",
                       p->path, MAX_VALUES);
    }
    p->values_left -= count;
    return WP_OK;
}

static wp_status read_value_type(parser *p, uint64_t *type) {
    *type = read_number(p, 4);
    return *type < VALUE_TYPES ? p->cursor.status : damaged(p, "a value has an unknown type");
}

static wp_status read_value(parser *p, uint64_t type, int depth, wp_node **out);

static wp_status read_items(parser *p, int depth, wp_node *list) {
    if (depth == MAX_NESTING) {
        return WP_FAIL(p->error, WP_UNSUPPORTED, "%s nests arrays past the limit of %d levels.",
                       p->path, MAX_NESTING);
    }
    uint64_t type = 0;
    WP_TRY(read_value_type(p, &type));
    uint64_t count = read_number(p, 8);
    WP_TRY(claim_values(p, count, value_bytes[type]));
    for (uint64_t i = 0; i < count; i++) {
        wp_node *item = NULL;
        wp_status status = read_value(p, type, depth + 1, &item);
        WP_TRY(wp_node_add(list, NULL, item, status, p->error));
    }
    return WP_OK;
}

static wp_status read_value(parser *p, uint64_t type, int depth, wp_node **out) {
    if (type == ARRAY) {
        *out = wp_node_new(WP_LIST);
        WP_TRY(*out ? read_items(p, depth, *out) : WP_OK);
    } else if (type == STRING) {
        WP_TRY(read_string(p));
        *out = string_node(&p->text);
    } else {
        uint64_t bits = read_number(p, value_bytes[type]);
        WP_TRY(p->cursor.status);
        *out = number_node(type, bits);
    }
    return *out ? WP_OK : WP_OUT_OF_MEMORY(p->error);
}

static wp_status read_item(parser *p, wp_node *metadata, wp_table *keys) {
    wp_node *value = NULL;
    uint64_t type = 0;
    size_t earlier = WP_ABSENT;
    wp_status status = WP_OK;
    WP_TRY(read_string(p));
    wp_node *key = string_node(&p->text);
    if (!key) {
        return WP_OUT_OF_MEMORY(p->error);
    }
    WP_CHECK(wp_table_add(keys, wp_node_data(key, NULL), p->text.size, 0, &earlier, p->error));
    if (earlier != WP_ABSENT) {
        WP_CHECK(damaged(p, "a metadata key occurs twice"));
    }
    WP_CHECK(read_value_type(p, &type));
    status = read_value(p, type, 0, &value);
done:
    return wp_node_add(metadata, key, value, status, p->error);
}

static wp_status read_metadata(parser *p, uint64_t count, wp_node *metadata) {
    wp_table keys = {0};
    wp_status status = claim_values(p, count, 13);
    for (uint64_t i = 0; status == WP_OK && i < count; i++) {
        status = read_item(p, metadata, &keys);
    }
    wp_table_free(&keys);
    return status;
}

/* -1 for a value that is no integer. */
static int64_t metadata_integer(const wp_node *metadata, const char *key, int64_t absent) {
    for (size_t i = 0; i < wp_node_count(metadata); i++) {
        if (strcmp(wp_node_data(wp_node_key(metadata, i), NULL), key) == 0) {
            const wp_node *value = wp_node_child(metadata, i);
            return wp_node_kind(value) == WP_INTEGER ? wp_node_integer(value) : -1;
        }
    }
    return absent;
}

/* A tensor's record. Its name is the parser's last string. */
typedef struct record {
    int ndim;
    int64_t shape[WP_MAX_DIMS];
    uint64_t type;
    uint64_t offset; /* from the start of the data */
} record;

static wp_status read_record(parser *p, record *out) {
    WP_TRY(read_string(p));
    uint64_t ndim = read_number(p, 4);
    if (ndim > WP_MAX_DIMS) {
        return damaged(p, "a tensor is over the limit of 64 dimensions");
    }
    out->ndim = (int)ndim;
    for (uint64_t i = ndim; i > 0; i--) {
        out->shape[i - 1] = (int64_t)read_number(p, 8);
    }
    out->type = read_number(p, 4);
    out->offset = read_number(p, 8);
    return p->cursor.status;
}

static int compare_offsets(const void *a, const void *b) {
    return WP_ORDER(*(const uint64_t *)a, *(const uint64_t *)b);
}

/* A first pass over the records, which finds where the data starts and how it is divided. */
static wp_status find_bounds(parser *p, uint64_t count, uint64_t alignment, uint64_t *data_at) {
    uint64_t start = p->cursor.position;
    p->bounds = calloc(count + 1, sizeof *p->bounds);
    WP_TRY(p->bounds ? WP_OK : WP_OUT_OF_MEMORY(p->error));
    for (record next = {0}; p->bound_count < count; p->bounds[p->bound_count++] = next.offset) {
        WP_TRY(read_record(p, &next));
    }
    *data_at = wp_round_up(p->cursor.position, alignment);
    p->bounds[p->bound_count++] = p->cursor.region.size - wp_min(*data_at, p->cursor.region.size);
    qsort(p->bounds, p->bound_count, sizeof *p->bounds, compare_offsets);
    p->cursor.position = start;
    return WP_OK;
}

/* All that is known of an unknown type's size: up to the next tensor, with any padding. One that
 * starts past the end of the data gets a byte, so that the file is called truncated. */
static uint64_t bytes_to_next_bound(const parser *p, uint64_t offset) {
    size_t low = 0;
    for (size_t high = p->bound_count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (p->bounds[middle] <= offset) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low < p->bound_count ? p->bounds[low] - offset : 1;
}

static wp_status read_tensor(parser *p, uint64_t data_at, wp_token *token) {
    record stored = {0};
    char name[32];
    WP_TRY(read_record(p, &stored));
    bool known = stored.type < WP_COUNT(tensor_types) && tensor_types[stored.type].dtype;
    (void)snprintf(name, sizeof name, "ggml_type_%" PRIu64, stored.type);
    tensor_type type = known ? tensor_types[stored.type] : (tensor_type){WP_OPAQUE, 1, 1, name};
    uint64_t size = 0;
    uint64_t end = 0;
    bool valid = wp_shape_bytes(stored.ndim, stored.shape, 1, &size) &&
                 (stored.ndim ? stored.shape[stored.ndim - 1] : 1) % type.block_elements == 0 &&
                 wp_multiply(size / type.block_elements, type.block_bytes, &size);
    size = known || !size ? size : bytes_to_next_bound(p, stored.offset);
    if (!valid || !wp_add(stored.offset, size, &end) ||
        !wp_add(p->data_bytes, size, &p->data_bytes)) {
        return damaged(p, "a tensor has an impossible shape or offset");
    }
    p->data_end = wp_max(p->data_end, size ? end : 0);
    *token = (wp_token){
        .bytes = wp_region_part(&p->cursor.region, data_at + stored.offset, size),
        .swap_bytes = type.name ? 0 : wp_element_of(type.dtype, p->cursor.big_endian).swap_bytes,
    };
    wp_tensor tensor = {
        .dtype = type.dtype,
        .ndim = stored.ndim,
        .shape = stored.shape,
        .data = token,
        .opaque_type = type.name,
        .opaque_bytes = type.name ? size : 0,
    };
    return wp_foreign_put(p->source, p->path, p->text.data, p->text.size, &tensor, "numpy",
                          p->error);
}

static wp_status read_tensors(parser *p, uint64_t count, int64_t alignment) {
    if (alignment <= 0 || alignment > UINT32_MAX || (alignment & (alignment - 1))) {
        return damaged(p, "general.alignment is not a power of two");
    }
    WP_TRY(wp_cursor_expect(&p->cursor, count, 24));
    if (count > WP_FOREIGN_MAX_TENSORS) {
        return WP_FAIL(p->error, WP_UNSUPPORTED, "%s is over the limit of %d tensors.", p->path,
                       WP_FOREIGN_MAX_TENSORS);
    }
    wp_token *tokens;
    WP_TRY(WP_ALLOCATE(&p->source->arena, tokens, count + 1, p->error));
    uint64_t data_at = 0;
    WP_TRY(find_bounds(p, count, (uint64_t)alignment, &data_at));
    for (uint64_t i = 0; i < count; i++) {
        WP_TRY(read_tensor(p, data_at, &tokens[i]));
    }
    if (p->data_end && data_at + p->data_end > p->cursor.region.size) {
        return wp_foreign_truncated(p->path, p->cursor.region.size, data_at + p->data_end,
                                    p->error);
    }
    /* Otherwise a small file could stand for any amount of data. */
    return p->data_bytes > p->data_end ? damaged(p, "its tensors overlap") : WP_OK;
}

static wp_status read_version(parser *p) {
    char magic[4];
    WP_TRY(wp_cursor_expect(&p->cursor, sizeof magic, 1));
    wp_cursor_read(&p->cursor, magic, sizeof magic);
    uint32_t version = (uint32_t)read_number(p, 4);
    WP_TRY(p->cursor.status);
    if (memcmp(magic, "GGUF", sizeof magic) != 0) {
        return WP_FAIL(p->error, WP_CORRUPT, "%s is not a GGUF file.", p->path);
    }
    if ((version & 0xffffU) == 0) {
        p->cursor.big_endian = true;
        version = __builtin_bswap32(version);
    }
    if (version != 2 && version != 3) {
        return WP_FAIL(p->error, WP_UNSUPPORTED,
                       "%s is GGUF version %" PRIu32 ". Waypost reads versions 2 and 3.", p->path,
                       version);
    }
    return WP_OK;
}

/* Adds the file's tensors, but those of a split model's part only if `as_part`. The caller frees
 * `*metadata` whatever the result. */
static wp_status add_file(wp_foreign *source, const char *path, bool as_part, wp_node **metadata,
                          wp_error *error) {
    parser p = {.source = source, .path = path, .error = error, .values_left = MAX_VALUES};
    wp_status status = WP_OK;
    *metadata = wp_node_new(WP_DICT);
    if (!*metadata) {
        return WP_OUT_OF_MEMORY(error);
    }
    WP_TRY(wp_foreign_open_file(source, path, error));
    p.cursor = (wp_byte_cursor){source->file, .error = error};
    WP_TRY(read_version(&p));
    uint64_t tensor_count = read_number(&p, 8);
    WP_CHECK(read_metadata(&p, read_number(&p, 8), *metadata));
    if (as_part || metadata_integer(*metadata, "split.count", 1) <= 1) {
        status =
            read_tensors(&p, tensor_count, metadata_integer(*metadata, "general.alignment", 32));
    }
done:
    wp_buffer_free(&p.text);
    free(p.bounds);
    return status;
}

/* ---- A model, in one file or split into several ---------------------------------------------- */

/* Takes over `metadata`. Its key is "metadata" with as many underscores as it takes to stay clear
 * of the tensors' paths. */
static wp_status attach_metadata(wp_foreign *source, wp_node *metadata, wp_status status,
                                 wp_error *error) {
    static const char word[] = "metadata";
    const wp_node *tree = source->base.tree;
    size_t underscores = 0;
    for (size_t i = 0; i < wp_node_count(tree); i++) {
        const char *name = wp_node_data(wp_node_key(tree, i), NULL);
        if (strncmp(name, word, strlen(word)) == 0) {
            const char *rest = name + strlen(word);
            size_t count = strspn(rest, "_");
            if (rest[count] == '\0' || rest[count] == '/') {
                underscores = wp_max(underscores, count + 1);
            }
        }
    }
    wp_buffer key = {0};
    wp_buffer_text(&key, word);
    while (underscores--) {
        wp_buffer_text(&key, "_");
    }
    wp_node *name = key.failed ? NULL : wp_node_new_text(key.data);
    wp_buffer_free(&key);
    return wp_node_add(source->base.tree, name, metadata, status, error);
}

static wp_status name_part(wp_path *path, const char *stem, unsigned part, unsigned count,
                           wp_error *error) {
    return wp_path_format(path, error, "%s-%05u-of-%05u.gguf", stem, part + 1, count);
}

/* Names the missing parts together, so that one more download is enough. */
static wp_status check_present(const char *stem, unsigned count, wp_error *error) {
    wp_error names = {0};
    size_t missing = 0;
    for (unsigned part = 0; part < count; part++) {
        wp_path path;
        wp_path_facts facts;
        WP_TRY(name_part(&path, stem, part, count, error));
        WP_TRY(wp_path_inspect(path.text, &facts, error));
        if (facts.kind == WP_PATH_MISSING) {
            wp_sniff_list(&names, missing++, wp_path_name(path.text));
        }
    }
    if (missing) {
        return WP_FAIL(error, WP_CORRUPT,
                       "%s is split into %u parts, and %s %s missing. Copy or download all of "
                       "them into one folder.",
                       stem, count, names.message, missing == 1 ? "is" : "are");
    }
    return WP_OK;
}

static wp_status add_part(wp_foreign *source, const char *stem, unsigned part, unsigned count,
                          wp_node **metadata, wp_error *error) {
    wp_path path;
    const wp_file_format *format = NULL;
    WP_TRY(name_part(&path, stem, part, count, error));
    WP_TRY(wp_sniff(source->formats, path.text, &format, error));
    WP_TRY(format ? add_file(source, path.text, true, metadata, error)
                  : wp_sniff_explain(source->formats, path.text, error));
    if (metadata_integer(*metadata, "split.no", part) != part ||
        metadata_integer(*metadata, "split.count", count) != count) {
        return WP_FAIL(error, WP_CORRUPT, "%s is not the part that its name says.", path.text);
    }
    return WP_OK;
}

/* `path` is named as a part is, and need not exist. */
static wp_status read_split(wp_foreign *source, const char *path, wp_error *error) {
    wp_node *metadata = NULL;
    unsigned count = 0;
    wp_path start;
    const char *stem = start.text;
    WP_TRY(wp_path_format(&start, error, "%.*s", (int)wp_sniff_part(path, "-", ".gguf", &count),
                          path));
    WP_TRY(check_present(stem, count, error));
    wp_status status = add_part(source, stem, 0, count, &metadata, error);
    for (unsigned part = 1; status == WP_OK && part < count; part++) {
        wp_node *own = NULL;
        status = add_part(source, stem, part, count, &own, error);
        wp_node_free(own);
    }
    int64_t found = (int64_t)source->names.count;
    if (status == WP_OK && metadata_integer(metadata, "split.tensors.count", found) != found) {
        status = WP_FAIL(error, WP_CORRUPT,
                         "The parts of %s hold %" PRId64 " tensors, which is not what the first "
                         "one announces. They may come from different models.",
                         stem, found);
    }
    return attach_metadata(source, metadata, status, error);
}

/* A part of a split model stands for all of them. */
static wp_status read_model(wp_foreign *source, const char *path, wp_error *error) {
    wp_node *metadata = NULL;
    unsigned named = 0;
    wp_status status = add_file(source, path, false, &metadata, error);
    int64_t count = status == WP_OK ? metadata_integer(metadata, "split.count", 1) : 1;
    if (count <= 1) {
        return attach_metadata(source, metadata, status, error);
    }
    wp_node_free(metadata);
    if (!wp_sniff_part(path, "-", ".gguf", &named) || named != count) {
        return WP_FAIL(error, WP_CORRUPT,
                       "%s is one of the %" PRId64 " parts of a split model, and its name does not "
                       "lead to the others. Put them all in one folder, named as in "
                       "model-00001-of-%05" PRId64 ".gguf.",
                       path, count, count);
    }
    return read_split(source, path, error);
}

const wp_file_format wp_gguf_format = {"gguf", "GGUF", .endings = {".gguf"},
                                       .magics = {{WP_MAGIC("GGUF")}}, .read = read_model};
const wp_file_format wp_split_gguf_format = {"gguf", .read = read_split};
