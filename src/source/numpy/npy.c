/* NumPy's files. An .npy is a magic string, a version, a header that is a Python literal, and the
 * data. An .npz is a zip of them. */
#include "base/bytes.h"
#include "base/checked.h"
#include "base/error.h"
#include "format/tree.h"
#include "source/common/sniff.h"
#include "source/common/view.h"
#include "source/numpy/numpy.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAGIC "\x93NUMPY"
#define SUFFIX ".npy"
#define MAX_HEADER_BYTES WP_MIB

/* The header ends with a NUL, and `*at` moves through it. */
static bool accept(const char **at, const char *token) {
    *at += strspn(*at, " \t\r\n");
    size_t size = strlen(token);
    bool found = strncmp(*at, token, size) == 0;
    *at += found ? size : 0;
    return found;
}

static bool read_string(const char **at, char *string, size_t capacity) {
    /* Python 2 marks text with a "u". */
    accept(at, "u");
    if (!accept(at, "'") && !accept(at, "\"")) {
        return false;
    }
    const char *end = strchr(*at, (*at)[-1]);
    if (!end || (size_t)(end - *at) >= capacity) {
        return false;
    }
    (void)snprintf(string, capacity, "%.*s", (int)(end - *at), *at);
    *at = end + 1;
    return true;
}

static bool read_shape(const char **at, wp_view *view) {
    view->ndim = 0;
    if (!accept(at, "(")) {
        return false;
    }
    while (!accept(at, ")")) {
        size_t digits = strspn(*at, "0123456789");
        if (digits == 0 || digits > 18 || view->ndim == WP_MAX_DIMS) {
            return false;
        }
        view->shape[view->ndim++] = strtoll(*at, NULL, 10);
        *at += digits;
        accept(at, "L");
        if (!accept(at, ",")) {
            return accept(at, ")");
        }
    }
    return true;
}

/* `label` names the file and, in an npz, the member. */
static wp_status malformed(const char *label, wp_error *error) {
    return WP_FAIL(error, WP_CORRUPT, "%s is damaged: its NumPy header is malformed.", label);
}

static wp_status read_descr(const char **at, const char *label, wp_view *view, wp_error *error) {
    char descr[64];
    if (accept(at, "[")) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "%s is a record array, which is not a tensor. Save each field as an array "
                       "of its own.",
                       label);
    }
    if (!read_string(at, descr, sizeof descr)) {
        return malformed(label, error);
    }
    if (strchr(descr, 'O')) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "%s is an object array: a pickle of Python values, not a tensor. Save the "
                       "numeric arrays in it with numpy.savez.",
                       label);
    }
    if (wp_npy_dtype_parse(descr, &view->element)) {
        return WP_OK;
    }
    const char *code = descr + strspn(descr, "<>|=");
    if (*code && strchr("SUV", *code)) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "%s has the dtype \"%s\", which is empty or past the limit of 1 MiB for an "
                       "element.",
                       label, descr);
    }
    view->element = wp_element_opaque(code, 0);
    return WP_OK;
}

static wp_status parse_header(const char *header, const char *label, wp_view *view,
                              wp_error *error) {
    bool has_shape = false;
    bool has_order = false;
    bool fortran_order = false;
    bool valid = accept(&header, "{");
    while (valid && !accept(&header, "}")) {
        char key[16];
        valid = read_string(&header, key, sizeof key) && accept(&header, ":");
        if (valid && strcmp(key, "descr") == 0) {
            WP_TRY(read_descr(&header, label, view, error));
        } else if (valid && strcmp(key, "shape") == 0) {
            valid = has_shape = read_shape(&header, view);
        } else if (valid && strcmp(key, "fortran_order") == 0) {
            fortran_order = accept(&header, "True");
            valid = has_order = fortran_order || accept(&header, "False");
        } else {
            valid = false;
        }
        accept(&header, ",");
    }
    if (!valid || !has_shape || !has_order || !view->element.dtype) {
        return malformed(label, error);
    }
    wp_view_pack(view, fortran_order);
    return WP_OK;
}

static wp_status peek(const wp_region *region, const char *label, uint64_t offset, void *target,
                      size_t size, wp_error *error) {
    if (!wp_within(offset, size, region->size)) {
        return WP_FAIL(error, WP_CORRUPT, "%s is truncated: it ends within its NumPy header.",
                       label);
    }
    return wp_region_read(region, offset, target, size, error);
}

/* `view->region` starts as all of `region`, and may differ from it in checking what is read. */
static wp_status read_header(const wp_region *region, const char *label, wp_view *view,
                             wp_error *error) {
    uint8_t start[12];
    WP_TRY(peek(region, label, 0, start, sizeof start, error));
    if (memcmp(start, MAGIC, strlen(MAGIC)) != 0) {
        return malformed(label, error);
    }
    wp_bytes bytes = {.at = start + strlen(MAGIC), .left = sizeof start - strlen(MAGIC)};
    uint64_t version = wp_bytes_little(&bytes, 2);
    uint64_t size = wp_bytes_little(&bytes, version == 1 ? 2 : 4);
    uint64_t offset = sizeof start - bytes.left;
    if (version < 1 || version > 3) {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s has version %d.%d of NumPy's format, not 1 to 3.",
                       label, start[6], start[7]);
    }
    if (size > MAX_HEADER_BYTES) {
        return WP_FAIL(error, WP_UNSUPPORTED, "%s has a NumPy header past the limit of 1 MiB.",
                       label);
    }
    char *header = calloc(size + 1, 1);
    wp_status status;
    WP_CHECK(header ? peek(region, label, offset, header, size, error) : WP_OUT_OF_MEMORY(error));
    WP_CHECK(parse_header(header, label, view, error));
    view->region = wp_region_part(&view->region, offset + size, region->size - offset - size);
    if (view->element.size_bytes == 0) {
        wp_view_make_opaque(view, view->element.opaque_type);
    }
done:
    free(header);
    return status;
}

/* Checking a member's CRC would read all of its data, so the header is read `unchecked`. */
static wp_status read_array(wp_foreign *source, const wp_region *region, const wp_region *unchecked,
                            const char *label, wp_node **out, wp_error *error) {
    wp_view view = {.tag = "numpy", .region = *region};
    uint64_t size_bytes = 0;
    WP_TRY(read_header(unchecked, label, &view, error));
    if (wp_view_size(&view, &size_bytes) && size_bytes > view.region.size) {
        return WP_FAIL(error, WP_CORRUPT,
                       "%s is truncated: it has %" PRIu64 " of the %" PRIu64 " bytes of its array.",
                       label, view.region.size, size_bytes);
    }
    return wp_view_add(source, &view, out, error);
}

static wp_status read_npy(wp_foreign *source, const char *path, wp_error *error) {
    WP_TRY(wp_foreign_open_file(source, path, error));
    return read_array(source, &source->file, &source->file, path, wp_foreign_new_tree(source),
                      error);
}

/* A folder that a Mac zipped holds a shadow of each file under __MACOSX. */
static bool is_array(const wp_zip *zip, size_t member) {
    const char *name = zip->members[member].name;
    return wp_sniff_ends_with(name, SUFFIX) &&
           strncmp(name, "__MACOSX/", strlen("__MACOSX/")) != 0 && wp_zip_find(zip, name) == member;
}

static wp_status add_member(wp_foreign *source, size_t member, wp_error *error) {
    const char *name = source->zip->members[member].name;
    char label[sizeof error->message];
    (void)snprintf(label, sizeof label, "%.3000s: the member %.200s", source->file.path, name);
    wp_region region = wp_zip_region(source->zip, member);
    wp_region unchecked = wp_zip_unchecked_region(source->zip, member);
    wp_node *node = NULL;
    wp_status status = read_array(source, &region, &unchecked, label, &node, error);
    wp_node *key = wp_node_new_data(WP_TEXT, name, strlen(name) - strlen(SUFFIX));
    return wp_node_add(source->base.tree, key, node, status, error);
}

static wp_status read_npz(wp_foreign *source, const char *path, wp_error *error) {
    WP_TRY(wp_foreign_unzip(source, path, error));
    for (size_t i = 0; i < source->zip->count; i++) {
        /* The two copies of every name are compared, so that damage hides no array. */
        WP_TRY(is_array(source->zip, i) ? add_member(source, i, error)
                                        : wp_zip_locate(source->zip, i, error));
    }
    return WP_OK;
}

static bool is_npz(const wp_zip *zip) {
    for (size_t i = 0; i < zip->count; i++) {
        if (wp_sniff_ends_with(zip->members[i].name, SUFFIX)) {
            return true;
        }
    }
    return !zip->count;
}

const wp_file_format wp_npy_format = {"npy",
                                      "NumPy",
                                      .endings = {".npy"},
                                      .magics = {{WP_MAGIC(MAGIC)}},
                                      .read = read_npy,
                                      .unpickle = wp_convert_numpy};
const wp_file_format wp_npz_format = {"npz", .abilities = WP_HAS_CHECKSUMS, .endings = {".npz"},
                                      .recognise_zip = is_npz, .read = read_npz};
