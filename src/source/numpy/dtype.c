#include "source/numpy/numpy.h"

#include "base/checked.h"

#include <stdlib.h>
#include <string.h>

static const char *const descriptors[WP_OPAQUE + 1] = {
    [WP_BOOL] = "|b1",      [WP_UINT8] = "|u1",      [WP_INT8] = "|i1",    [WP_UINT16] = "<u2",
    [WP_INT16] = "<i2",     [WP_UINT32] = "<u4",     [WP_INT32] = "<i4",   [WP_UINT64] = "<u8",
    [WP_INT64] = "<i8",     [WP_FLOAT16] = "<f2",    [WP_FLOAT32] = "<f4", [WP_FLOAT64] = "<f8",
    [WP_COMPLEX64] = "<c8", [WP_COMPLEX128] = "<c16"};

const char *wp_npy_descriptor(wp_dtype dtype) {
    return descriptors[dtype];
}

static wp_dtype known_dtype(char order, const char *code) {
    for (wp_dtype dtype = WP_BOOL; dtype < WP_OPAQUE; dtype++) {
        if (descriptors[dtype] && strcmp(code, descriptors[dtype] + 1) == 0) {
            return dtype;
        }
    }
    /* "f1" is the code of ml_dtypes, and "b2" MXNet's. */
    if (strcmp(code, "f1") == 0 || strcmp(code, "b2") == 0) {
        return *code == 'f' ? WP_FLOAT8_E5M2 : WP_BFLOAT16;
    }
    /* NumPy saves the bfloat16 of ml_dtypes as raw bytes, which otherwise have no byte order. */
    return order == '<' && strcmp(code, "V2") == 0 ? WP_BFLOAT16 : 0;
}

/* Nothing, or a unit of time such as "[25ms]". */
static bool is_unit(const char *text) {
    return !*text || (*text == '[' &&
                      strcmp(text + 1 + strspn(text + 1, "0123456789YMWDhmsunpfa"), "]") == 0);
}

bool wp_npy_dtype_parse(const char *descr, wp_element *element) {
    char order = descr[0];
    const char *code = order && strchr("<>|=", order) ? descr + 1 : descr;
    wp_dtype dtype = known_dtype(order, code);
    if (dtype) {
        *element = wp_element_of(dtype, order == '>');
        return true;
    }
    char kind = code[0];
    if (!kind || !strchr("SUVMmfc", kind) || code[1] < '1' || code[1] > '9' ||
        strlen(code) >= sizeof element->opaque_type) {
        return false;
    }
    char *end = NULL;
    uint64_t size = wp_min(strtoull(code + 1, &end, 10), UINT32_MAX) * (kind == 'U' ? 4 : 1);
    if (size > WP_MAX_ELEMENT_BYTES || (kind == 'M' || kind == 'm' ? !is_unit(end) : *end != 0) ||
        (kind == 'c' && size % 2)) {
        return false;
    }
    *element = (wp_element){.dtype = WP_OPAQUE, .size_bytes = (uint32_t)size};
    if (order == '>' && kind != 'S' && kind != 'V') {
        element->swap_bytes = kind == 'U' ? 4 : (uint32_t)(kind == 'c' ? size / 2 : size);
    }
    memcpy(element->opaque_type, code, strlen(code));
    return true;
}
