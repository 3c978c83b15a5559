#include "source/sniff.h"

#include "base/bytes.h"
#include "base/checked.h"
#include "base/error.h"
#include "source/flat.h"
#include "source/tf_table.h"
#include "source/torch.h"

#include <string.h>
#include <strings.h>

#define HEAD_BYTES 4096
#define LISTED_NAMES 12
#define QUOTED_BYTES 80
#define SPACE " \t\r\n"

typedef struct sample {
    const char *path;
    uint64_t size_bytes;
    size_t head_bytes;
    char head[HEAD_BYTES + 1]; /* filled up with zeros */
    uint64_t tail;             /* the last eight bytes, or 0 */
    const char *text;          /* the head after a byte-order mark and white space */
} sample;

#define MAGIC(text) text, sizeof(text) - 1
#define HDF5_MAGIC "\x89HDF\r\n\x1a\n"

static const struct {
    const char *magic;
    size_t size;
    wp_sniffed kind;
} formats[] = {
    {MAGIC("PK\3\4"), WP_SNIFFED_ZIP},
    {MAGIC("PK\5\6"), WP_SNIFFED_ZIP},
    {MAGIC("\x93NUMPY"), WP_SNIFFED_NPY},
    {MAGIC("GGUF"), WP_SNIFFED_GGUF},
    {MAGIC(HDF5_MAGIC), WP_SNIFFED_HDF5},
    {MAGIC("\x12\1\0\0\0\0\0\0\0\0\0\0\0\0\0\0"), WP_SNIFFED_MXNET},
};

static const struct {
    size_t offset;
    const char *magic;
    size_t size;
    const char *verdict;
} strangers[] = {
    {0, MAGIC("\x1f\x8b"), "is compressed with gzip. Unpack it first"},
    {0, MAGIC("BZh"), "is compressed with bzip2. Unpack it first"},
    {0, MAGIC("\3757zXZ"), "is compressed with xz. Unpack it first"},
    {0, MAGIC("\x28\xb5\x2f\xfd"), "is compressed with Zstandard. Unpack it first"},
    {0, MAGIC("7z\xbc\xaf"), "is a 7-Zip archive. Unpack it first"},
    {0, MAGIC("Rar!"), "is a RAR archive. Unpack it first"},
    {257, MAGIC("ustar"), "is a tar archive. Unpack it first"},
    {4, MAGIC("TFL3"), "is a TensorFlow Lite model, which Waypost does not read"},
    {0, MAGIC("lmgg"), "is in a format from before GGUF, which Waypost does not read"},
    {0, MAGIC("fmgg"), "is in a format from before GGUF, which Waypost does not read"},
    {0, MAGIC("tjgg"), "is in a format from before GGUF, which Waypost does not read"},
};

bool wp_sniff_ends_with(const char *text, const char *ending) {
    size_t length = strlen(text);
    return length >= strlen(ending) && strcmp(text + length - strlen(ending), ending) == 0;
}

size_t wp_sniff_byte_order_mark(const char *text, size_t size) {
    return size >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
}

void wp_sniff_list(wp_buffer *list, size_t index, const char *name) {
    if (index <= LISTED_NAMES) {
        wp_buffer_printf(list, "%s%.200s", index ? ", " : "",
                         index < LISTED_NAMES ? name : "and more");
    }
}

bool wp_sniff_promises_weights(const char *name) {
    static const char *const endings[] = {
        ".safetensors", ".pt", ".pth",   ".pth.tar", ".ckpt",   ".npy",    ".npz",
        ".gguf",        ".h5", ".keras", ".index",   ".params", ".states", ".index.json",
    };
    for (size_t i = 0; i < WP_COUNT(endings); i++) {
        if (wp_sniff_ends_with(name, endings[i])) {
            return true;
        }
    }
    return wp_sniff_ends_with(name, ".bin") && strstr(name, "_model");
}

static wp_status take_sample(const char *path, sample *out, wp_error *error) {
    wp_file file;
    wp_status status = WP_OK;
    WP_TRY(wp_file_open(&file, path, error));
    *out = (sample){.path = path, .size_bytes = file.size_bytes};
    out->head_bytes = wp_min(file.size_bytes, HEAD_BYTES);
    WP_CHECK(wp_file_read(&file, 0, out->head, out->head_bytes, error));
    if (file.size_bytes >= sizeof out->tail) {
        WP_CHECK(wp_file_read(&file, file.size_bytes - sizeof out->tail, &out->tail,
                              sizeof out->tail, error));
    }
    out->text = out->head + wp_sniff_byte_order_mark(out->head, out->head_bytes);
    out->text += strspn(out->text, SPACE);
done:
    wp_file_close(&file);
    return status;
}

static bool has(const sample *file, size_t offset, const char *magic, size_t size) {
    return offset + size <= file->head_bytes && memcmp(file->head + offset, magic, size) == 0;
}

static bool is_text(const sample *file) {
    for (size_t i = 0; i < file->head_bytes; i++) {
        if ((unsigned char)file->head[i] < ' ' && !strspn(file->head + i, SPACE)) {
            return false;
        }
    }
    return true;
}

/* The length need not fit the file, so that a truncated one is told as such. Its upper half is
 * zero, which no other format's start is, unless it is damaged. */
static bool is_safetensors(const sample *file) {
    const char *json = file->head + 8 + strspn(file->head + 8, SPACE);
    if (*json != '{') {
        return false;
    }
    bool named = wp_sniff_ends_with(file->path, ".safetensors") && !is_text(file);
    return has(file, 4, MAGIC("\0\0\0\0")) || (named && json[1] == '"');
}

static bool is_pickle(const sample *file) {
    const char *head = file->head;
    if (head[0] == '\x80') {
        return head[1] >= 2 && head[1] <= 5;
    }
    /* Protocols 0 and 1 have no header: look for the start of a container, and for STOP. */
    bool opens = (head[0] == '(' && head[1] && strchr("(dl}]", head[1]) &&
                  (head[2] == 'p' || head[2] == 'q' || head[2] == 'd')) ||
                 ((head[0] == '}' || head[0] == ']') && head[1] == 'q') ||
                 has(file, 0, MAGIC("ccollections\n")) || has(file, 0, MAGIC("ccopy_reg\n"));
    return opens && file->tail >> 56U == '.';
}

/* An old torch file is a tar whose first member is "sys_info", at times behind a pax header. */
static bool is_torch_tar(const sample *file) {
    return has(file, 257, MAGIC("ustar")) &&
           (has(file, 0, MAGIC("sys_info\0")) || has(file, 1024, MAGIC("sys_info\0")) ||
            has(file, 0, MAGIC("storages\0")) || has(file, 1024, MAGIC("storages\0")));
}

static wp_sniffed identify_text(const sample *file) {
    if (file->text[0] == '{') {
        bool has_map = strstr(file->text, "\"weight_map\"");
        if (has_map && wp_sniff_ends_with(file->path, ".weights.json")) {
            return WP_SNIFFED_HDF5;
        }
        bool named = wp_sniff_ends_with(file->path, ".index.json");
        return has_map || named ? WP_SNIFFED_SHARD_INDEX : WP_SNIFFED_NOTHING;
    }
    const char *key = strstr(file->text, "model_checkpoint_path:");
    return key && (key == file->text || key[-1] == '\n') ? WP_SNIFFED_TF_STATE : WP_SNIFFED_NOTHING;
}

static wp_sniffed identify(const sample *file) {
    for (size_t i = 0; i < WP_COUNT(formats); i++) {
        if (has(file, 0, formats[i].magic, formats[i].size)) {
            return formats[i].kind;
        }
    }
    /* Before pickles, because a header's length can look like the start of one. */
    if (is_safetensors(file)) {
        return WP_SNIFFED_SAFETENSORS;
    }
    if (wp_torch_is_legacy(file->head, file->head_bytes) || is_torch_tar(file)) {
        return WP_SNIFFED_TORCH;
    }
    if (file->tail == WP_TF_TABLE_MAGIC) {
        return WP_SNIFFED_TF_TABLE;
    }
    if (is_pickle(file)) {
        return WP_SNIFFED_PICKLE;
    }
    for (size_t offset = 512; offset < HEAD_BYTES; offset *= 2) {
        if (has(file, offset, MAGIC(HDF5_MAGIC))) {
            return WP_SNIFFED_HDF5;
        }
    }
    return is_text(file) ? identify_text(file) : WP_SNIFFED_NOTHING;
}

wp_status wp_sniff(const char *path, wp_sniffed *kind, wp_error *error) {
    sample file;
    WP_TRY(take_sample(path, &file, error));
    *kind = identify(&file);
    return WP_OK;
}

/* What a failed download or clone leaves in the place of weights. WP_OK if it is none of those. */
static wp_status check_stand_in(const sample *file, wp_error *error) {
    const char *path = file->path;
    const char *text = is_text(file) ? file->text : "";
    if (file->size_bytes == 0) {
        return WP_FAIL(error, WP_CORRUPT,
                       "%s is empty. The save, copy or download that made it did not finish.",
                       path);
    }
    if (strncmp(text, MAGIC("version https://git-lfs")) == 0) {
        return WP_FAIL(error, WP_CORRUPT,
                       "%s is a Git LFS pointer, not the weights. Run `git lfs pull` in its "
                       "repository, or download the file itself.",
                       path);
    }
    if (strncmp(text, MAGIC("/annex/objects/")) == 0) {
        return WP_FAIL(error, WP_CORRUPT,
                       "%s is a git-annex pointer, not the weights. Run `git annex get` on it.",
                       path);
    }
    if (text[0] == '<' && (strcasestr(text, "<html") || strcasestr(text, "<!doctype html") ||
                           strcasestr(text, "<head") || strcasestr(text, "<body"))) {
        return WP_FAIL(error, WP_CORRUPT,
                       "%s is an HTML page, not the weights. The download probably gave an error, "
                       "sign-in or preview page: fetch the raw file.",
                       path);
    }
    return WP_OK;
}

static bool is_start_of_magic(const sample *file) {
    for (size_t i = 0; i < WP_COUNT(formats); i++) {
        if (file->size_bytes < formats[i].size &&
            has(file, 0, formats[i].magic, file->head_bytes)) {
            return true;
        }
    }
    return false;
}

static wp_status explain_text(const sample *file, wp_status status, wp_error *error) {
    int length = 0;
    while (length < QUOTED_BYTES && file->text[length] >= ' ' && file->text[length] <= '~') {
        length++;
    }
    if (status == WP_UNSUPPORTED && file->text[0] == '{') {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "%s is JSON, not a checkpoint. If it describes a model, give its folder.",
                       file->path);
    }
    return WP_FAIL(error, status, "%s is text, not a checkpoint. It starts with \"%.*s\".",
                   file->path, length, file->text);
}

wp_status wp_sniff_explain(const char *path, wp_error *error) {
    static const char zeros[64];
    sample file;
    WP_TRY(take_sample(path, &file, error));
    WP_TRY(check_stand_in(&file, error));
    for (size_t i = 0; i < WP_COUNT(strangers); i++) {
        if (has(&file, strangers[i].offset, strangers[i].magic, strangers[i].size)) {
            return WP_FAIL(error, WP_UNSUPPORTED, "%s %s.", path, strangers[i].verdict);
        }
    }
    bool promised = wp_sniff_promises_weights(wp_path_name(path));
    wp_status status = promised ? WP_CORRUPT : WP_UNSUPPORTED;
    if (is_start_of_magic(&file) || (promised && file.size_bytes <= 8)) {
        return WP_FAIL(error, WP_CORRUPT,
                       "%s is truncated: it ends after %zu bytes. Copy or download it again.", path,
                       file.head_bytes);
    }
    if (is_text(&file)) {
        return explain_text(&file, status, error);
    }
    if (has(&file, 0, zeros, sizeof zeros)) {
        return WP_FAIL(error, status,
                       "%s starts with nothing but zeros. It may have been allocated and never "
                       "written, as after a crash or an unfinished download.",
                       path);
    }
    if (wp_sniff_ends_with(path, ".index")) {
        return WP_FAIL(error, WP_CORRUPT,
                       "%s is truncated or damaged: it does not end as a TensorFlow index does.",
                       path);
    }
    return WP_FAIL(error, status,
                   "%s is %snot in a format that Waypost reads: safetensors, torch.save, "
                   "TensorFlow checkpoints, GGUF, NumPy, MXNet or Keras.",
                   path, promised ? "damaged at its start, or " : "");
}

wp_status wp_sniff_check_stand_in(const char *path, wp_error *error) {
    sample file;
    WP_TRY(take_sample(path, &file, error));
    return check_stand_in(&file, error);
}

/* The superblock's end-of-file address, which is the third of its addresses. 0 if unknown. */
static uint64_t hdf5_size(const sample *file) {
    static const size_t addresses_at[] = {24, 28, 12, 12};
    uint8_t version = (uint8_t)file->head[8];
    if (!has(file, 0, MAGIC(HDF5_MAGIC)) || version >= WP_COUNT(addresses_at)) {
        return 0;
    }
    size_t width = (uint8_t)file->head[version < 2 ? 13 : 9];
    size_t at = addresses_at[version] + 2 * width;
    if (at + width > file->head_bytes) {
        return at + width;
    }
    wp_bytes address = {.at = (const uint8_t *)file->head + at, .left = width};
    return width <= 8 ? wp_bytes_little(&address, width) : 0;
}

wp_status wp_sniff_explain_hdf5(const char *path, wp_error *error) {
    sample file;
    WP_TRY(take_sample(path, &file, error));
    uint64_t needed = hdf5_size(&file);
    if (needed > file.size_bytes) {
        return wp_flat_truncated(path, file.size_bytes, needed, error);
    }
    return WP_FAIL(error, WP_UNSUPPORTED,
                   "%s holds Keras weights in HDF5, which Waypost reads only from Python, through "
                   "h5py. After `pip install h5py`, use waypost.load(path), or make a copy that "
                   "this command reads with waypost.save(\"copy\", waypost.load(path)).",
                   path);
}
