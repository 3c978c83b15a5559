#include "store/requests.h"

#include "base/checked.h"
#include "base/error.h"
#include "os/file.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PREFIX ".waypost.ask-"

static const char *const stages[] = {"save", "stop", "heard", "answer"};

static wp_status path_of(wp_path *path, const char *directory, wp_request request,
                         wp_request_stage stage, wp_error *error) {
    return wp_path_format(path, error, "%s/" PREFIX "%016" PRIx64 "-%016" PRIx64 ".%s", directory,
                          request.token, request.id, stages[stage]);
}

wp_request_stage wp_request_parse(const char *name, wp_request *out) {
    char *end = NULL;
    if (strncmp(name, PREFIX, strlen(PREFIX)) != 0) {
        return WP_REQUEST_GONE;
    }
    out->token = strtoull(name + strlen(PREFIX), &end, 16);
    out->id = *end == '-' ? strtoull(end + 1, &end, 16) : 0;
    wp_request_stage stage = *end == '.' ? WP_REQUEST_SAVE : WP_REQUEST_GONE;
    while (stage < WP_REQUEST_GONE && strcmp(end + 1, stages[stage]) != 0) {
        stage++;
    }
    return stage;
}

wp_status wp_request_create(const char *directory, wp_request request, wp_request_stage stage,
                            wp_error *error) {
    wp_path path;
    WP_TRY(path_of(&path, directory, request, stage, error));
    return wp_file_store(path.text, "", 0, error);
}

wp_status wp_request_find(const char *directory, wp_request request, wp_request_stage *out,
                          wp_error *error) {
    wp_folder_names list = {0};
    wp_status status = wp_folder_list(directory, &list, error);
    *out = WP_REQUEST_GONE;
    for (size_t i = 0; status == WP_OK && i < list.count && *out == WP_REQUEST_GONE; i++) {
        wp_request found = {0};
        wp_request_stage stage = wp_request_parse(list.names[i], &found);
        *out = found.token == request.token && found.id == request.id ? stage : *out;
    }
    wp_folder_names_free(&list);
    return status;
}

wp_status wp_request_move(const char *directory, wp_request request, wp_request_stage from,
                          wp_request_stage to, wp_error *error) {
    wp_path old;
    wp_path new;
    WP_TRY(path_of(&old, directory, request, from, error));
    WP_TRY(path_of(&new, directory, request, to, error));
    return wp_path_rename(old.text, new.text, error);
}

void wp_request_remove(const char *directory, wp_request request) {
    wp_path path;
    for (wp_request_stage stage = 0; stage < WP_REQUEST_GONE; stage++) {
        if (path_of(&path, directory, request, stage, NULL) == WP_OK) {
            (void)wp_path_remove(path.text, NULL);
        }
    }
}

/* The file is the asker's, who may be another user, so the job makes one of its own. On a full disk
 * that stays empty. */
wp_status wp_request_answer(const char *directory, wp_request request, const wp_error *outcome,
                            wp_error *error) {
    char text[sizeof outcome->message + 16];
    wp_path path;
    wp_path heard;
    int size = snprintf(text, sizeof text, "%d %s", (int)outcome->status, outcome->message);
    wp_path_facts facts;
    WP_TRY(path_of(&heard, directory, request, WP_REQUEST_HEARD, error));
    WP_TRY(wp_path_inspect(heard.text, &facts, error));
    if (facts.kind == WP_PATH_MISSING) {
        return WP_OK; /* the asker has given up */
    }
    WP_TRY(wp_path_format(&path, error, "%s/" PREFIX "draft", directory));
    (void)wp_path_remove(path.text, NULL);
    if (wp_file_store(path.text, text, (size_t)size, NULL) != WP_OK ||
        wp_path_rename(path.text, heard.text, NULL) != WP_OK) {
        (void)wp_path_remove(path.text, NULL);
    }
    return wp_request_move(directory, request, WP_REQUEST_HEARD, WP_REQUEST_ANSWER, error);
}

wp_status wp_request_read_answer(const char *directory, wp_request request, wp_error *outcome,
                                 wp_error *error) {
    wp_path path;
    wp_buffer text = {0};
    char *end = NULL;
    WP_TRY(path_of(&path, directory, request, WP_REQUEST_ANSWER, error));
    wp_status status = wp_file_load(path.text, 2 * sizeof outcome->message, &text, error);
    long code = strtol(wp_buffer_string(&text), &end, 10);
    if (*end == ' ' && code >= WP_OK && code < WP_STOPPED) {
        wp_error_set(outcome, (wp_status)code, "%s", end + 1);
    } else {
        wp_error_set(outcome, WP_STORAGE,
                     "The job of %s could not write its answer. Its disk may be full.", directory);
    }
    wp_buffer_free(&text);
    return status;
}

void wp_requeue_mark(const char *directory, bool wanted) {
    wp_path path;
    wp_path_facts facts;
    if (wp_path_join(&path, directory, WP_REQUEUE_MARK_NAME, NULL) == WP_OK &&
        wp_path_inspect(path.text, &facts, NULL) == WP_OK &&
        wanted == (facts.kind == WP_PATH_MISSING)) {
        (void)(wanted ? wp_file_store(path.text, "", 0, NULL) : wp_path_remove(path.text, NULL));
    }
}
