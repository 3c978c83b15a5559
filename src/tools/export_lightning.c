/* Writes the file that load_from_checkpoint opens, as torch.save would: a zip with one pickle, and
 * a member for each tensor. */
#include "base/checked.h"
#include "base/error.h"
#include "checkpoint/catalog.h"
#include "format/tensor.h"
#include "tools/recipe.h"
#include "tools/replace.h"
#include "tools/zip_writer.h"

#include <stdio.h>
#include <string.h>

enum { STORAGE_ALIGNMENT = 64 };

/* The opcodes of pickle's protocol 2, which is all that torch.load takes with weights_only. */
#define START "\x80\x02"
#define STOP "."
#define MARK "("
#define TUPLE "t"
#define TUPLE_OF_ONE "\x85"
#define EMPTY_TUPLE ")"
#define EMPTY_LIST "]"
#define EMPTY_DICT "}"
#define APPEND "a"
#define SET_ITEM "s"
#define CALL "R"
#define SET_STATE "b"
#define STORAGE "Q"
#define NONE "N"
#define TRUE "\x88"
#define FALSE "\x89"
#define GLOBAL(module, name) "c" module "\n" name "\n"
#define ORDERED_DICT GLOBAL("collections", "OrderedDict") EMPTY_TUPLE CALL

typedef struct pickler {
    wp_exporting *job;
    wp_buffer out;
    size_t *entries; /* those that the pickle refers to, each once */
    size_t count;
    bool *is_listed;
} pickler;

static void emit(pickler *to, const char *opcodes) {
    wp_buffer_text(&to->out, opcodes);
}

static void emit_integer(pickler *to, int64_t value) {
    emit(to, "\x8a\x08");
    wp_buffer_add(&to->out, &value, sizeof value);
}

static void emit_text(pickler *to, const char *text, size_t size) {
    emit(to, "X");
    wp_buffer_add(&to->out, &size, sizeof(uint32_t));
    wp_buffer_add(&to->out, text, size);
}

static void emit_word(pickler *to, const char *word) {
    emit_text(to, word, strlen(word));
}

static void emit_real(pickler *to, double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    bits = __builtin_bswap64(bits);
    emit(to, "G");
    wp_buffer_add(&to->out, &bits, sizeof bits);
}

/* This protocol has bytes only as text in Latin-1. */
static wp_status emit_bytes(pickler *to, const wp_node *node, wp_error *error) {
    wp_buffer bytes = {0};
    wp_buffer text = {0};
    wp_status status;
    WP_CHECK(wp_export_read_bytes(to->job, node, &bytes, error));
    for (size_t i = 0; i < bytes.size; i++) {
        unsigned byte = (uint8_t)bytes.data[i];
        uint8_t pair[] = {(uint8_t)(0xc0U | byte >> 6U), (uint8_t)(0x80U | (byte & 0x3fU))};
        byte < 0x80 ? wp_buffer_add(&text, &bytes.data[i], 1) : wp_buffer_add(&text, pair, 2);
    }
    WP_CHECK(wp_buffer_check(&text, error));
    emit(to, GLOBAL("_codecs", "encode") MARK);
    emit_text(to, wp_buffer_string(&text), text.size);
    emit_word(to, "latin1");
    emit(to, TUPLE CALL);
done:
    wp_buffer_free(&bytes);
    wp_buffer_free(&text);
    return status;
}

static wp_status refuse(const pickler *to, const wp_node *node, const char *type, wp_error *error) {
    char name[512];
    const char *path = wp_reader_path(to->job->reader);
    wp_node_path(node, name, sizeof name);
    return WP_FAIL(error, WP_UNSUPPORTED,
                   "Nothing was exported: %s is of the type %s, which Waypost cannot write for "
                   "Lightning. Build the module in Python, and fill it with "
                   "waypost.load_into(module, \"%s\", subtree=\"model\").",
                   name, type, path);
}

static wp_status emit_tensor(pickler *to, const wp_node *node, wp_error *error) {
    const wp_entry *entry = wp_reader_entry(to->job->reader, wp_node_entry(node));
    if (strcmp(entry->dtype_name, "bytes") == 0) {
        return emit_bytes(to, node, error);
    }
    WP_TRY(entry->dtype == WP_OPAQUE ? refuse(to, node, entry->dtype_name, error) : WP_OK);
    if (!to->is_listed[entry->stored_as]) {
        to->is_listed[entry->stored_as] = true;
        to->entries[to->count++] = entry->stored_as;
        to->job->progress.total_bytes += entry->size_bytes;
    }
    char key[24];
    (void)snprintf(key, sizeof key, "%zu", entry->stored_as);
    emit(to, GLOBAL("torch._utils", "_rebuild_tensor_v3") MARK MARK);
    emit_word(to, "storage");
    emit(to, GLOBAL("torch.storage", "UntypedStorage"));
    emit_word(to, key);
    emit_word(to, "cpu");
    emit_integer(to, (int64_t)entry->size_bytes);
    emit(to, TUPLE STORAGE);
    emit_integer(to, 0);
    int64_t strides[WP_MAX_DIMS];
    wp_strides_dense(entry->ndim, entry->shape, NULL, 1, strides);
    for (int list = 0; list < 2; list++) {
        emit(to, MARK);
        for (int d = 0; d < entry->ndim; d++) {
            emit_integer(to, list ? strides[d] : entry->shape[d]);
        }
        emit(to, TUPLE);
    }
    wp_buffer_printf(&to->out, FALSE ORDERED_DICT GLOBAL("torch", "%s") TUPLE CALL,
                     entry->dtype_name);
    return WP_OK;
}

static wp_status emit_node(pickler *to, const wp_node *node, wp_error *error);

static wp_status emit_items(pickler *to, const wp_node *node, const char *after, wp_error *error) {
    for (size_t i = 0; i < wp_node_count(node); i++) {
        WP_TRY(wp_node_key(node, i) ? emit_node(to, wp_node_key(node, i), error) : WP_OK);
        WP_TRY(emit_node(to, wp_node_child(node, i), error));
        emit(to, after);
    }
    return WP_OK;
}

static wp_status emit_untagged(pickler *to, const wp_node *node, wp_error *error) {
    size_t size = 0;
    const char *data = wp_node_data(node, &size);
    wp_kind kind = wp_node_kind(node);
    switch (kind) {
    case WP_NONE:
    case WP_FLAG:
        emit(to, kind == WP_NONE ? NONE : wp_node_flag(node) ? TRUE : FALSE);
        return WP_OK;
    case WP_INTEGER:
        emit_integer(to, wp_node_integer(node));
        return WP_OK;
    case WP_REAL:
        emit_real(to, wp_node_real(node));
        return WP_OK;
    case WP_TEXT:
        emit_text(to, data, size);
        return WP_OK;
    case WP_BYTES:
        return emit_bytes(to, node, error);
    case WP_TENSOR:
        return emit_tensor(to, node, error);
    case WP_LIST:
    case WP_DICT:
        emit(to, kind == WP_LIST ? EMPTY_LIST : EMPTY_DICT);
        return emit_items(to, node, kind == WP_LIST ? APPEND : SET_ITEM, error);
    case WP_TUPLE:
    case WP_SET:
        emit(to, kind == WP_SET ? GLOBAL("builtins", "set") MARK : MARK);
        WP_TRY(emit_items(to, node, "", error));
        emit(to, kind == WP_SET ? TUPLE TUPLE_OF_ONE CALL : TUPLE);
        return WP_OK;
    default:
        return refuse(to, node, "int, past 64 bits", error);
    }
}

/* `names` is NULL, or has the keys that a wrapper inside the module changes. */
static wp_status emit_ordered(pickler *to, const wp_node *node, const wp_node *names,
                              wp_error *error) {
    const wp_node *detail = wp_node_detail(node);
    const wp_node *versions = detail ? wp_node_find(detail, "_metadata") : NULL;
    WP_TRY(wp_node_kind(node) == WP_DICT ? WP_OK : wp_recipe_malformed(to->job, error));
    emit(to, ORDERED_DICT);
    for (size_t i = 0; i < wp_node_count(node); i++) {
        const wp_node *key = wp_node_key(node, i);
        const char *text = wp_node_data(key, NULL);
        const wp_node *other = names && text && *text ? wp_node_find(names, text) : NULL;
        WP_TRY(emit_node(to, other ? other : key, error));
        WP_TRY(emit_node(to, wp_node_child(node, i), error));
        emit(to, SET_ITEM);
    }
    if (versions) {
        emit(to, EMPTY_DICT);
        emit_word(to, "_metadata");
        WP_TRY(emit_ordered(to, versions, names, error));
        emit(to, SET_ITEM SET_STATE);
    }
    return WP_OK;
}

static wp_status emit_node(pickler *to, const wp_node *node, wp_error *error) {
    /* Types that are made from their plain value. */
    static const char *const makers[][2] = {{"Counter", GLOBAL("collections", "Counter")},
                                            {"bytearray", GLOBAL("builtins", "bytearray")},
                                            {"frozenset", GLOBAL("builtins", "frozenset")},
                                            {"path", GLOBAL("pathlib", "PosixPath")},
                                            {"torch.Size", GLOBAL("torch", "Size")},
                                            {"torch.device", GLOBAL("torch", "device")}};
    const char *tag = wp_node_tag(node);
    if (!tag || strcmp(tag, "torch") == 0) {
        return emit_untagged(to, node, error);
    }
    if (strcmp(tag, "OrderedDict") == 0) {
        return emit_ordered(to, node, NULL, error);
    }
    for (size_t i = 0; i < WP_COUNT(makers); i++) {
        if (strcmp(tag, makers[i][0]) == 0) {
            emit(to, makers[i][1]);
            WP_TRY(emit_untagged(to, node, error));
            emit(to, TUPLE_OF_ONE CALL);
            return WP_OK;
        }
    }
    return refuse(to, node, tag, error);
}

/* A pickle that Python made, less its first and last opcode, leaves its value on the stack. A dict
 * stands for a dict of such values. */
static wp_status emit_pickled(pickler *to, const wp_node *node, wp_error *error) {
    if (wp_node_kind(node) == WP_DICT) {
        emit(to, EMPTY_DICT);
        for (size_t i = 0; i < wp_node_count(node); i++) {
            WP_TRY(emit_node(to, wp_node_key(node, i), error));
            WP_TRY(emit_pickled(to, wp_node_child(node, i), error));
            emit(to, SET_ITEM);
        }
        return WP_OK;
    }
    return wp_export_read_bytes(to->job, node, &to->out, error);
}

static bool is_omitted(const wp_node *recipe, const wp_node *key) {
    const wp_node *omitted = wp_node_find(recipe, "omit");
    for (size_t i = 0; omitted && i < wp_node_count(omitted); i++) {
        if (wp_node_equal(wp_node_child(omitted, i), key)) {
            return true;
        }
    }
    return false;
}

static wp_status emit_checkpoint(pickler *to, wp_error *error) {
    const wp_node *recipe = to->job->recipe;
    const wp_node *tree = wp_reader_tree(to->job->reader);
    const wp_node *module = wp_node_find(tree, wp_recipe_text(recipe, "entry"));
    const wp_node *rest = wp_node_find(tree, wp_recipe_text(recipe, "rest"));
    const wp_node *pickled = wp_node_find(recipe, "pickled");
    if (!module || !rest || !pickled || wp_node_kind(rest) != WP_DICT) {
        return wp_recipe_malformed(to->job, error);
    }
    emit(to, START);
    WP_TRY(emit_pickled(to, pickled, error));
    for (size_t i = 0; i < wp_node_count(rest); i++) {
        if (!is_omitted(recipe, wp_node_key(rest, i))) {
            WP_TRY(emit_node(to, wp_node_key(rest, i), error));
            WP_TRY(emit_node(to, wp_node_child(rest, i), error));
            emit(to, SET_ITEM);
        }
    }
    /* Weight averaging puts other tensors in place of the module's. */
    if (!wp_node_find(rest, "state_dict")) {
        emit_word(to, "state_dict");
        WP_TRY(emit_ordered(to, module, wp_node_find(recipe, "names"), error));
        emit(to, SET_ITEM);
    }
    emit(to, STOP);
    return wp_buffer_check(&to->out, error);
}

static wp_status write_archive(const pickler *from, const wp_file *file, wp_error *error) {
    wp_exporting *job = from->job;
    wp_zip_writer zip = {.file = file, .alignment = STORAGE_ALIGNMENT};
    wp_status status;
    WP_CHECK(wp_reader_expect(job->reader, from->entries, from->count, error));
    WP_CHECK(wp_file_reserve(file, job->progress.total_bytes + from->out.size, error));
    WP_CHECK(wp_zip_store(&zip, "archive/data.pkl", from->out.data, from->out.size, error));
    WP_CHECK(wp_zip_store(&zip, "archive/byteorder", "little", strlen("little"), error));
    for (size_t i = 0; i < from->count; i++) {
        char name[48];
        uint32_t crc = 0;
        wp_layout layout = wp_layout_of_entry(job->reader, from->entries[i]);
        (void)snprintf(name, sizeof name, "archive/data/%zu", layout.entry);
        WP_CHECK(wp_export_write(job, &layout, file, wp_zip_next_offset(&zip, name), &crc, error));
        WP_CHECK(wp_zip_add(&zip, name, layout.count * wp_dtype_bytes(layout.dtype), crc, error));
    }
    WP_CHECK(wp_zip_store(&zip, "archive/version", "3\n", 2, error));
    status = wp_zip_finish(&zip, error);
done:
    wp_buffer_free(&zip.directory);
    return status;
}

static wp_status check_free(const char *path, wp_error *error) {
    wp_path_facts facts;
    WP_TRY(wp_path_inspect(path, &facts, error));
    return facts.kind == WP_PATH_MISSING
               ? WP_OK
               : WP_FAIL(error, WP_EXISTS,
                         "%s already exists, and was left alone. Name a new file, such as "
                         "model.ckpt.",
                         path);
}

wp_status wp_export_lightning(wp_exporting *job, wp_error *error) {
    size_t count = wp_reader_count(job->reader) + 1;
    pickler pickle = {.job = job};
    wp_replacement draft = {0};
    wp_file file = {0};
    wp_status status;
    WP_TRY(wp_destination_check(job->path.text, false, error));
    WP_TRY(WP_ALLOCATE(&job->arena, pickle.entries, count, error));
    WP_TRY(WP_ALLOCATE(&job->arena, pickle.is_listed, count, error));
    WP_CHECK(emit_checkpoint(&pickle, error));
    WP_CHECK(wp_replacement_begin(&draft, job->path.text, error));
    WP_CHECK(check_free(job->path.text, error));
    WP_CHECK(wp_replacement_new_file(&draft, &file, error));
    WP_CHECK(write_archive(&pickle, &file, error));
    WP_CHECK(wp_file_finish(&file, error));
    status = wp_replace_file(&draft, false, error);
done:
    wp_file_close(&file);
    wp_replacement_end(&draft);
    wp_buffer_free(&pickle.out);
    return status;
}
