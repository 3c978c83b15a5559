#include "tools/layout.h"

#include "base/checked.h"
#include "base/error.h"
#include "format/tensor.h"

#include <stdlib.h>
#include <string.h>

/* Each level holds a buffer while it is read, so these two bound the memory. */
#define WINDOW_BYTES (4 * WP_MIB)
enum { MAX_LEVELS = 8 };

typedef struct parser {
    const wp_reader *reader;
    const char *prefix;
    wp_arena *arena;
} parser;

static wp_status malformed(wp_error *error) {
    return WP_FAIL(error, WP_CORRUPT, "Its layout does not fit the checkpoint's tensors.");
}

static wp_status parse_numbers(const json_t *value, wp_arena *arena, const int64_t **out,
                               wp_error *error) {
    int64_t *numbers;
    size_t count = json_array_size(value);
    WP_TRY(json_is_array(value) && count <= WP_MAX_DIMS ? WP_OK : malformed(error));
    WP_TRY(WP_ALLOCATE(arena, numbers, count + 1, error));
    for (size_t i = 0; i < count; i++) {
        uint64_t number = 0;
        WP_TRY(wp_json_read_count(json_array_get(value, i), &number) ? WP_OK : malformed(error));
        numbers[i] = (int64_t)number;
    }
    *out = numbers;
    return WP_OK;
}

wp_status wp_layout_parse_shape(const json_t *value, wp_arena *arena, int *ndim,
                                const int64_t **shape, uint64_t *count, wp_error *error) {
    WP_TRY(parse_numbers(value, arena, shape, error));
    *ndim = (int)json_array_size(value);
    return wp_shape_bytes(*ndim, *shape, 1, count) ? WP_OK : malformed(error);
}

wp_layout wp_layout_of_entry(const wp_reader *reader, size_t entry) {
    const wp_entry *found = wp_reader_entry(reader, entry);
    size_t item_bytes = found->dtype == WP_OPAQUE ? 1 : wp_dtype_bytes(found->dtype);
    return (wp_layout){.dtype = found->dtype == WP_OPAQUE ? WP_UINT8 : found->dtype,
                       .count = found->size_bytes / item_bytes,
                       .entry = entry};
}

static wp_status parse_stored(const parser *job, const char *name, wp_layout *out,
                              wp_error *error) {
    wp_buffer whole = {0};
    size_t index = 0;
    wp_status status;
    wp_buffer_printf(&whole, "%s%s", job->prefix, name);
    WP_CHECK(wp_buffer_check(&whole, error));
    WP_CHECK(wp_reader_find(job->reader, wp_buffer_string(&whole), &index, error));
    *out = wp_layout_of_entry(job->reader, index);
    out->dtype = wp_reader_entry(job->reader, index)->dtype;
done:
    wp_buffer_free(&whole);
    return status;
}

static wp_status parse_view(const parser *job, const json_t *value, wp_layout *out,
                            wp_error *error) {
    const json_t *strides = json_object_get(value, "strides");
    WP_TRY(wp_layout_parse_shape(json_object_get(value, "shape"), job->arena, &out->ndim,
                                 &out->shape, &out->count, error));
    WP_TRY(parse_numbers(strides, job->arena, &out->strides, error));
    bool fits = json_array_size(strides) == (size_t)out->ndim &&
                wp_json_read_count(json_object_get(value, "offset"), &out->offset);
    uint64_t last = out->offset;
    for (int d = 0; fits && out->count && d < out->ndim; d++) {
        uint64_t reach = 0;
        out->reorders |= d && out->shape[d] > 1 && out->strides[d] > out->strides[d - 1];
        fits = wp_multiply((uint64_t)out->shape[d] - 1, (uint64_t)out->strides[d], &reach) &&
               wp_add(last, reach, &last);
    }
    return fits && (!out->count || last < out->parts->count) ? WP_OK : malformed(error);
}

static wp_status parse_join(const json_t *value, wp_layout *out, wp_error *error) {
    bool fits = wp_json_read_count(json_object_get(value, "rounds"), &out->rounds) && out->rounds;
    for (size_t i = 0; fits && i < out->part_count; i++) {
        const wp_layout *part = &out->parts[i];
        fits = part->dtype == out->dtype && part->count % out->rounds == 0 &&
               wp_add(out->count, part->count, &out->count);
    }
    return fits ? WP_OK : malformed(error);
}

static wp_status parse(const parser *job, const json_t *value, int level, wp_layout *out,
                       wp_error *error) {
    if (json_is_string(value)) {
        return parse_stored(job, json_string_value(value), out, error);
    }
    const json_t *viewed = json_object_get(value, "view");
    const json_t *joined = json_object_get(value, "join");
    *out = (wp_layout){.kind = viewed ? WP_LAYOUT_VIEW : WP_LAYOUT_JOIN,
                       .part_count = viewed ? 1 : json_array_size(joined)};
    WP_TRY(out->part_count && level < MAX_LEVELS ? WP_OK : malformed(error));
    WP_TRY(WP_ALLOCATE(job->arena, out->parts, out->part_count, error));
    for (size_t i = 0; i < out->part_count; i++) {
        WP_TRY(parse(job, viewed ? viewed : json_array_get(joined, i), level + 1, &out->parts[i],
                     error));
        out->reorders |= out->parts[i].reorders;
    }
    out->dtype = out->parts->dtype;
    out->entry = out->parts->entry;
    return viewed ? parse_view(job, value, out, error) : parse_join(value, out, error);
}

wp_status wp_layout_parse(const json_t *value, const wp_reader *reader, const char *prefix,
                          wp_arena *arena, wp_layout *out, wp_error *error) {
    return parse(&(parser){reader, prefix, arena}, value, 0, out, error);
}

typedef struct gathering {
    const wp_layout *view;
    wp_reader *reader;
    char *window;
    int64_t target_strides[WP_MAX_DIMS];
} gathering;

/* Halves a box where it reaches furthest, until all that it spans fits in the window. */
static wp_status gather(const gathering *job, wp_box *box, char *target, wp_error *error) {
    const wp_layout *view = job->view;
    size_t item_bytes = wp_dtype_bytes(view->dtype);
    int64_t strides_bytes[WP_MAX_DIMS];
    uint64_t first = view->offset;
    uint64_t span = 1;
    int widest = -1;
    for (int d = 0; d < box->ndim; d++) {
        bool moves = box->shape[d] > 1;
        first += (uint64_t)(box->start[d] * view->strides[d]);
        span += (uint64_t)((box->shape[d] - 1) * view->strides[d]);
        strides_bytes[d] = moves ? view->strides[d] * (int64_t)item_bytes : 0;
        widest = moves && (widest < 0 || view->strides[d] > view->strides[widest]) ? d : widest;
    }
    if (widest < 0 || span * item_bytes <= WINDOW_BYTES) {
        WP_TRY(wp_layout_read(view->parts, job->reader, first, span, job->window, error));
        wp_box_copy(box, item_bytes, target, job->target_strides, job->window, strides_bytes);
        return WP_OK;
    }
    int64_t start = box->start[widest];
    int64_t size = box->shape[widest];
    box->shape[widest] = size / 2;
    WP_TRY(gather(job, box, target, error));
    box->start[widest] = start + size / 2;
    box->shape[widest] = size - size / 2;
    WP_TRY(gather(job, box, target + size / 2 * job->target_strides[widest], error));
    box->start[widest] = start;
    box->shape[widest] = size;
    return WP_OK;
}

static wp_status read_view(const wp_layout *view, wp_reader *reader, uint64_t first, uint64_t count,
                           char *target, wp_error *error) {
    size_t item_bytes = wp_dtype_bytes(view->dtype);
    gathering job = {view, reader, .window = malloc(WINDOW_BYTES)};
    wp_status status = job.window ? WP_OK : WP_OUT_OF_MEMORY(error);
    wp_box whole;
    wp_box_of(&(wp_tensor){.dtype = view->dtype, .ndim = view->ndim, .shape = view->shape}, &whole);
    for (uint64_t done = 0; status == WP_OK && done < count;) {
        wp_box part;
        uint64_t taken = wp_box_part(&whole, first + done, count - done, &part);
        wp_strides_dense(part.ndim, part.shape, NULL, item_bytes, job.target_strides);
        status = gather(&job, &part, target + done * item_bytes, error);
        done += taken;
    }
    free(job.window);
    return status;
}

/* Each part gives `run` elements to a round, from `place` on. What it gives to a range of the join
 * is one range of its own. */
static wp_status read_join(const wp_layout *join, wp_reader *reader, uint64_t first, uint64_t count,
                           char *target, wp_error *error) {
    size_t item_bytes = wp_dtype_bytes(join->dtype);
    uint64_t round = join->count / join->rounds;
    uint64_t end = first + count;
    uint64_t place = 0;
    char *window = malloc(WINDOW_BYTES);
    wp_status status = window ? WP_OK : WP_OUT_OF_MEMORY(error);
    for (size_t i = 0; status == WP_OK && i < join->part_count; i++) {
        uint64_t run = join->parts[i].count / join->rounds;
        uint64_t at = first / round * run + wp_min(wp_less(first % round, place), run);
        uint64_t last = end / round * run + wp_min(wp_less(end % round, place), run);
        while (status == WP_OK && at < last) {
            uint64_t held = wp_min(last - at, WINDOW_BYTES / item_bytes);
            status = wp_layout_read(&join->parts[i], reader, at, held, window, error);
            for (uint64_t used = 0; status == WP_OK && used < held;) {
                uint64_t size = wp_min(run - at % run, held - used);
                memcpy(target + (at / run * round + place + at % run - first) * item_bytes,
                       window + used * item_bytes, size * item_bytes);
                used += size;
                at += size;
            }
        }
        place += run;
    }
    free(window);
    return status;
}

wp_status wp_layout_read(const wp_layout *layout, wp_reader *reader, uint64_t first, uint64_t count,
                         char *target, wp_error *error) {
    size_t item_bytes = wp_dtype_bytes(layout->dtype);
    if (layout->kind == WP_LAYOUT_STORED) {
        return wp_reader_read_bytes(reader, layout->entry, first * item_bytes, target,
                                    count * item_bytes, error);
    }
    return (layout->kind == WP_LAYOUT_VIEW ? read_view : read_join)(layout, reader, first, count,
                                                                    target, error);
}
