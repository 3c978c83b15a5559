#include "format/safetensors.h"

#include "base/checked.h"

#include <string.h>

static const struct {
    const char *name;
    const char *safetensors; /* NULL where that format has no such type */
    size_t bytes;
} dtypes[] = {
    [WP_BOOL] = {"bool", "BOOL", 1},
    [WP_UINT8] = {"uint8", "U8", 1},
    [WP_INT8] = {"int8", "I8", 1},
    [WP_UINT16] = {"uint16", "U16", 2},
    [WP_INT16] = {"int16", "I16", 2},
    [WP_UINT32] = {"uint32", "U32", 4},
    [WP_INT32] = {"int32", "I32", 4},
    [WP_UINT64] = {"uint64", "U64", 8},
    [WP_INT64] = {"int64", "I64", 8},
    [WP_FLOAT16] = {"float16", "F16", 2},
    [WP_BFLOAT16] = {"bfloat16", "BF16", 2},
    [WP_FLOAT32] = {"float32", "F32", 4},
    [WP_FLOAT64] = {"float64", "F64", 8},
    [WP_COMPLEX32] = {"complex32", NULL, 4},
    [WP_COMPLEX64] = {"complex64", "C64", 8},
    [WP_COMPLEX128] = {"complex128", NULL, 16},
    [WP_FLOAT8_E4M3FN] = {"float8_e4m3fn", "F8_E4M3", 1},
    [WP_FLOAT8_E5M2] = {"float8_e5m2", "F8_E5M2", 1},
    [WP_FLOAT8_E4M3FNUZ] = {"float8_e4m3fnuz", "F8_E4M3FNUZ", 1},
    [WP_FLOAT8_E5M2FNUZ] = {"float8_e5m2fnuz", "F8_E5M2FNUZ", 1},
    [WP_FLOAT8_E8M0FNU] = {"float8_e8m0fnu", "F8_E8M0", 1},
    [WP_FLOAT8_E4M3] = {"float8_e4m3", NULL, 1},
    [WP_FLOAT8_E3M4] = {"float8_e3m4", NULL, 1},
    [WP_FLOAT8_E4M3B11FNUZ] = {"float8_e4m3b11fnuz", NULL, 1},
    [WP_OPAQUE] = {"opaque", NULL, 1},
};

static size_t row(wp_dtype dtype) {
    return (size_t)dtype < WP_COUNT(dtypes) ? (size_t)dtype : 0;
}

const char *wp_dtype_name(wp_dtype dtype) {
    return dtypes[row(dtype)].name;
}

size_t wp_dtype_bytes(wp_dtype dtype) {
    return dtypes[row(dtype)].bytes;
}

const char *wp_safetensors_dtype_name(wp_dtype dtype) {
    return dtypes[row(dtype)].safetensors;
}

wp_dtype wp_dtype_from_name(const char *name) {
    for (size_t i = WP_BOOL; name && i < WP_OPAQUE; i++) {
        if (strcmp(dtypes[i].name, name) == 0) {
            return (wp_dtype)i;
        }
    }
    return 0;
}

wp_dtype wp_safetensors_dtype_from_name(const char *name) {
    for (size_t i = WP_BOOL; name && i < WP_OPAQUE; i++) {
        if (dtypes[i].safetensors && strcmp(dtypes[i].safetensors, name) == 0) {
            return (wp_dtype)i;
        }
    }
    return 0;
}
