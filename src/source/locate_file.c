/* From a file or a prefix to the model that it is part of. Most of these are TensorFlow's. */
#include "source/source.h"

#include "base/checked.h"
#include "base/error.h"
#include "os/file.h"
#include "source/dcp/dcp.h"

#include <string.h>

#define MAX_STATE_BYTES (16 * WP_MIB)

static wp_status has_file(const char *prefix, const char *ending, bool *found, wp_error *error) {
    wp_path path;
    wp_path_facts facts;
    WP_TRY(wp_path_format(&path, error, "%s%s", prefix, ending));
    WP_TRY(wp_path_inspect(path.text, &facts, error));
    *found = facts.kind == WP_PATH_FILE;
    return WP_OK;
}

typedef struct siblings {
    bool index;
    bool graph;
    bool data;
    unsigned gguf_parts;
} siblings;

/* The files whose names continue a prefix. */
static wp_status find_siblings(const char *prefix, siblings *out, wp_error *error) {
    *out = (siblings){0};
    WP_TRY(has_file(prefix, ".index", &out->index, error));
    if (out->index) {
        return WP_OK;
    }
    WP_TRY(has_file(prefix, ".meta", &out->graph, error));
    wp_path folder;
    wp_folder_names beside = {0};
    const char *stem = wp_path_name(prefix);
    size_t length = strlen(stem);
    wp_path_parent(&folder, prefix);
    wp_status status = wp_folder_list(folder.text, &beside, error);
    for (size_t i = 0; status == WP_OK && length && i < beside.count; i++) {
        unsigned count = 0;
        if (strncmp(beside.names[i], stem, length) == 0) {
            out->data |= wp_sniff_part(beside.names[i], ".data-", "", &count) == length;
            if (wp_sniff_part(beside.names[i], "-", ".gguf", &count) == length) {
                out->gguf_parts = count;
            }
        }
    }
    wp_folder_names_free(&beside);
    return status == WP_NOT_FOUND ? WP_OK : status;
}

static wp_status refuse_bare_table(const char *path, wp_error *error) {
    return WP_FAIL(error, WP_UNSUPPORTED,
                   "%s is a TensorFlow table whose name does not end in .index. If it was renamed, "
                   "name it back. If it is from Saver V1, which Waypost does not read, restore it "
                   "in TensorFlow and save it again.",
                   path);
}

wp_status wp_locate_prefix(const char *prefix, wp_located *out, wp_error *error) {
    siblings found;
    WP_TRY(find_siblings(prefix, &found, error));
    if (found.index) {
        wp_path index;
        WP_TRY(wp_path_format(&index, error, "%s.index", prefix));
        WP_TRY(wp_sniff(wp_formats, index.text, &out->format, error));
        if (out->format != &wp_tf_format) {
            return wp_sniff_explain(wp_formats, index.text, error);
        }
    } else if (found.gguf_parts) {
        out->format = &wp_split_gguf_format;
        return wp_path_format(&out->path, error, "%s-00001-of-%05u.gguf", prefix, found.gguf_parts);
    } else if (found.data) {
        return WP_FAIL(error, WP_CORRUPT,
                       "%s.index is missing, and a TensorFlow checkpoint's .data files cannot be "
                       "read without it. Copy it too; if there is none, the save did not finish.",
                       prefix);
    } else if (found.graph) {
        if (wp_sniff(wp_formats, prefix, &out->format, NULL) == WP_OK &&
            out->format == &wp_tf_format) {
            return refuse_bare_table(prefix, error);
        }
        return WP_FAIL(error, WP_NOT_FOUND,
                       "%s.meta is only a graph, with no .index or .data file beside it. "
                       "TensorFlow leaves that when a save held no variables: create them before "
                       "the Saver, in the same graph.",
                       prefix);
    } else {
        return wp_path_explain_missing(prefix, error);
    }
    return wp_path_format(&out->path, error, "%s", prefix);
}

static wp_status locate_without(const char *path, size_t ending_bytes, wp_located *out,
                                wp_error *error) {
    wp_path prefix;
    WP_TRY(wp_path_format(&prefix, error, "%.*s", (int)(strlen(path) - ending_bytes), path));
    return wp_locate_prefix(prefix.text, out, error);
}

/* Undoes the escapes of protobuf's text format. A path from Windows gets forward slashes. */
static bool unquote(const char *text, wp_path *out) {
    char quote = *text++;
    size_t length = 0;
    if (quote != '"' && quote != '\'') {
        return false;
    }
    for (; *text && *text != quote && length + 1 < sizeof out->text; length++) {
        unsigned byte = (unsigned char)*text++;
        size_t digits = byte == '\\' ? wp_min(strspn(text, "01234567"), 3) : 0;
        if (digits) {
            for (byte = 0; digits; digits--) {
                byte = byte * 8 + (unsigned)(*text++ - '0');
            }
        } else if (byte == '\\' && *text) {
            byte = (unsigned char)*text++;
            byte = byte == 't' ? '\t' : byte == 'n' ? '\n' : byte;
        }
        out->text[length] = (char)(byte == '\\' ? '/' : byte);
    }
    out->text[length] = '\0';
    return *text == quote && length > 0;
}

static wp_status read_state(const char *path, wp_path *named, wp_error *error) {
    static const char key[] = "model_checkpoint_path:";
    wp_buffer text = {0};
    wp_status status = wp_file_load(path, MAX_STATE_BYTES, &text, error);
    if (status == WP_OK) {
        const char *at = strstr(text.data, key);
        at = at ? at + strlen(key) : "";
        if (!unquote(at + strspn(at, " \t"), named)) {
            status = WP_FAIL(error, WP_CORRUPT,
                             "%s is damaged: its model_checkpoint_path is not a quoted path. Give "
                             "the checkpoint's .index file instead.",
                             path);
        }
    }
    wp_buffer_free(&text);
    return status;
}

static wp_status explain_stale(const char *path, const char *folder, const char *named,
                               wp_error *error) {
    wp_folder_names there;
    size_t count = 0;
    wp_status status;
    WP_CHECK(wp_folder_list(folder, &there, error));
    status = WP_FAIL(error, WP_NOT_FOUND,
                     "%s names the checkpoint %s, but %s.index is not in that folder, and Waypost "
                     "does not look outside it.",
                     path, named, wp_path_name(named));
    for (size_t i = 0; i < there.count; i++) {
        if (wp_sniff_ends_with(there.names[i], ".index")) {
            wp_error_append(error, "%s", count ? "" : " Give one of those that are there: ");
            wp_sniff_list(error, count++, there.names[i]);
        }
    }
    wp_error_append(error, "%s", count ? "." : "");
done:
    wp_folder_names_free(&there);
    return status;
}

/* Follows a "checkpoint" file, never out of its folder. */
static wp_status locate_by_state(const char *path, wp_located *out, wp_error *error) {
    wp_path folder;
    wp_path named;
    wp_path prefix;
    siblings found = {0};
    wp_path_parent(&folder, path);
    WP_TRY(read_state(path, &named, error));
    /* The path is often absolute, and from where the run was before it moved. Its longest ending
     * that exists here is the one that it means. */
    for (const char *ending = named.text; ending;) {
        if (wp_sniff_stays_inside(ending)) {
            WP_TRY(wp_path_join(&prefix, folder.text, ending, error));
            WP_TRY(find_siblings(prefix.text, &found, error));
        }
        if (found.index || found.data || found.graph) {
            return wp_locate_prefix(prefix.text, out, error);
        }
        ending = strchr(ending, '/');
        ending = ending ? ending + 1 : NULL;
    }
    return explain_stale(path, folder.text, named.text, error);
}

static wp_status locate_saved_model(const char *graph, wp_located *out, wp_error *error) {
    wp_path folder;
    wp_path prefix;
    siblings found;
    wp_path_parent(&folder, graph);
    WP_TRY(wp_path_join(&prefix, folder.text, "variables/variables", error));
    WP_TRY(find_siblings(prefix.text, &found, error));
    if (!found.index && !found.data) {
        return WP_FAIL(error, WP_NOT_FOUND,
                       "%s is only a graph: %s.index is missing. The SavedModel has no variables, "
                       "or its variables folder was not copied.",
                       graph, prefix.text);
    }
    return wp_locate_prefix(prefix.text, out, error);
}

wp_status wp_locate_dcp(const char *folder, wp_located *out, wp_error *error) {
    bool found = false;
    WP_TRY(has_file(folder, "/" WP_DCP_METADATA_NAME, &found, error));
    if (found) {
        out->format = &wp_dcp_format;
        return wp_path_join(&out->path, folder, WP_DCP_METADATA_NAME, error);
    }
    WP_TRY(has_file(folder, "/__0" WP_DCP_METADATA_NAME, &found, error));
    if (found) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "%s is a torch.distributed.checkpoint that was saved with "
                       "use_collectives=False, so its ranks did not agree on one state. Load it in "
                       "its job, and save it once without that option.",
                       folder);
    }
    return WP_FAIL(
        error, WP_CORRUPT,
        "%s has the data files of a torch.distributed.checkpoint but no " WP_DCP_METADATA_NAME
        ". Its save did not finish, or a copy left out that hidden "
        "file.",
        folder);
}

wp_status wp_locate_file(const char *path, wp_located *out, wp_error *error) {
    const char *name = wp_path_name(path);
    unsigned count = 0;
    if (strcmp(name, WP_DCP_METADATA_NAME) == 0 || wp_sniff_ends_with(name, ".distcp")) {
        wp_path folder;
        wp_path_parent(&folder, path);
        return wp_locate_dcp(folder.text, out, error);
    }
    /* A data file has no magic, and its first tensor can look like anything. */
    size_t stem = wp_sniff_part(path, ".data-", "", &count);
    if (stem) {
        return locate_without(path, strlen(path) - stem, out, error);
    }
    WP_TRY(wp_sniff(wp_formats, path, &out->format, error));
    if (out->format == &wp_tf_state_format) {
        return locate_by_state(path, out, error);
    }
    if (out->format == &wp_tf_format) {
        return wp_sniff_ends_with(name, ".index")
                   ? locate_without(path, strlen(".index"), out, error)
                   : refuse_bare_table(path, error);
    }
    if (out->format) {
        return wp_path_format(&out->path, error, "%s", path);
    }
    if (wp_sniff_ends_with(name, ".meta")) {
        return locate_without(path, strlen(".meta"), out, error);
    }
    if (strcmp(name, "saved_model.pb") == 0 || strcmp(name, "saved_model.pbtxt") == 0) {
        return locate_saved_model(path, out, error);
    }
    return wp_sniff_explain(wp_formats, path, error);
}
