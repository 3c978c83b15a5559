/* The items of the data files, and tensors that are joined from them as they are read. */
#include "source/dcp/dcp.h"

#include "base/error.h"
#include "format/tree.h"

#include <stdlib.h>

/* Chunks that share rows are compared in pairs, so this bounds the time. */
#define MAX_CHUNKS_IN_A_ROW 4096

typedef struct joined {
    wp_token base;
    wp_dcp *folder;
    wp_tensor whole;
    const wp_dcp_chunk *chunks;
    size_t count;
} joined;

static bool is_safetensors(const wp_foreign *part) {
    return strcmp(part->base.format, wp_safetensors_format.name) == 0;
}

static wp_status parse_item(const wp_dcp_item *item, wp_foreign *part, wp_error *error) {
    char head[9] = {0};
    uint64_t rest = item->file.size - item->offset;
    WP_TRY(wp_region_read(&item->file, item->offset, head, wp_min(sizeof head, rest), error));
    bool is_flat = memcmp(head + 4, "\0\0\0\0{", 5) == 0;
    const wp_file_format *format = is_flat ? &wp_safetensors_format : &wp_torch_format;
    wp_region bytes = wp_region_part(&item->file, item->offset, is_flat ? rest : item->size_bytes);
    WP_TRY(wp_foreign_open_region(part, &bytes, error));
    wp_foreign_set_format(part, format);
    return format->read(part, bytes.path, error);
}

wp_status wp_dcp_item_open(const wp_dcp *folder, const wp_dcp_item *item, wp_foreign **out,
                           wp_error *error) {
    wp_foreign *part = NULL;
    WP_TRY(wp_foreign_new(folder->source->formats, &part, error));
    wp_status status = parse_item(item, part, error);
    if (status != WP_OK) {
        part->base.close(&part->base);
        wp_error_append(error, " That is where %.200s lies.", item->name);
        return status;
    }
    for (size_t i = 0; item->checked && part->zip && i < part->zip->count; i++) {
        part->zip->members[i].checked = true;
    }
    *out = part;
    return WP_OK;
}

static wp_status switch_to(wp_dcp *folder, const wp_dcp_item *item, wp_error *error) {
    const wp_dcp_item *last = folder->open_item;
    if (folder->open &&
        (last == item || (is_safetensors(folder->open) && last->file.input == item->file.input &&
                          last->offset == item->offset))) {
        return WP_OK;
    }
    if (folder->open) {
        folder->open->base.close(&folder->open->base);
        folder->open = NULL;
    }
    wp_foreign *opened = NULL;
    WP_TRY(wp_dcp_item_open(folder, item, &opened, error));
    folder->open = opened;
    folder->open_item = item;
    return WP_OK;
}

/* For the item that is open. */
static wp_status check_rest(wp_dcp *folder, wp_dcp_item *item, wp_error *error) {
    WP_TRY(item->checked ? WP_OK : folder->open->base.verify_rest(&folder->open->base, error));
    item->checked = true;
    return WP_OK;
}

wp_status wp_dcp_verify(wp_dcp *folder, wp_error *error) {
    for (size_t i = 0; i < folder->item_count; i++) {
        wp_dcp_item *item = &folder->items[i];
        WP_TRY(item->checked ? WP_OK : switch_to(folder, item, error));
        WP_TRY(check_rest(folder, item, error));
    }
    return WP_OK;
}

static wp_status read_chunk(const joined *tensor, const wp_dcp_chunk *chunk, uint64_t offset,
                            void *target, size_t size, wp_error *error) {
    wp_dcp *folder = tensor->folder;
    const char *name = chunk->item->name;
    WP_TRY(switch_to(folder, chunk->item, error));
    wp_source *part = &folder->open->base;
    const wp_node *node = part->tree;
    for (size_t i = 0; is_safetensors(folder->open) && i < wp_node_count(part->tree); i++) {
        if (strcmp(wp_node_key(part->tree, i)->data, name) == 0) {
            node = wp_node_child(part->tree, i);
        }
    }
    const wp_tensor *stored = wp_node_kind(node) == WP_TENSOR ? wp_node_tensor(node) : NULL;
    if (!stored || stored->dtype != tensor->whole.dtype || stored->ndim != tensor->whole.ndim ||
        !wp_shape_equal(stored->ndim, stored->shape, chunk->shape)) {
        return WP_FAIL(error, stored ? WP_CORRUPT : WP_UNSUPPORTED,
                       "%s: a chunk of %.200s is not the plain tensor that " WP_DCP_METADATA_NAME
                       " lists.%s",
                       chunk->item->file.path, name,
                       stored ? " The files may come from different saves." : "");
    }
    wp_status status = part->read_range(part, stored, offset, target, size, error);
    status = status == WP_OK ? check_rest(folder, chunk->item, error) : status;
    if (status == WP_CORRUPT) {
        wp_error_append(error, " That is where %.200s lies.", name);
    }
    return status;
}

static void box_of_chunk(int ndim, const wp_dcp_chunk *chunk, wp_box *box) {
    box->ndim = ndim;
    memcpy(box->start, chunk->start, (size_t)ndim * sizeof *box->start);
    memcpy(box->shape, chunk->shape, (size_t)ndim * sizeof *box->shape);
}

/* `wanted` is one run of the tensor's bytes, so what a chunk has of it is one run of the chunk's.
 */
static wp_status read_overlap(const joined *tensor, const wp_dcp_chunk *chunk, const wp_box *wanted,
                              char *target, wp_error *error) {
    wp_box stored;
    wp_box both;
    int ndim = wanted->ndim;
    box_of_chunk(ndim, chunk, &stored);
    if (!wp_box_intersect(&stored, wanted, &both)) {
        return WP_OK;
    }
    size_t item_bytes = wp_dtype_bytes(tensor->whole.dtype);
    size_t size = wp_box_elements(&both) * item_bytes;
    int64_t from[WP_MAX_DIMS];
    int64_t to[WP_MAX_DIMS];
    wp_strides_dense(ndim, stored.shape, NULL, item_bytes, from);
    wp_strides_dense(ndim, wanted->shape, NULL, item_bytes, to);
    uint64_t offset = (uint64_t)wp_box_offset(&stored, &both, from);
    target += wp_box_offset(wanted, &both, to);
    if (ndim == 0 || wp_shape_equal(ndim - 1, both.shape + 1, wanted->shape + 1)) {
        return read_chunk(tensor, chunk, offset, target, size, error);
    }
    char *packed = malloc(size);
    WP_TRY(packed ? WP_OK : WP_OUT_OF_MEMORY(error));
    wp_status status = read_chunk(tensor, chunk, offset, packed, size, error);
    if (status == WP_OK) {
        wp_strides_dense(ndim, both.shape, NULL, item_bytes, from);
        wp_box_copy(&both, item_bytes, target, to, packed, from);
    }
    free(packed);
    return status;
}

static wp_status read_joined(const wp_region *region, uint64_t offset, void *target, size_t size,
                             wp_error *error) {
    const joined *tensor = region->input;
    size_t item_bytes = wp_dtype_bytes(tensor->whole.dtype);
    wp_box whole;
    wp_box part;
    wp_box_of(&tensor->whole, &whole);
    for (uint64_t at = 0; at < size; at += wp_box_elements(&part) * item_bytes) {
        wp_box_part(&whole, (offset + at) / item_bytes, (size - at) / item_bytes, &part);
        for (size_t i = 0; i < tensor->count; i++) {
            WP_TRY(read_overlap(tensor, &tensor->chunks[i], &part, (char *)target + at, error));
        }
    }
    return WP_OK;
}

static int by_first_row(const void *a, const void *b) {
    return WP_ORDER(((const wp_dcp_chunk *)a)->start[0], ((const wp_dcp_chunk *)b)->start[0]);
}

static bool overlap(int ndim, const wp_dcp_chunk *a, const wp_dcp_chunk *b) {
    for (int d = 0; d < ndim; d++) {
        if (a->start[d] >= b->start[d] + b->shape[d] || b->start[d] >= a->start[d] + a->shape[d]) {
            return false;
        }
    }
    return true;
}

/* The chunks lie within the tensor, so they fill it if none overlap and the sizes add up. */
static wp_status check_filled(const char *path, const char *name, const wp_tensor *whole,
                              wp_dcp_chunk *chunks, size_t count, wp_error *error) {
    uint64_t left = wp_tensor_bytes(whole);
    bool fits = true;
    if (whole->ndim && count) {
        qsort(chunks, count, sizeof *chunks, by_first_row);
    }
    for (size_t i = 0; fits && i < count; i++) {
        uint64_t size = 0;
        fits = wp_shape_bytes(whole->ndim, chunks[i].shape, wp_dtype_bytes(whole->dtype), &size) &&
               size <= left;
        left -= size;
        for (size_t j = i + 1; fits && j < count && overlap(!!whole->ndim, &chunks[i], &chunks[j]);
             j++) {
            if (j - i == MAX_CHUNKS_IN_A_ROW) {
                return WP_FAIL(error, WP_UNSUPPORTED,
                               "%s: %.200s is over the limit of %d chunks side by side.", path,
                               name, MAX_CHUNKS_IN_A_ROW);
            }
            fits = !overlap(whole->ndim, &chunks[i], &chunks[j]);
        }
    }
    return fits && !left
               ? WP_OK
               : WP_FAIL(error, WP_CORRUPT,
                         "%s is damaged: the chunks of %.200s overlap or leave a gap.", path, name);
}

wp_status wp_dcp_tensor_new(wp_dcp *folder, const char *name, const wp_tensor *whole,
                            wp_dcp_chunk *chunks, size_t count, wp_node **out, wp_error *error) {
    wp_arena *arena = &folder->source->arena;
    const char *path = folder->path;
    WP_TRY(check_filled(path, name, whole, chunks, count, error));
    joined *tensor;
    WP_TRY(WP_ALLOCATE(arena, tensor, 1, error));
    *tensor = (joined){{.bytes = {path, read_joined, tensor, .size = wp_tensor_bytes(whole)}},
                       folder,
                       *whole,
                       chunks,
                       count};
    tensor->whole.shape = wp_arena_copy(arena, whole->shape, (size_t)whole->ndim * sizeof(int64_t));
    WP_TRY(tensor->whole.shape ? WP_OK : WP_OUT_OF_MEMORY(error));
    tensor->whole.data = &tensor->base;
    tensor->whole.flags = WP_INDIRECT;
    WP_TRY(wp_node_new_tensor(&tensor->whole, out, error));
    return wp_node_set_tag(*out, "torch", NULL, error);
}
