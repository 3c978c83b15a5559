#include "run/board.h"

#include "base/error.h"
#include "os/file.h"

#include <stdio.h>

static wp_name name_of(int rank) {
    wp_name name;
    (void)snprintf(name.text, sizeof name.text, rank ? WP_UPLOAD_NAME "-%05d" : WP_UPLOAD_NAME,
                   rank);
    return name;
}

int64_t wp_board_pause_ns(const wp_board *board, int64_t quiet_ns) {
    enum { RANKS_PER_SECOND = 100, LONGEST_PER_SHORTEST = 50, QUIET_PER_PAUSE = 16 };
    uint64_t longest_ns = wp_max(WP_SECOND_NS, board->world_size * WP_SECOND_NS / RANKS_PER_SECOND);
    return (int64_t)wp_min(longest_ns,
                           wp_max(longest_ns / LONGEST_PER_SHORTEST, quiet_ns / QUIET_PER_PAUSE));
}

static uint64_t check_of(const wp_board *board, const void *content, size_t size) {
    return wp_hash_word(wp_hash_bytes(content, size)) ^ board->token;
}

/* It need not be durable, and a reader tells a torn write by the check. */
static wp_status write_in_place(const char *folder, const char *name, const wp_buffer *text,
                                wp_error *error) {
    wp_path path;
    wp_file file;
    WP_TRY(wp_path_join(&path, folder, name, error));
    WP_TRY(wp_file_open_shared(&file, path.text, error));
    wp_status status = wp_file_write(&file, 0, text->data, text->size, error);
    wp_file_close(&file);
    return status;
}

static wp_status post(const wp_board *board, const void *content, size_t size, const wp_io *io,
                      wp_error *error) {
    wp_store_folder place = {board->place.store, board->place.path,
                             .progress = &(wp_progress){.io = io}};
    const wp_name name = name_of(board->rank);
    uint64_t check = check_of(board, content, size);
    wp_buffer text = {0};
    wp_buffer_add(&text, content, size);
    wp_buffer_add(&text, &check, sizeof check);
    wp_status status = wp_buffer_check(&text, error);
    if (status == WP_OK) {
        status = wp_board_is_in_mirror(board)
                     ? place.store->put_small(&place, name.text, &text, error)
                     : write_in_place(place.path, name.text, &text, error);
    }
    wp_buffer_free(&text);
    return status;
}

/* `is_there` may be true though nothing valid is. */
static wp_status read_post(const wp_board *board, int rank, void *content, size_t size,
                           const wp_io *io, bool *is_there) {
    wp_store_folder place = {board->place.store, board->place.path,
                             .progress = &(wp_progress){.io = io}};
    const wp_name name = name_of(rank);
    uint64_t check = 0;
    wp_buffer text = {0};
    wp_error problem;
    wp_status status =
        wp_board_is_in_mirror(board)
            ? place.store->get_small(&place, name.text, &text, &problem)
            : place.store->load(&place, name.text, size + sizeof check, &text, &problem);
    *is_there = status != WP_NOT_FOUND;
    bool valid = status == WP_OK && text.size == size + sizeof check;
    if (valid) {
        memcpy(&check, text.data + size, sizeof check);
        valid = check == check_of(board, text.data, size);
    }
    if (valid) {
        memcpy(content, text.data, size);
    }
    wp_buffer_free(&text);
    return valid ? WP_OK : WP_NOT_FOUND;
}

wp_status wp_board_post_order(const wp_board *board, const wp_upload_order *order, const wp_io *io,
                              wp_error *error) {
    return post(board, order, sizeof *order, io, error);
}

wp_status wp_board_read_order(const wp_board *board, wp_upload_order *out, const wp_io *io) {
    bool is_there = false;
    wp_status status = read_post(board, 0, out, sizeof *out, io, &is_there);
    if (is_there || wp_board_is_in_mirror(board)) {
        return status;
    }
    *out = (wp_upload_order){.task = WP_TASK_END};
    return WP_OK;
}

wp_status wp_board_post_report(const wp_board *board, const wp_upload_report *report,
                               const wp_io *io) {
    return post(board, report, sizeof *report, io, &(wp_error){0});
}

wp_status wp_board_read_report(const wp_board *board, int rank, wp_upload_report *out,
                               const wp_io *io) {
    return read_post(board, rank, out, sizeof *out, io, &(bool){false});
}

void wp_board_leave(const wp_board *board) {
    wp_path path;
    if (!wp_board_is_in_mirror(board) &&
        wp_path_join(&path, board->place.path, name_of(board->rank).text, NULL) == WP_OK) {
        (void)wp_path_remove(path.text, NULL);
    }
}
