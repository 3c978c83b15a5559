/* How far apart two tensors are, in bounded memory. */
#include "common/compare.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

struct side {
    wp_dtype dtype;
    size_t width;
    char *piece;
    const char *data; /* the batch's bytes */
    cli_batch batch;
};

/* A double would round away the difference between two large integers. */
static long double real_part(const struct side *side, size_t i) {
    if (side->dtype == WP_INT64 || side->dtype == WP_UINT64) {
        uint64_t bits = 0;
        memcpy(&bits, side->data + i * sizeof bits, sizeof bits);
        return side->dtype == WP_INT64 ? (long double)(int64_t)bits : (long double)bits;
    }
    return side->batch.parts[side->batch.is_complex ? 2 * i : i];
}

/* Equal infinities are no distance apart. */
static long double gap(long double a, long double b) {
    return a == b ? 0 : fabsl(a - b);
}

static void measure_element(const struct side *a, const struct side *b, size_t i,
                            cli_distance *out) {
    long double left = real_part(a, i);
    long double right = real_part(b, i);
    double absolute = (double)gap(left, right);
    double scale = (double)(fabsl(left) > fabsl(right) ? fabsl(left) : fabsl(right));
    if (a->batch.is_complex) {
        double left_imaginary = a->batch.parts[2 * i + 1];
        double right_imaginary = b->batch.parts[2 * i + 1];
        absolute = hypot(absolute, (double)gap(left_imaginary, right_imaginary));
        scale = fmax(hypot((double)left, left_imaginary), hypot((double)right, right_imaginary));
    }
    /* Across dtypes bits mean nothing, so the numbers decide. */
    if (a->dtype != b->dtype && (absolute == 0 || (isnan(left) && isnan(right)))) {
        return;
    }
    out->differing_count++;
    if (isnan(absolute)) {
        out->nan_count++;
    } else if (absolute > 0) {
        double relative = isinf(absolute) ? absolute : absolute / scale;
        out->max_absolute = absolute > out->max_absolute ? absolute : out->max_absolute;
        out->max_relative = relative > out->max_relative ? relative : out->max_relative;
    }
}

static wp_status measure_batch(struct side *a, struct side *b, size_t count, cli_distance *out,
                               wp_error *error) {
    bool alike = a->dtype == b->dtype;
    if (alike && memcmp(a->data, b->data, count * a->width) == 0) {
        return WP_OK;
    }
    if (!out->numeric) {
        for (size_t i = 0; i < count; i++) {
            out->differing_count += a->data[i] != b->data[i];
        }
        return WP_OK;
    }
    wp_status status = cli_batch_fill(&a->batch, a->dtype, a->data, count, error);
    if (status == WP_OK) {
        status = cli_batch_fill(&b->batch, b->dtype, b->data, count, error);
    }
    for (size_t i = 0; i < count && status == WP_OK; i++) {
        if (!alike || memcmp(a->data + i * a->width, b->data + i * b->width, a->width) != 0) {
            measure_element(a, b, i, out);
        }
    }
    return status;
}

wp_status cli_distance_measure(wp_reader *const readers[2], const cli_leaf *const leaves[2],
                               cli_meter *meter, cli_distance *out, wp_error *error) {
    const wp_entry *first = leaves[0]->entry;
    bool numeric = first->dtype != WP_OPAQUE;
    *out = (cli_distance){.numeric = numeric,
                          .count = numeric ? cli_element_count(first) : first->size_bytes};
    struct side *sides = cli_allocate(2, sizeof *sides);
    for (size_t s = 0; s < 2; s++) {
        sides[s].dtype = leaves[s]->entry->dtype;
        sides[s].width = numeric ? wp_dtype_bytes(sides[s].dtype) : 1;
        sides[s].batch.is_complex =
            cli_is_complex(first->dtype) || cli_is_complex(leaves[1]->entry->dtype);
    }
    size_t widest = sides[0].width > sides[1].width ? sides[0].width : sides[1].width;
    size_t stride = out->count < CLI_PIECE_BYTES / widest ? out->count : CLI_PIECE_BYTES / widest;
    sides[0].piece = cli_resize(NULL, stride, widest);
    sides[1].piece = cli_resize(NULL, stride, widest);

    wp_status status = WP_OK;
    for (uint64_t at = 0; at < out->count && status == WP_OK; at += stride) {
        size_t count = out->count - at < stride ? out->count - at : stride;
        for (size_t s = 0; s < 2 && status == WP_OK; s++) {
            status = cli_read_piece(readers[s], leaves[s]->index, at * sides[s].width,
                                    sides[s].piece, count * sides[s].width, meter, error);
        }
        for (size_t i = 0; i < count && status == WP_OK; i += CLI_BATCH) {
            sides[0].data = sides[0].piece + i * sides[0].width;
            sides[1].data = sides[1].piece + i * sides[1].width;
            status = measure_batch(&sides[0], &sides[1],
                                   count - i < CLI_BATCH ? count - i : CLI_BATCH, out, error);
        }
    }
    free(sides[0].piece);
    free(sides[1].piece);
    free(sides);
    return status;
}
