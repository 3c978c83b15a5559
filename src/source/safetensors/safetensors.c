/* Reads a safetensors file that another tool wrote.
 *
 *     u64 N, N bytes of JSON, data
 *
 * The JSON maps each name to its dtype, shape and data_offsets, which count from the data's start.
 * The ranges must fill the data exactly. The format has no checksum. */
#include "source/formats.h"

#include "base/checked.h"
#include "base/error.h"
#include "format/safetensors.h"
#include "source/common/foreign.h"
#include "source/common/sniff.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct span {
    uint64_t begin;
    uint64_t end;
    const char *name;
} span;

typedef struct layout {
    wp_foreign *source;
    const char *path;
    uint64_t data_at;
    const char *tag;
    span *spans;
    size_t span_count;
} layout;

/* Several elements share a byte, so these are handed out as they are stored. */
static const struct {
    const char *stored;
    const char *name;
    uint64_t bits;
} packed_types[] = {
    {"F4", "float4_e2m1fn", 4},
    {"F6_E2M3", "float6_e2m3fn", 6},
    {"F6_E3M2", "float6_e3m2fn", 6},
};

/* The bits of an element, or 0 for an unknown type, which is opaque under its stored name. */
static uint64_t set_dtype(const char *stored, wp_tensor *tensor) {
    for (size_t i = 0; i < WP_COUNT(packed_types); i++) {
        if (strcmp(stored, packed_types[i].stored) == 0) {
            tensor->dtype = WP_OPAQUE;
            tensor->opaque_type = packed_types[i].name;
            return packed_types[i].bits;
        }
    }
    tensor->dtype = wp_safetensors_dtype_from_name(stored);
    if (!tensor->dtype) {
        tensor->dtype = WP_OPAQUE;
        tensor->opaque_type = *stored && !wp_dtype_from_name(stored) ? stored : "unknown";
        return 0;
    }
    return 8 * wp_dtype_bytes(tensor->dtype);
}

static bool get_counts(const json_t *array, int64_t *counts) {
    for (size_t i = 0; i < json_array_size(array); i++) {
        const json_t *item = json_array_get(array, i);
        counts[i] = json_is_integer(item) ? json_integer_value(item) : -1;
        if (counts[i] < 0) {
            return false;
        }
    }
    return json_is_array(array);
}

static wp_status add_tensor(layout *file, const char *name, const json_t *entry, wp_error *error) {
    const char *dtype = json_string_value(json_object_get(entry, "dtype"));
    const json_t *dimensions = json_object_get(entry, "shape");
    const json_t *offsets = json_object_get(entry, "data_offsets");
    int64_t shape[WP_MAX_DIMS];
    int64_t range[2] = {0};
    if (json_array_size(dimensions) > WP_MAX_DIMS) {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s: %s is over the limit of %d dimensions.",
                       file->path, name, WP_MAX_DIMS);
    }
    if (!dtype || !get_counts(dimensions, shape) || json_array_size(offsets) != 2 ||
        !get_counts(offsets, range) || range[1] < range[0]) {
        return WP_FAIL(error, WP_CORRUPT,
                       "%s is damaged: %s lacks a valid dtype, shape or data_offsets.", file->path,
                       name);
    }
    wp_tensor tensor = {.ndim = (int)json_array_size(dimensions), .shape = shape};
    uint64_t bits = set_dtype(dtype, &tensor);
    bool known = bits > 0;
    uint64_t size = (uint64_t)(range[1] - range[0]);
    uint64_t count = 0;
    if (!wp_shape_bytes(tensor.ndim, shape, 1, &count) || !wp_multiply(count, bits, &bits) ||
        (known && (bits % 8 || bits / 8 != size))) {
        return WP_FAIL(error, WP_CORRUPT,
                       "%s is damaged: the %" PRIu64 " bytes of %s do not fit its shape and dtype.",
                       file->path, size, name);
    }
    wp_token *token;
    WP_TRY(WP_ALLOCATE(&file->source->arena, token, 1, error));
    *token = (wp_token){
        .bytes = wp_region_part(&file->source->file, file->data_at + (uint64_t)range[0], size)};
    tensor.data = token;
    tensor.opaque_bytes = tensor.dtype == WP_OPAQUE ? size : 0;
    file->spans[file->span_count++] = (span){(uint64_t)range[0], (uint64_t)range[1], name};
    return wp_foreign_put(file->source, file->path, name, strlen(name), &tensor, file->tag, error);
}

static int compare_spans(const void *first, const void *second) {
    const span *a = first;
    const span *b = second;
    return a->begin != b->begin ? WP_ORDER(a->begin, b->begin) : WP_ORDER(a->end, b->end);
}

static wp_status check_spans(const layout *file, wp_error *error) {
    qsort(file->spans, file->span_count, sizeof *file->spans, compare_spans);
    uint64_t end = 0;
    for (size_t i = 0; i < file->span_count; i++) {
        const span *next = &file->spans[i];
        if (next->begin != end) {
            return WP_FAIL(error, WP_CORRUPT, "%s is damaged: %s %s.", file->path, next->name,
                           next->begin < end ? "overlaps another tensor" : "follows a gap");
        }
        end = next->end;
    }
    uint64_t size = file->source->file.size;
    if (file->data_at + end > size) {
        return wp_foreign_truncated(file->path, size, file->data_at + end, error);
    }
    if (file->data_at + end < size) {
        return WP_FAIL(error, WP_CORRUPT,
                       "%s is damaged: %" PRIu64 " extra bytes follow its last tensor.", file->path,
                       size - file->data_at - end);
    }
    return WP_OK;
}

static wp_status read_metadata(layout *file, json_t *metadata, wp_error *error) {
    bool valid = !metadata || json_is_null(metadata) || json_is_object(metadata);
    const char *key = NULL;
    const json_t *value = NULL;
    json_object_foreach(metadata, key, value) {
        valid = valid && json_is_string(value);
        wp_foreign *source = file->source;
        if (!source->base.unread_key && strcmp(key, "format") != 0) {
            source->base.unread_key = wp_arena_text(&source->arena, key);
            WP_TRY(source->base.unread_key ? WP_OK : WP_OUT_OF_MEMORY(error));
        }
    }
    if (!valid) {
        return WP_FAIL(error, WP_CORRUPT, "%s is damaged: __metadata__ is not a map of strings.",
                       file->path);
    }
    const char *format = json_string_value(json_object_get(metadata, "format"));
    file->tag = format && strcmp(format, "pt") == 0 ? "torch" : "numpy";
    return WP_OK;
}

static wp_status load_header(layout *file, json_t **header, wp_error *error) {
    uint64_t size = file->source->file.size;
    uint64_t length = 0;
    WP_TRY(wp_region_read(&file->source->file, 0, &length, sizeof length, error));
    if (length > WP_SAFETENSORS_HEADER_LIMIT) {
        return length > size
                   ? WP_FAIL(error, WP_CORRUPT, "%s is damaged: its header's length is impossible.",
                             file->path)
                   : WP_FAIL(error, WP_UNSUPPORTED,
                             "%s has a header over the safetensors limit of 100 MB.", file->path);
    }
    file->data_at = sizeof length + length;
    if (file->data_at > size) {
        return wp_foreign_truncated(file->path, size, file->data_at, error);
    }
    wp_buffer text = {0};
    wp_status status = wp_region_load(&file->source->file, sizeof length, length, &text, error);
    if (status == WP_OK) {
        status = wp_foreign_json_parse(file->path, text.data, length, header, error);
    }
    wp_buffer_free(&text);
    return status;
}

/* It may be called for several files, and adds the tensors of each. */
static wp_status read_file(wp_foreign *source, const char *path, wp_error *error) {
    layout file = {.source = source, .path = path};
    json_t *header = NULL;
    wp_status status = WP_OK;
    WP_TRY(wp_foreign_open_file(source, path, error));
    WP_TRY(load_header(&file, &header, error));
    WP_CHECK(read_metadata(&file, json_object_get(header, "__metadata__"), error));
    file.spans = calloc(json_object_size(header) + 1, sizeof *file.spans);
    if (!file.spans) {
        WP_CHECK(WP_OUT_OF_MEMORY(error));
    }
    const char *name = NULL;
    const json_t *entry = NULL;
    json_object_foreach(header, name, entry) {
        if (strcmp(name, "__metadata__") != 0) {
            WP_CHECK(add_tensor(&file, name, entry, error));
        }
    }
    status = check_spans(&file, error);
done:
    free(file.spans);
    json_decref(header);
    return status;
}

/* The length need not fit the file, so that a truncated one is told as such. Its upper half is
 * zero, which no other format's start is, unless it is damaged. */
static bool recognise(const wp_sample *file) {
    const char *json = file->head + 8 + strspn(file->head + 8, WP_SPACE);
    if (*json != '{') {
        return false;
    }
    bool named = wp_sniff_ends_with(file->path, ".safetensors") && !file->is_text;
    return wp_sample_has(file, 4, WP_MAGIC("\0\0\0\0")) || (named && json[1] == '"');
}

const wp_file_format wp_safetensors_format = {"safetensors", "safetensors",
                                              .endings = {".safetensors"}, .recognise = recognise,
                                              .read = read_file};
