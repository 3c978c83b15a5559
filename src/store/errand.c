#include "store/errand.h"

#include "base/error.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define LONGEST_SILENCE_NS (600 * WP_SECOND_NS)
#define TIME_TO_GIVE_UP_NS WP_SECOND_NS

struct wp_file_place {
    atomic_int users;
    const wp_file_system *system;
    void *opened;
    wp_path url;
    wp_say_fn say;
    void *context;
    atomic_bool silence_told;
};

/* The server's thread has `result` and `error` to itself until it sets `ended`. */
struct wp_file_reply {
    atomic_int users;
    wp_file_place *place;
    wp_arena arena;
    wp_file_request request;
    wp_errand_result result;
    wp_error error;
    bool out_of_memory;

    pthread_mutex_t mutex;
    pthread_cond_t changed;
    bool ended;
    atomic_bool unwanted;
    atomic_int_fast64_t heard_ns;
    atomic_uint_fast64_t uncounted_bytes;
};

wp_status wp_file_place_open(const wp_file_system *system, const char *url, wp_say_fn say,
                             void *context, wp_file_place **out, wp_error *error) {
    wp_file_place *place = malloc(sizeof *place);
    WP_TRY(place ? WP_OK : WP_OUT_OF_MEMORY(error));
    *place = (wp_file_place){1, system, .say = say, .context = context};
    wp_error problem = {0};
    wp_status status = wp_path_clean(&place->url, url, &problem);
    status = status == WP_OK
                 ? system->open(system->context, place->url.text, &place->opened, &problem)
                 : status;
    if (status != WP_OK) {
        free(place);
        problem.status = status;
        return wp_error_copy(error, &problem);
    }
    *out = place;
    return WP_OK;
}

const char *wp_file_place_url(const wp_file_place *place) {
    return place->url.text;
}

void wp_file_place_release(wp_file_place *place) {
    if (--place->users == 0) {
        place->system->close(place->opened);
        free(place);
    }
}

static bool hear(wp_file_reply *reply) {
    reply->heard_ns = wp_clock_steady_ns();
    return !reply->unwanted && !reply->out_of_memory;
}

bool wp_file_reply_file(wp_file_reply *reply, const char *name, uint64_t size_bytes,
                        int64_t modified_ns, const char *version) {
    wp_objects *files = &reply->result.files;
    char time[24] = "";
    if (modified_ns > 0) {
        (void)snprintf(time, sizeof time, "%020" PRId64, modified_ns);
    }
    const wp_object file = {.name = wp_arena_text(&files->arena, name),
                            .tag = wp_arena_text(&files->arena, version ? version : ""),
                            .modified = wp_arena_text(&files->arena, time),
                            .size_bytes = size_bytes};
    reply->out_of_memory |= !file.name || !file.tag || !file.modified ||
                            WP_RESERVE(files->items, files->capacity, files->count + 1, NULL);
    if (!reply->out_of_memory) {
        files->items[files->count++] = file;
    }
    return hear(reply);
}

bool wp_file_reply_bytes(wp_file_reply *reply, const void *data, size_t size_bytes) {
    wp_buffer_add(&reply->result.bytes, data, size_bytes);
    reply->out_of_memory |= reply->result.bytes.failed;
    return hear(reply);
}

bool wp_file_reply_progress(wp_file_reply *reply, uint64_t size_bytes, bool were_sent) {
    reply->uncounted_bytes += size_bytes;
    reply->result.done_bytes += size_bytes;
    reply->result.sent_bytes += were_sent ? size_bytes : 0;
    return hear(reply);
}

static void release(wp_file_reply *reply) {
    if (--reply->users == 0) {
        wp_file_place_release(reply->place);
        wp_objects_free(&reply->result.files);
        wp_buffer_free(&reply->result.bytes);
        wp_arena_free(&reply->arena);
        free(reply);
    }
}

static void serve(wp_file_reply *reply) {
    const wp_file_place *place = reply->place;
    wp_status status = place->system->serve(place->opened, &reply->request, reply, &reply->error);
    reply->error.status = reply->out_of_memory ? WP_OUT_OF_MEMORY(&reply->error) : status;
    pthread_mutex_lock(&reply->mutex);
    reply->ended = true;
    pthread_cond_signal(&reply->changed);
    pthread_mutex_unlock(&reply->mutex);
}

static void *serve_and_release(void *reply) {
    serve(reply);
    release(reply);
    return NULL;
}

static bool ends_within(wp_file_reply *reply, int64_t duration_ns) {
    pthread_mutex_lock(&reply->mutex);
    if (!reply->ended) {
        wp_condition_wait(&reply->changed, &reply->mutex, duration_ns);
    }
    bool ended = reply->ended;
    pthread_mutex_unlock(&reply->mutex);
    return ended;
}

static wp_status check_silence(wp_file_place *place, int64_t silent_ns, wp_error *error) {
    char duration[32];
    wp_error text;
    if (silent_ns > LONGEST_SILENCE_NS) {
        return WP_FAIL(error, WP_STORAGE, "%s has not answered for %s.", place->url.text,
                       wp_duration_format(LONGEST_SILENCE_NS, duration));
    }
    if (silent_ns > WP_HTTP_SILENCE_NS && place->say &&
        !atomic_exchange(&place->silence_told, true)) {
        wp_error_set(&text, WP_STORAGE, "The mirror %s has not answered for %s. Still waiting.",
                     place->url.text, wp_duration_format(WP_HTTP_SILENCE_NS, duration));
        place->say(place->context, WP_WARNING, text.message);
    }
    return WP_OK;
}

static wp_status await(wp_file_reply *reply, wp_progress *progress, wp_error *error) {
    for (;;) {
        bool ended = ends_within(reply, WP_POLL_INTERVAL_NS);
        if (progress) {
            progress->done_bytes += atomic_exchange(&reply->uncounted_bytes, 0);
        }
        if (ended) {
            return WP_OK;
        }
        WP_TRY(wp_progress_poll(progress, error));
        WP_TRY(check_silence(reply->place, wp_clock_steady_ns() - reply->heard_ns, error));
    }
}

/* The server may outlive the caller's interest, and so the caller's memory. */
static wp_status copy_request(wp_file_reply *reply, wp_error *error) {
    wp_file_request *request = &reply->request;
    WP_TRY(wp_arena_keep(&reply->arena, request->name, &request->name, error));
    WP_TRY(wp_arena_keep(&reply->arena, request->path, &request->path, error));
    WP_TRY(wp_arena_keep(&reply->arena, request->equal, &request->equal, error));
    return !request->data || (request->data =
                                  wp_arena_copy(&reply->arena, request->data, request->size_bytes))
               ? WP_OK
               : WP_OUT_OF_MEMORY(error);
}

wp_status wp_errand_run(wp_file_place *place, const wp_file_request *request, wp_progress *progress,
                        wp_errand_result *result, wp_error *error) {
    wp_status status = WP_OK;
    pthread_t thread;
    WP_TRY(wp_progress_poll(progress, error));
    wp_file_reply *reply = malloc(sizeof *reply);
    WP_TRY(reply ? WP_OK : WP_OUT_OF_MEMORY(error));
    *reply = (wp_file_reply){1,
                             place,
                             .request = *request,
                             .mutex = PTHREAD_MUTEX_INITIALIZER,
                             .changed = PTHREAD_COND_INITIALIZER,
                             .heard_ns = wp_clock_steady_ns()};
    place->users++;
    WP_CHECK(copy_request(reply, error));
    reply->users++;
    bool threaded = wp_thread_start(&thread, serve_and_release, reply);
    if (!threaded) {
        reply->users--;
        serve(reply);
    }
    status = await(reply, progress, error);
    reply->unwanted = true;
    if (threaded) {
        (void)(ends_within(reply, TIME_TO_GIVE_UP_NS) ? pthread_join(thread, NULL)
                                                      : pthread_detach(thread));
    }
    WP_CHECK(status);
    WP_CHECK(reply->error.status ? wp_error_copy(error, &reply->error) : WP_OK);
    place->silence_told = false;
    if (result) {
        *result = reply->result;
        reply->result = (wp_errand_result){0};
    }
done:
    release(reply);
    return status;
}
