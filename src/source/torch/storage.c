#include "source/torch/torch.h"

#include "base/error.h"

#include <string.h>

#define LEGACY_MAGIC "0x1950a86a20f9469cfc6c"
#define LEGACY_VERSION 1001

/* A persistent id that names a storage. */
typedef struct claim {
    wp_torch_storage *storage; /* its region has only a size so far */
    const char *key;
    uint64_t count;
    const wp_value *view; /* in old files: (key, offset, count) of the part that is meant */
} claim;

static wp_status read_type(const wp_pickle *pickle, const char *name, wp_torch_storage *storage,
                           wp_error *error) {
    static const struct {
        const char *name;
        wp_dtype dtype;
        const char *quantized;
    } types[] = {
        {"FloatStorage", WP_FLOAT32, NULL},
        {"DoubleStorage", WP_FLOAT64, NULL},
        {"HalfStorage", WP_FLOAT16, NULL},
        {"BFloat16Storage", WP_BFLOAT16, NULL},
        {"LongStorage", WP_INT64, NULL},
        {"IntStorage", WP_INT32, NULL},
        {"ShortStorage", WP_INT16, NULL},
        {"CharStorage", WP_INT8, NULL},
        {"ByteStorage", WP_UINT8, NULL},
        {"BoolStorage", WP_BOOL, NULL},
        {"ComplexFloatStorage", WP_COMPLEX64, NULL},
        {"ComplexDoubleStorage", WP_COMPLEX128, NULL},
        {"UntypedStorage", WP_UINT8, NULL},
        {"_UntypedStorage", WP_UINT8, NULL},
        {"QInt8Storage", WP_INT8, "qint8"},
        {"QUInt8Storage", WP_UINT8, "quint8"},
        {"QInt32Storage", WP_INT32, "qint32"},
        {"QUInt4x2Storage", WP_UINT8, "quint4x2"},
        {"QUInt2x4Storage", WP_UINT8, "quint2x4"},
    };
    /* The module varies: torch, torch.cuda, torch.storage. */
    const char *dot = strrchr(name, '.');
    if (!dot) {
        return WP_PICKLE_MALFORMED(pickle, "a storage", error);
    }
    for (size_t i = 0; i < WP_COUNT(types); i++) {
        if (strcmp(dot + 1, types[i].name) == 0) {
            storage->element = wp_element_of(types[i].dtype, false);
            storage->quantized = types[i].quantized;
            return WP_OK;
        }
    }
    storage->element = wp_element_opaque(dot + 1, 1);
    return WP_OK;
}

/* Leaves `out->storage` NULL for the other kind of id, ("module", class, file, source), which the
 * legacy format puts in place of a module's class. That is turned back into the class. */
static wp_status read_claim(wp_pickle *pickle, wp_value *persistent, claim *out, wp_error *error) {
    const wp_value *id = persistent->list.items[0];
    const char *kind = wp_value_text(wp_value_at(id, 0));
    const wp_value *type = wp_value_at(id, 1);
    *out = (claim){.key = wp_value_text(wp_value_at(id, 2)), .view = wp_value_at(id, 5)};
    if (wp_value_is(id, WP_VALUE_TEXT)) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "%s was saved with pickle_protocol=0, which torch cannot load either.",
                       pickle->path);
    }
    if (strcmp(kind, "module") == 0 && wp_value_is(type, WP_VALUE_GLOBAL)) {
        *persistent = *type;
        return WP_OK;
    }
    if (strcmp(kind, "storage") != 0 || !*out->key ||
        !wp_value_size(wp_value_at(id, 4), &out->count)) {
        return WP_PICKLE_MALFORMED(pickle, "a storage", error);
    }
    wp_torch_storage *storage;
    WP_TRY(WP_ALLOCATE(pickle->arena, storage, 1, error));
    WP_TRY(read_type(pickle, wp_value_name(type), storage, error));
    if (!wp_multiply(out->count, storage->element.size_bytes, &storage->region.size)) {
        return WP_PICKLE_MALFORMED(pickle, "a storage", error);
    }
    persistent->meaning = out->storage = storage;
    return WP_OK;
}

/* Points the storage at its bytes. */
static wp_status settle(const wp_pickle *pickle, const claim *wanted, const wp_region *stored,
                        wp_error *error) {
    wp_torch_storage *storage = wanted->storage;
    uint64_t offset = 0;
    uint64_t size = storage->region.size;
    if (wanted->view && wanted->view->kind != WP_VALUE_NONE &&
        !(wp_value_size(wp_value_at(wanted->view, 1), &offset) &&
          wp_value_size(wp_value_at(wanted->view, 2), &size) &&
          wp_multiply(offset, storage->element.size_bytes, &offset) &&
          wp_multiply(size, storage->element.size_bytes, &size))) {
        return WP_PICKLE_MALFORMED(pickle, "a storage", error);
    }
    if (!wp_within(offset, size, stored->size)) {
        return WP_FAIL(
            error, WP_CORRUPT,
            "%s is truncated or damaged: the storage %s is shorter than its pickle says.",
            pickle->path, wanted->key);
    }
    storage->region = wp_region_part(stored, offset, size);
    return WP_OK;
}

static wp_status missing(const wp_pickle *pickle, const char *key, wp_error *error) {
    return WP_FAIL(error, WP_CORRUPT, "%s is damaged: the data of the storage %s is missing.",
                   pickle->path, key);
}

/* ---- Zip ------------------------------------------------------------------------------------- */

/* The member `<folder><name><key>`, where `path` starts with the folder. */
static wp_status find_beside(const wp_zip *zip, wp_buffer *path, size_t folder_bytes,
                             const char *name, const char *key, size_t *member, wp_error *error) {
    wp_buffer_truncate(path, folder_bytes);
    wp_buffer_text(path, name);
    wp_buffer_text(path, key);
    *member = wp_zip_find(zip, wp_buffer_string(path));
    return wp_buffer_check(path, error);
}

static wp_status read_byte_order(wp_zip *zip, size_t member, bool *big_endian, wp_error *error) {
    char text[8] = "";
    wp_region region = wp_zip_region(zip, member);
    WP_TRY(wp_region_read(&region, 0, text, wp_min(region.size, sizeof text - 1), error));
    *big_endian = strcmp(text, "big") == 0;
    if (!*big_endian && strcmp(text, "little") != 0) {
        return WP_FAIL(error, WP_CORRUPT, "%s is damaged: its byte order is not little or big.",
                       region.path);
    }
    return WP_OK;
}

/* Only its member's size tells how large the elements of an unknown type are. */
static void complete_type(const claim *wanted, uint64_t stored_bytes, bool big_endian) {
    wp_torch_storage *storage = wanted->storage;
    storage->big_endian = big_endian;
    if (storage->element.dtype != WP_OPAQUE) {
        storage->element = wp_element_of(storage->element.dtype, big_endian);
    } else if (wanted->count && stored_bytes >= wanted->count) {
        storage->element.size_bytes =
            (uint32_t)wp_min(stored_bytes / wanted->count, WP_MAX_ELEMENT_BYTES);
        storage->region.size = wanted->count * storage->element.size_bytes;
    }
}

wp_status wp_torch_parse_zip(wp_pickle *pickle, wp_zip *zip, size_t member, wp_value **out,
                             wp_error *error) {
    wp_status status;
    wp_byte_cursor cursor = {wp_zip_region(zip, member), .error = error};
    wp_buffer path = {0};
    wp_buffer_text(&path, zip->members[member].name);
    size_t folder_bytes = strlen(zip->members[member].name) - strlen("data.pkl");
    bool big_endian = false;
    WP_CHECK(find_beside(zip, &path, folder_bytes, "constants.pkl", "", &member, error));
    if (member != WP_ABSENT) {
        WP_CHECK(WP_FAIL(error, WP_UNSUPPORTED,
                         "%s is a TorchScript archive, not a checkpoint. Save its weights with "
                         "torch.save(torch.jit.load(path).state_dict(), other_path).",
                         pickle->path));
    }
    WP_CHECK(find_beside(zip, &path, folder_bytes, "byteorder", "", &member, error));
    if (member != WP_ABSENT) {
        WP_CHECK(read_byte_order(zip, member, &big_endian, error));
    }
    WP_CHECK(wp_pickle_parse(pickle, &cursor, out));
    for (size_t i = 0; i < pickle->persistent.count; i++) {
        claim wanted;
        WP_CHECK(read_claim(pickle, pickle->persistent.items[i], &wanted, error));
        if (wanted.storage) {
            WP_CHECK(find_beside(zip, &path, folder_bytes, "data/", wanted.key, &member, error));
            WP_CHECK(member == WP_ABSENT ? missing(pickle, wanted.key, error) : WP_OK);
            wp_region stored = wp_zip_region(zip, member);
            complete_type(&wanted, stored.size, big_endian);
            WP_CHECK(settle(pickle, &wanted, &stored, error));
        }
    }
done:
    wp_buffer_free(&path);
    return status;
}

/* ---- Legacy ---------------------------------------------------------------------------------- */

typedef struct legacy {
    claim *claims;
    wp_region *stored; /* at the index of the first claim to each key */
    size_t count;
    wp_table first_claims;
} legacy;

/* The third pickle describes the machine, but the data is little-endian on all of them. */
static wp_status read_preamble(wp_pickle *pickle, wp_byte_cursor *cursor, wp_error *error) {
    wp_value *value = NULL;
    WP_TRY(wp_pickle_parse(pickle, cursor, &value));
    if (value->kind != WP_VALUE_BIG_INTEGER || strcmp(value->data, LEGACY_MAGIC) != 0) {
        return WP_PICKLE_MALFORMED(pickle, "torch's magic number", error);
    }
    WP_TRY(wp_pickle_parse(pickle, cursor, &value));
    if (value->kind != WP_VALUE_INTEGER || value->integer != LEGACY_VERSION) {
        return WP_PICKLE_MALFORMED(pickle, "torch's format version", error);
    }
    return wp_pickle_parse(pickle, cursor, &value);
}

static wp_status read_claims(wp_pickle *pickle, legacy *file, wp_error *error) {
    WP_TRY(WP_ALLOCATE(pickle->arena, file->claims, pickle->persistent.count, error));
    WP_TRY(WP_ALLOCATE(pickle->arena, file->stored, pickle->persistent.count, error));
    for (size_t i = 0; i < pickle->persistent.count; i++) {
        claim *next = &file->claims[file->count];
        WP_TRY(read_claim(pickle, pickle->persistent.items[i], next, error));
        if (next->storage && next->storage->element.dtype == WP_OPAQUE) {
            return WP_FAIL(error, WP_UNSUPPORTED,
                           "%s holds a storage of the unknown type torch.%s, and torch's legacy "
                           "format does not say where that ends. Save it again with torch.save.",
                           pickle->path, next->storage->element.opaque_type);
        }
        if (next->storage) {
            WP_TRY(wp_table_add(&file->first_claims, next->key, strlen(next->key), file->count++,
                                NULL, error));
        }
    }
    return WP_OK;
}

/* Each storage is a count of elements and their bytes, in the order of the list of keys. */
static wp_status find_storages(wp_pickle *pickle, wp_byte_cursor *cursor, legacy *file,
                               wp_error *error) {
    wp_value *keys = NULL;
    WP_TRY(wp_pickle_parse(pickle, cursor, &keys));
    for (size_t i = 0; i < wp_value_length(keys); i++) {
        const char *key = wp_value_text(wp_value_at(keys, i));
        size_t first = wp_table_get(&file->first_claims, key, strlen(key));
        if (first == WP_ABSENT) {
            return WP_PICKLE_MALFORMED(pickle, "the list of storages", error);
        }
        const wp_torch_storage *storage = file->claims[first].storage;
        uint64_t count = wp_cursor_number(cursor, sizeof count);
        WP_TRY(cursor->status);
        if (count != storage->region.size / storage->element.size_bytes) {
            return WP_FAIL(error, WP_CORRUPT,
                           "%s is damaged: the storage %s is not of the size that its pickle says.",
                           pickle->path, key);
        }
        WP_TRY(wp_cursor_take(cursor, storage->region.size, &file->stored[first]));
    }
    return WP_OK;
}

wp_status wp_torch_parse_legacy(wp_pickle *pickle, const wp_region *region, wp_value **out,
                                wp_error *error) {
    wp_status status;
    wp_byte_cursor cursor = {*region, .error = error};
    legacy file = {0};
    WP_CHECK(read_preamble(pickle, &cursor, error));
    WP_CHECK(wp_pickle_parse(pickle, &cursor, out));
    WP_CHECK(read_claims(pickle, &file, error));
    WP_CHECK(find_storages(pickle, &cursor, &file, error));
    for (size_t i = 0; i < file.count; i++) {
        const char *key = file.claims[i].key;
        const wp_region *stored = &file.stored[wp_table_get(&file.first_claims, key, strlen(key))];
        WP_CHECK(stored->path ? settle(pickle, &file.claims[i], stored, error)
                              : missing(pickle, key, error));
    }
done:
    wp_table_free(&file.first_claims);
    return status;
}
