/* From a path to the source of another tool's format. */
#include "source/source.h"

#include "base/error.h"
#include "source/common/foreign.h"

#include <stdio.h>

static wp_status refuse_zip(const char *path, const wp_zip *zip, wp_error *error) {
    wp_error_set(error, WP_UNSUPPORTED,
                 "%s is a zip archive, but not one from torch, NumPy or Keras. If a "
                 "checkpoint is among its files, unpack it first. It holds ",
                 path);
    for (size_t i = 0; i < zip->count; i++) {
        wp_sniff_list(error, i, zip->members[i].name);
    }
    wp_error_append(error, ".");
    return WP_UNSUPPORTED;
}

static wp_status find_format(wp_foreign *source, const char *path, wp_located *out,
                             wp_error *error) {
    WP_TRY(wp_locate(path, out, error));
    if (out->format != &wp_zip_format) {
        return WP_OK;
    }
    WP_TRY(wp_foreign_unzip(source, out->path.text, error));
    for (wp_format_table format = wp_formats; *format; format++) {
        if ((*format)->recognise_zip && (*format)->recognise_zip(source->zip)) {
            out->format = *format;
            return WP_OK;
        }
    }
    return refuse_zip(out->path.text, source->zip, error);
}

wp_status wp_source_open(const char *path, const wp_file_format *format, wp_source **out,
                         wp_error *error) {
    wp_foreign *source = NULL;
    wp_located found = {.format = format};
    WP_TRY(wp_foreign_new(wp_formats, &source, error));
    wp_status status = format ? WP_OK : find_format(source, path, &found, error);
    if (status == WP_OK) {
        wp_foreign_set_format(source, found.format);
        status = found.format->read(source, format ? path : found.path.text, error);
    }
    if (status == WP_OK) {
        *out = &source->base;
    } else {
        source->base.close(&source->base);
    }
    return status;
}

wp_status wp_source_place(const char *path, wp_path *folder, wp_place *out, wp_error *error) {
    wp_path clean;
    WP_TRY(wp_path_clean(&clean, path, error));
    *folder = clean;
    if (strcmp(wp_path_name(clean.text), WP_MANIFEST_NAME) == 0) {
        wp_path_parent(folder, clean.text);
    }
    return wp_place_identify(folder->text, out, error);
}

wp_status wp_format_find(const char *path, const char **format, char *file, size_t file_bytes,
                         wp_error *error) {
    wp_foreign *source = NULL;
    wp_located found = {.format = &(wp_file_format){.name = "waypost"}};
    wp_place place = WP_PLACE_OTHER;
    const char *local = wp_path_unless_url(path);
    path = local ? local : path;
    WP_TRY(wp_source_place(path, &found.path, &place, error));
    if (place == WP_PLACE_OTHER) {
        WP_TRY(wp_foreign_new(wp_formats, &source, error));
        wp_status status = find_format(source, path, &found, error);
        source->base.close(&source->base);
        WP_TRY(status);
    }
    *format = found.format->name;
    return (size_t)snprintf(file, file_bytes, "%s", found.path.text) < file_bytes
               ? WP_OK
               : WP_FAIL(error, WP_INVALID, "The path %s does not fit %zu bytes.", found.path.text,
                         file_bytes);
}
