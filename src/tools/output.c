/* Puts a converted file or folder in place: whole, durably, and over nothing unasked. */
#include "base/error.h"
#include "checkpoint/destination.h"
#include "os/access.h"
#include "tools/writers.h"

#include <fnmatch.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>

wp_status wp_output_refuse(const char *path, wp_error *error) {
    return WP_FAIL(
        error, WP_EXISTS,
        "%s already exists, and was left alone. Choose another name, or ask to overwrite it.",
        path);
}

wp_status wp_write_tensor(wp_conversion *job, const wp_move *move, const wp_file *file,
                          uint64_t offset, uint32_t *crc, wp_error *error) {
    wp_piece_reader *pieces = &job->pieces;
    wp_tensor result = wp_move_result(move);
    uint64_t size = 0;
    for (uint64_t done = 0; done < wp_tensor_bytes(&result); done += size) {
        WP_TRY(
            wp_piece_reader_next(pieces, move, done, pieces->piece, WP_PIECE_BYTES, &size, error));
        WP_TRY(wp_file_write(file, offset + done, pieces->piece, size, error));
        if (crc) {
            *crc = (uint32_t)crc32_z(*crc, (const Bytef *)pieces->piece, size);
        }
        WP_TRY(wp_piece_reader_advance(pieces, size, error));
    }
    return WP_OK;
}

/* Creates a file or, if `file` is NULL, a folder. The name tells whoever finds it after a kill
 * what it was. */
static wp_status create_partial(const char *folder, const char *name, wp_file *file, wp_path *out,
                                wp_error *error) {
    wp_status status = WP_EXISTS;
    for (int attempt = 0; status == WP_EXISTS && attempt < 1000; attempt++) {
        WP_TRY(wp_path_format(out, error, "%s/%.200s.%d-%d.partial", folder, name, (int)getpid(),
                              attempt));
        status = file ? wp_file_create(file, out->text, error) : wp_folder_create(out->text, error);
    }
    return status;
}

wp_status wp_output_file(wp_conversion *job,
                         wp_status (*fill)(wp_conversion *job, const wp_file *file,
                                           wp_error *error),
                         wp_error *error) {
    const char *path = job->path.text;
    wp_path_facts facts;
    WP_TRY(wp_destination_check(path, error));
    WP_TRY(wp_path_inspect(path, &facts, error));
    if (facts.kind != WP_PATH_MISSING && facts.kind != WP_PATH_FILE) {
        return WP_FAIL(error, WP_EXISTS,
                       "%s is not a regular file, so it cannot be replaced by one.", path);
    }
    if (facts.kind == WP_PATH_FILE && !job->options.overwrite) {
        return wp_output_refuse(path, error);
    }
    wp_path parent;
    wp_path partial;
    wp_file file = {0};
    wp_status status;
    wp_path_parent(&parent, path);
    WP_TRY(wp_folder_ensure(parent.text, error));
    WP_TRY(create_partial(parent.text, wp_path_name(path), &file, &partial, error));
    WP_CHECK(wp_access_inherit(path, partial.text, error));
    WP_CHECK(fill(job, &file, error));
    WP_CHECK(wp_file_finish(&file, error));
    WP_CHECK(job->options.overwrite ? wp_path_rename(partial.text, path, error)
                                    : wp_path_rename_new(partial.text, path, error));
    return wp_folder_sync(parent.text, error);
done:
    wp_file_close(&file);
    wp_path_remove(partial.text, NULL);
    return status;
}

static bool is_shard(const char *name) {
    return strcmp(name, WP_SHARD_INDEX) == 0 || strcmp(name, "model.safetensors") == 0 ||
           fnmatch("model-[0-9]*-of-[0-9]*.safetensors", name, 0) == 0;
}

/* Removes the shards in a folder, and the folder if nothing else is in it. */
static wp_status remove_shards(const char *folder, wp_error *error) {
    wp_folder_names list = {0};
    wp_status status = wp_folder_list(folder, &list, error);
    for (size_t i = 0; status == WP_OK && i < list.count; i++) {
        wp_path path;
        WP_CHECK(wp_path_join(&path, folder, list.names[i], error));
        status = is_shard(list.names[i]) ? wp_path_remove(path.text, error) : WP_OK;
    }
    if (status == WP_OK) {
        status = wp_folder_remove(folder, error);
    }
done:
    wp_folder_names_free(&list);
    return status;
}

typedef enum landing {
    NEW_FOLDER,
    BESIDE_OTHER_FILES, /* such as a model's config.json */
    OVER_OLD_SHARDS
} landing;

static wp_status choose_landing(const wp_conversion *job, landing *out, wp_error *error) {
    const char *path = job->path.text;
    wp_path_facts facts;
    WP_TRY(wp_path_inspect(path, &facts, error));
    *out = NEW_FOLDER;
    if (facts.kind != WP_PATH_FOLDER) {
        return facts.kind == WP_PATH_MISSING
                   ? WP_OK
                   : WP_FAIL(error, WP_EXISTS, "%s is not a folder, so it cannot hold shards.",
                             path);
    }
    wp_folder_names list = {0};
    wp_status status = wp_folder_list(path, &list, error);
    size_t shards = 0;
    for (size_t i = 0; i < list.count; i++) {
        shards += is_shard(list.names[i]);
    }
    *out = shards ? OVER_OLD_SHARDS : BESIDE_OTHER_FILES;
    if (status == WP_OK && shards && (shards < list.count || wp_path_is_symlink(path))) {
        status = WP_FAIL(error, WP_EXISTS,
                         "%s already holds a model, and is more than a plain folder of shards, so "
                         "it cannot be replaced in one step. "
                         "Remove its model*.safetensors* files, or choose another folder.",
                         path);
    } else if (status == WP_OK && shards && !job->options.overwrite) {
        status = wp_output_refuse(path, error);
    }
    wp_folder_names_free(&list);
    return status;
}

static wp_status move_file(const char *from_folder, const char *to_folder, const char *name,
                           wp_error *error) {
    wp_path from;
    wp_path to;
    WP_TRY(wp_path_join(&from, from_folder, name, error));
    WP_TRY(wp_path_join(&to, to_folder, name, error));
    return wp_path_rename_new(from.text, to.text, error);
}

/* The index is what makes the shards a model. It sorts after them, and moves once they are durable.
 */
static wp_status move_in(const char *partial, const char *path, wp_error *error) {
    wp_folder_names list = {0};
    size_t moved = 0;
    wp_status status;
    WP_CHECK(wp_folder_list(partial, &list, error));
    for (; moved < list.count; moved++) {
        if (moved + 1 == list.count) {
            WP_CHECK(wp_folder_sync(path, error));
        }
        WP_CHECK(move_file(partial, path, list.names[moved], error));
    }
done:
    while (status != WP_OK && moved) {
        move_file(path, partial, list.names[--moved], NULL);
    }
    wp_folder_names_free(&list);
    return status;
}

/* Leaves the old folder under the temporary name. */
static wp_status swap_in(const char *partial, const char *path, wp_error *error) {
    WP_TRY(wp_access_inherit(path, partial, error));
    wp_status status = wp_path_exchange(partial, path, error);
    if (status != WP_UNSUPPORTED) {
        return status;
    }
    wp_path old;
    WP_TRY(wp_path_format(&old, error, "%s.old", partial));
    WP_TRY(wp_path_rename_new(path, old.text, error));
    status = wp_path_rename_new(partial, path, error);
    wp_path_rename_new(old.text, status == WP_OK ? partial : path, NULL);
    return status;
}

wp_status wp_output_shards(wp_conversion *job,
                           wp_status (*fill)(wp_conversion *job, const char *folder,
                                             wp_error *error),
                           wp_error *error) {
    const char *path = job->path.text;
    landing how;
    WP_TRY(wp_destination_check_folder(path, error));
    WP_TRY(choose_landing(job, &how, error));
    wp_path home = job->path;
    wp_path partial;
    wp_status status;
    if (how != BESIDE_OTHER_FILES) {
        wp_path_parent(&home, path);
        WP_TRY(wp_folder_ensure(home.text, error));
    }
    WP_TRY(create_partial(home.text, how == BESIDE_OTHER_FILES ? "model" : wp_path_name(path), NULL,
                          &partial, error));
    WP_CHECK(how == OVER_OLD_SHARDS ? wp_access_hide(path, partial.text, error) : WP_OK);
    WP_CHECK(fill(job, partial.text, error));
    WP_CHECK(wp_folder_sync(partial.text, error));
    if (how == NEW_FOLDER) {
        WP_CHECK(wp_path_rename_new(partial.text, path, error));
    } else {
        WP_CHECK((how == OVER_OLD_SHARDS ? swap_in : move_in)(partial.text, path, error));
    }
    status = wp_folder_sync(home.text, error);
done:
    remove_shards(partial.text, NULL);
    return status;
}
