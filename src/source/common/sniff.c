#include "source/common/sniff.h"

#include "base/checked.h"
#include "base/error.h"
#include "base/utf8.h"
#include "os/file.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define LISTED_NAMES 12
#define QUOTED_BYTES 80
#define DIGITS "0123456789"

const wp_file_format wp_zip_format = {"zip",
                                      .magics = {{WP_MAGIC("PK\3\4")}, {WP_MAGIC("PK\5\6")}}};

static const struct {
    size_t offset;
    const char *magic;
    size_t size;
    const char *verdict;
} strangers[] = {
    {0, WP_MAGIC("\x1f\x8b"), "is compressed with gzip. Unpack it first"},
    {0, WP_MAGIC("BZh"), "is compressed with bzip2. Unpack it first"},
    {0, WP_MAGIC("\3757zXZ"), "is compressed with xz. Unpack it first"},
    {0, WP_MAGIC("\x28\xb5\x2f\xfd"), "is compressed with Zstandard. Unpack it first"},
    {0, WP_MAGIC("7z\xbc\xaf"), "is a 7-Zip archive. Unpack it first"},
    {0, WP_MAGIC("Rar!"), "is a RAR archive. Unpack it first"},
    {257, WP_MAGIC("ustar"),
     "is a tar archive. Unpack it first. If torch wrote it, as its first releases did, load it in "
     "torch and save it again"},
    {4, WP_MAGIC("TFL3"), "is a TensorFlow Lite model, which Waypost does not read"},
    {0, WP_MAGIC("lmgg"), "is in a format from before GGUF, which Waypost does not read"},
    {0, WP_MAGIC("fmgg"), "is in a format from before GGUF, which Waypost does not read"},
    {0, WP_MAGIC("tjgg"), "is in a format from before GGUF, which Waypost does not read"},
};

bool wp_sniff_ends_with(const char *text, const char *ending) {
    size_t length = strlen(text);
    return length >= strlen(ending) && strcmp(text + length - strlen(ending), ending) == 0;
}

void wp_sniff_list(wp_error *error, size_t index, const char *name) {
    if (index <= LISTED_NAMES) {
        wp_error_append(error, "%s%.200s", index ? ", " : "",
                        index < LISTED_NAMES ? name : "and more");
    }
}

size_t wp_sniff_part(const char *name, const char *lead, const char *ending, unsigned *count) {
    size_t suffix = strlen(lead) + strlen("00001-of-00003") + strlen(ending);
    if (strlen(name) <= suffix || !wp_sniff_ends_with(name, ending)) {
        return 0;
    }
    size_t stem = strlen(name) - suffix;
    const char *numbers = name + stem + strlen(lead);
    if (strncmp(name + stem, lead, strlen(lead)) != 0 || strspn(numbers, DIGITS) != 5 ||
        strncmp(numbers + 5, "-of-", 4) != 0 || strspn(numbers + 9, DIGITS) != 5) {
        return 0;
    }
    *count = (unsigned)strtoul(numbers + 9, NULL, 10);
    return *count ? stem : 0;
}

bool wp_sniff_stays_inside(const char *relative) {
    for (const char *part = relative;; part++) {
        size_t length = strcspn(part, "/");
        if (length == 0 || (length == 2 && part[0] == '.' && part[1] == '.')) {
            return false;
        }
        part += length;
        if (!*part) {
            return true;
        }
    }
}

bool wp_sniff_promises_weights(wp_format_table formats, const char *name) {
    for (; *formats; formats++) {
        for (size_t i = 0; i < WP_COUNT((*formats)->endings) && (*formats)->endings[i]; i++) {
            if (wp_sniff_ends_with(name, (*formats)->endings[i])) {
                return true;
            }
        }
    }
    return wp_sniff_ends_with(name, ".bin") && strstr(name, "_model");
}

wp_status wp_sample_take(const char *path, wp_sample *out, wp_error *error) {
    wp_file file;
    wp_status status = WP_OK;
    WP_TRY(wp_file_open(&file, path, error));
    *out = (wp_sample){.path = path, .size_bytes = file.size_bytes};
    out->head_bytes = wp_min(file.size_bytes, WP_SAMPLE_BYTES);
    WP_CHECK(wp_file_read(&file, 0, out->head, out->head_bytes, error));
    if (file.size_bytes >= sizeof out->tail) {
        WP_CHECK(wp_file_read(&file, file.size_bytes - sizeof out->tail, &out->tail,
                              sizeof out->tail, error));
    }
    out->is_text = true;
    for (size_t i = 0; out->is_text && i < out->head_bytes; i++) {
        out->is_text = (unsigned char)out->head[i] >= ' ' || strspn(out->head + i, WP_SPACE);
    }
    out->text = out->is_text ? out->head + wp_utf8_byte_order_mark(out->head, out->head_bytes) : "";
    out->text += strspn(out->text, WP_SPACE);
done:
    wp_file_close(&file);
    return status;
}

bool wp_sample_has(const wp_sample *file, size_t offset, const char *magic, size_t size) {
    return offset + size <= file->head_bytes && memcmp(file->head + offset, magic, size) == 0;
}

/* With `cut`, for a file that ends within a magic. */
static const wp_file_format *find_magic(wp_format_table formats, const wp_sample *file, bool cut) {
    for (; *formats; formats++) {
        for (size_t i = 0; i < WP_COUNT((*formats)->magics) && (*formats)->magics[i].size; i++) {
            size_t size = (*formats)->magics[i].size;
            if (wp_sample_has(file, 0, (*formats)->magics[i].bytes,
                              cut ? wp_min(size, file->head_bytes) : size)) {
                return *formats;
            }
        }
    }
    return NULL;
}

wp_status wp_sniff(wp_format_table formats, const char *path, const wp_file_format **out,
                   wp_error *error) {
    wp_sample file;
    WP_TRY(wp_sample_take(path, &file, error));
    for (*out = find_magic(formats, &file, false); !*out && *formats; formats++) {
        *out = (*formats)->recognise && (*formats)->recognise(&file) ? *formats : NULL;
    }
    return WP_OK;
}

/* What a failed download or clone leaves in the place of weights. WP_OK if it is none of those. */
static wp_status check_stand_in(const wp_sample *file, wp_error *error) {
    const char *path = file->path;
    const char *text = file->text;
    if (file->size_bytes == 0) {
        return WP_FAIL(error, WP_CORRUPT,
                       "%s is empty. The save, copy or download that made it did not finish.",
                       path);
    }
    if (strncmp(text, WP_MAGIC("version https://git-lfs")) == 0) {
        return WP_FAIL(error, WP_CORRUPT,
                       "%s is a Git LFS pointer, not the weights. Run `git lfs pull` in its "
                       "repository, or download the file itself.",
                       path);
    }
    if (strncmp(text, WP_MAGIC("/annex/objects/")) == 0) {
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

static wp_status explain_text(const wp_sample *file, wp_status status, wp_error *error) {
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

static void list_titles(wp_format_table formats, wp_error *error) {
    const char *waiting = NULL;
    const char *comma = "";
    for (; *formats; formats++) {
        if (waiting && (*formats)->title) {
            wp_error_append(error, "%s%s", comma, waiting);
            comma = ", ";
        }
        waiting = (*formats)->title ? (*formats)->title : waiting;
    }
    wp_error_append(error, " or %s.", waiting);
}

wp_status wp_sniff_explain(wp_format_table formats, const char *path, wp_error *error) {
    static const char zeros[64];
    wp_sample file;
    WP_TRY(wp_sample_take(path, &file, error));
    WP_TRY(check_stand_in(&file, error));
    for (size_t i = 0; i < WP_COUNT(strangers); i++) {
        if (wp_sample_has(&file, strangers[i].offset, strangers[i].magic, strangers[i].size)) {
            return WP_FAIL(error, WP_UNSUPPORTED, "%s %s.", path, strangers[i].verdict);
        }
    }
    bool promised = wp_sniff_promises_weights(formats, wp_path_name(path));
    wp_status status = promised ? WP_CORRUPT : WP_UNSUPPORTED;
    if ((!find_magic(formats, &file, false) && find_magic(formats, &file, true)) ||
        (promised && file.size_bytes <= 8)) {
        return WP_FAIL(error, WP_CORRUPT,
                       "%s is truncated: it ends after %zu bytes. Copy or download it again.", path,
                       file.head_bytes);
    }
    if (file.is_text) {
        return explain_text(&file, status, error);
    }
    if (wp_sample_has(&file, 0, zeros, sizeof zeros)) {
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
    wp_error_set(error, status, "%s is %snot in a format that Waypost reads: ", path,
                 promised ? "damaged at its start, or " : "");
    list_titles(formats, error);
    return status;
}

wp_status wp_sniff_check_stand_in(const char *path, wp_error *error) {
    wp_sample file;
    WP_TRY(wp_sample_take(path, &file, error));
    return check_stand_in(&file, error);
}
