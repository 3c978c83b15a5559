/* A range of elements in C order is cut into boxes. A box is halved along its largest stride until
 * its bytes fit the scratch buffer, so the file is crossed forwards, once for each box. */
#include "source/common/strided.h"

#include "base/checked.h"
#include "base/error.h"
#include "format/tensor.h"

#include <stdlib.h>
#include <string.h>

#define CACHE_BYTES (32 * WP_MIB)
#define SCRATCH_BYTES WP_MAX_ELEMENT_BYTES
/* Reading through a gap of this size costs about as much as one more system call. */
#define GAP_BYTES (4 * WP_KIB)

/* An array with as few dimensions as will do. Strides are in bytes. */
typedef struct gather {
    const wp_strided *array;
    uint8_t *scratch;
    wp_box whole;
    wp_box box; /* the part being read */
    int64_t stored_strides[WP_MAX_DIMS];
    int64_t scratch_strides[WP_MAX_DIMS];
    int64_t target_strides[WP_MAX_DIMS];
    int by_stride[WP_MAX_DIMS]; /* the dimensions, from the smallest stored stride up */
} gather;

static bool is_complex(wp_dtype dtype) {
    return dtype == WP_COMPLEX32 || dtype == WP_COMPLEX64 || dtype == WP_COMPLEX128;
}

wp_element wp_element_of(wp_dtype dtype, bool big_endian) {
    uint32_t size = (uint32_t)wp_dtype_bytes(dtype);
    uint32_t number_bytes = is_complex(dtype) ? size / 2 : size;
    return (wp_element){
        .dtype = dtype, .size_bytes = size, .swap_bytes = big_endian ? number_bytes : 0};
}

wp_element wp_element_opaque(const char *type, uint32_t size_bytes) {
    wp_element element = {.dtype = WP_OPAQUE, .size_bytes = size_bytes};
    type = *type && !wp_dtype_from_name(type) ? type : "unknown";
    for (size_t i = 0; type[i] && i + 1 < sizeof element.opaque_type; i++) {
        element.opaque_type[i] = (char)((uint8_t)type[i] < 0x80 ? type[i] : '?');
    }
    return element;
}

static void apply_signs(const wp_strided *array, uint8_t *data, size_t count) {
    wp_dtype dtype = array->element.dtype;
    size_t size = array->element.size_bytes;
    for (size_t i = 0; i < count; i++, data += size) {
        if (is_complex(dtype)) {
            data[size / 2 - 1] ^= array->negate ? 0x80U : 0;
            data[size - 1] ^= array->negate != array->conjugate ? 0x80U : 0;
        } else if (array->negate && dtype <= WP_INT64) {
            uint64_t value = 0;
            memcpy(&value, data, size);
            value = -value;
            memcpy(data, &value, size);
        } else if (array->negate) {
            data[size - 1] ^= 0x80U;
        }
    }
}

/* Drops dimensions of one element and joins those that continue each other. */
static void simplify(const wp_strided *array, gather *job) {
    int ndim = 0;
    for (int d = 0; d < array->ndim; d++) {
        int64_t count = array->shape[d];
        if (count > 1) {
            int64_t stride = array->strides[d] * array->element.size_bytes;
            if (ndim && (uint64_t)job->stored_strides[ndim - 1] == (uint64_t)stride * count) {
                count *= job->whole.shape[--ndim];
            }
            job->whole.start[ndim] = 0;
            job->whole.shape[ndim] = count;
            job->stored_strides[ndim++] = stride;
        }
    }
    job->array = array;
    job->whole.ndim = ndim;
    wp_strides_dense(ndim, job->whole.shape, NULL, array->element.size_bytes, job->target_strides);
    for (int d = 0; d < ndim; d++) {
        int at = d;
        for (; at && job->stored_strides[job->by_stride[at - 1]] > job->stored_strides[d]; at--) {
            job->by_stride[at] = job->by_stride[at - 1];
        }
        job->by_stride[at] = d;
    }
}

/* How a box lies in the scratch buffer: its `joined` smallest strides make runs that are each read
 * whole, and the runs are packed side by side. */
typedef struct run_layout {
    int joined;
    uint64_t run_bytes;
    uint64_t total_bytes;
} run_layout;

static run_layout pack(gather *job) {
    run_layout runs = {.run_bytes = job->array->element.size_bytes};
    for (; runs.joined < job->box.ndim; runs.joined++) {
        int d = job->by_stride[runs.joined];
        uint64_t stride = (uint64_t)job->stored_strides[d];
        if (job->box.shape[d] > 1 && stride > runs.run_bytes + GAP_BYTES) {
            break;
        }
        job->scratch_strides[d] = job->stored_strides[d];
        runs.run_bytes += (uint64_t)(job->box.shape[d] - 1) * stride;
    }
    runs.total_bytes = runs.run_bytes;
    for (int level = runs.joined; level < job->box.ndim; level++) {
        int d = job->by_stride[level];
        job->scratch_strides[d] = (int64_t)runs.total_bytes;
        if (!wp_multiply(runs.total_bytes, (uint64_t)job->box.shape[d], &runs.total_bytes)) {
            runs.total_bytes = INT64_MAX;
        }
    }
    return runs;
}

static wp_status load_runs(const gather *job, const run_layout *runs, int level, int64_t offset,
                           uint8_t *to, wp_error *error) {
    if (level < runs->joined) {
        return wp_region_read(&job->array->region, (uint64_t)offset, to, runs->run_bytes, error);
    }
    int d = job->by_stride[level];
    for (int64_t i = 0; i < job->box.shape[d]; i++) {
        WP_TRY(load_runs(job, runs, level - 1, offset + i * job->stored_strides[d],
                         to + i * job->scratch_strides[d], error));
    }
    return WP_OK;
}

static wp_status read_box(gather *job, int64_t offset, uint8_t *target, wp_error *error) {
    run_layout runs = pack(job);
    int level = job->box.ndim - 1;
    if (runs.total_bytes <= SCRATCH_BYTES) {
        WP_TRY(load_runs(job, &runs, level, offset, job->scratch, error));
        wp_box_copy(&job->box, job->array->element.size_bytes, (char *)target, job->target_strides,
                    (const char *)job->scratch, job->scratch_strides);
        return WP_OK;
    }
    while (level > 0 && job->box.shape[job->by_stride[level]] == 1) {
        level--;
    }
    int d = job->by_stride[level];
    int64_t count = job->box.shape[d];
    int64_t half = count / 2;
    job->box.shape[d] = half;
    WP_TRY(read_box(job, offset, target, error));
    job->box.shape[d] = count - half;
    WP_TRY(read_box(job, offset + half * job->stored_strides[d],
                    target + half * job->target_strides[d], error));
    job->box.shape[d] = count;
    return WP_OK;
}

static wp_status read_boxes(gather *job, uint64_t offset, uint8_t *target, uint64_t size,
                            wp_error *error) {
    uint64_t element_bytes = job->array->element.size_bytes;
    for (uint64_t done = 0; done < size;) {
        uint64_t count = wp_box_part(&job->whole, (offset + done) / element_bytes,
                                     (size - done) / element_bytes, &job->box);
        WP_TRY(read_box(job, wp_box_offset(&job->whole, &job->box, job->stored_strides),
                        target + done, error));
        done += count * element_bytes;
    }
    return WP_OK;
}

static bool is_contiguous(const gather *job) {
    return job->whole.ndim == 0 ||
           (job->whole.ndim == 1 && job->stored_strides[0] == job->array->element.size_bytes);
}

static wp_status read_elements(const wp_strided *array, wp_strided_cache *cache, uint64_t offset,
                               uint8_t *target, size_t size, wp_error *error) {
    gather job = {0};
    simplify(array, &job);
    if (is_contiguous(&job)) {
        WP_TRY(wp_region_read(&array->region, offset, target, size, error));
    } else {
        if (!cache->scratch) {
            cache->scratch = malloc(SCRATCH_BYTES);
        }
        job.scratch = cache->scratch;
        WP_TRY(job.scratch ? read_boxes(&job, offset, target, size, error)
                           : WP_OUT_OF_MEMORY(error));
    }
    wp_swap_bytes(target, size, array->element.swap_bytes);
    if (array->conjugate || array->negate) {
        apply_signs(array, target, size / array->element.size_bytes);
    }
    return WP_OK;
}

static wp_status read_through_cache(const wp_strided *array, wp_strided_cache *cache,
                                    uint64_t offset, uint8_t *target, size_t size,
                                    wp_error *error) {
    uint64_t stretch = wp_round_down(CACHE_BYTES, array->element.size_bytes);
    size_t needed = wp_min(stretch, array->size_bytes);
    if (needed > cache->capacity) {
        free(cache->data);
        cache->array = NULL;
        cache->data = malloc(needed);
        cache->capacity = cache->data ? needed : 0;
    }
    if (!cache->data) {
        return WP_OUT_OF_MEMORY(error);
    }
    for (uint64_t at = offset; at < offset + size;) {
        uint64_t start = wp_round_down(at, stretch);
        uint64_t end = wp_min(start + stretch, array->size_bytes);
        if (cache->array != array || cache->offset != start) {
            cache->array = NULL;
            WP_TRY(read_elements(array, cache, start, cache->data, end - start, error));
            cache->array = array;
            cache->offset = start;
        }
        end = wp_min(end, offset + size);
        memcpy(target + (at - offset), cache->data + (at - start), end - at);
        at = end;
    }
    return WP_OK;
}

wp_status wp_strided_read(const wp_strided *array, wp_strided_cache *cache, uint64_t offset,
                          void *target, size_t size, wp_error *error) {
    gather job;
    simplify(array, &job);
    /* Callers see an opaque array as bytes, and may cut through its elements. */
    bool whole = offset % array->element.size_bytes == 0 && size % array->element.size_bytes == 0;
    if (whole && (is_contiguous(&job) || size >= wp_min(CACHE_BYTES, array->size_bytes))) {
        return read_elements(array, cache, offset, target, size, error);
    }
    return read_through_cache(array, cache, offset, target, size, error);
}

void wp_strided_cache_free(wp_strided_cache *cache) {
    free(cache->data);
    free(cache->scratch);
    *cache = (wp_strided_cache){0};
}
