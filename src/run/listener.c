#include "run/listener.h"

#include "base/checked.h"
#include "base/error.h"
#include "os/parallel.h"
#include "store/requests.h"

#include <stdlib.h>

#define SHORTEST_PAUSE_NS (WP_SECOND_NS / 2)
#define LONGEST_PAUSE_NS (5 * WP_SECOND_NS)
/* A slow file system is asked less often. */
#define PAUSE_PER_LISTING 200

typedef enum need { NEEDS_SAVE, NEEDS_STOP, NEEDS_COMMIT } need;

typedef struct open_request {
    wp_request request;
    need need;
} open_request;

struct wp_listener {
    const char *directory;
    const char *refusal;
    uint64_t token;
    pthread_t thread;
    bool threaded;
    int64_t next_look_ns; /* with no thread */
    atomic_bool wants_save;
    atomic_bool wants_stop;

    pthread_mutex_t mutex; /* guards the rest */
    pthread_cond_t woken;
    bool closing;
    open_request *open;
    size_t count;
    size_t capacity;
};

static void hear(wp_listener *listener, wp_request request, wp_request_stage stage) {
    wp_error refusal;
    pthread_mutex_lock(&listener->mutex);
    bool heard =
        WP_RESERVE(listener->open, listener->capacity, listener->count + 1, NULL) == WP_OK &&
        wp_request_move(listener->directory, request, stage, WP_REQUEST_HEARD, NULL) == WP_OK;
    if (heard && listener->refusal) {
        wp_error_set(&refusal, WP_UNSUPPORTED, "%s", listener->refusal);
        (void)wp_request_answer(listener->directory, request, &refusal, NULL);
    } else if (heard) {
        bool stop = stage == WP_REQUEST_STOP;
        listener->open[listener->count++] = (open_request){request, stop ? NEEDS_STOP : NEEDS_SAVE};
        *(stop ? &listener->wants_stop : &listener->wants_save) = true;
    }
    pthread_mutex_unlock(&listener->mutex);
}

/* Returns how long to wait before the next look. */
static int64_t look(wp_listener *listener) {
    int64_t began_ns = wp_clock_steady_ns();
    wp_folder_names list = {0};
    bool listed = wp_folder_list(listener->directory, &list, NULL) == WP_OK;
    for (size_t i = 0; listed && i < list.count; i++) {
        wp_request request;
        wp_request_stage stage = wp_request_parse(list.names[i], &request);
        if (stage != WP_REQUEST_GONE && request.token != listener->token) {
            wp_request_remove(listener->directory, request);
        } else if (stage == WP_REQUEST_SAVE || stage == WP_REQUEST_STOP) {
            hear(listener, request, stage);
        }
    }
    wp_folder_names_free(&list);
    uint64_t pause_ns = (wp_clock_steady_ns() - began_ns) * PAUSE_PER_LISTING;
    return (int64_t)wp_max(wp_min(pause_ns, LONGEST_PAUSE_NS), SHORTEST_PAUSE_NS);
}

static bool pause_for(wp_listener *listener, int64_t duration_ns) {
    pthread_mutex_lock(&listener->mutex);
    if (!listener->closing) {
        wp_condition_wait(&listener->woken, &listener->mutex, duration_ns);
    }
    bool goes_on = !listener->closing;
    pthread_mutex_unlock(&listener->mutex);
    return goes_on;
}

static void *listen_until_closed(void *context) {
    for (int64_t pause_ns = SHORTEST_PAUSE_NS; pause_for(context, pause_ns);) {
        pause_ns = look(context);
    }
    return NULL;
}

wp_listener *wp_listener_start(const char *directory, uint64_t token, const char *refusal,
                               bool may_use_thread) {
    wp_listener *listener = malloc(sizeof *listener);
    if (listener) {
        *listener = (wp_listener){directory, refusal, token, .mutex = PTHREAD_MUTEX_INITIALIZER,
                                  .woken = PTHREAD_COND_INITIALIZER};
        listener->threaded =
            may_use_thread && wp_thread_start(&listener->thread, listen_until_closed, listener);
    }
    return listener;
}

void wp_listener_poll(wp_listener *listener) {
    if (listener && !listener->threaded && wp_clock_steady_ns() >= listener->next_look_ns) {
        listener->next_look_ns = look(listener) + wp_clock_steady_ns();
    }
}

bool wp_listener_wants_save(const wp_listener *listener) {
    return listener && listener->wants_save;
}

bool wp_listener_wants_stop(const wp_listener *listener) {
    return listener && listener->wants_stop;
}

void wp_listener_begin_save(wp_listener *listener) {
    if (!wp_listener_wants_save(listener)) {
        return;
    }
    pthread_mutex_lock(&listener->mutex);
    for (open_request *one = listener->open; one < listener->open + listener->count; one++) {
        one->need = one->need == NEEDS_SAVE ? NEEDS_COMMIT : one->need;
    }
    listener->wants_save = false;
    pthread_mutex_unlock(&listener->mutex);
}

static void answer(wp_listener *listener, bool all, const wp_error *failure,
                   const char *checkpoint) {
    wp_error success;
    size_t left = 0;
    if (!listener) {
        return;
    }
    wp_error_set(&success, WP_OK, "%s", checkpoint ? wp_path_name(checkpoint) : "");
    pthread_mutex_lock(&listener->mutex);
    for (size_t i = 0; i < listener->count; i++) {
        if (all || listener->open[i].need == NEEDS_COMMIT) {
            (void)wp_request_answer(listener->directory, listener->open[i].request,
                                    failure ? failure : &success, NULL);
        } else {
            listener->open[left++] = listener->open[i];
        }
    }
    listener->count = left;
    if (all) {
        listener->wants_save = listener->wants_stop = false;
    }
    pthread_mutex_unlock(&listener->mutex);
}

void wp_listener_end_save(wp_listener *listener, const wp_error *failure, const char *checkpoint) {
    answer(listener, false, failure, checkpoint);
}

void wp_listener_answer_all(wp_listener *listener, const wp_error *failure,
                            const char *checkpoint) {
    answer(listener, true, failure, checkpoint);
}

void wp_listener_stop(wp_listener *listener) {
    if (!listener) {
        return;
    }
    pthread_mutex_lock(&listener->mutex);
    listener->closing = true;
    pthread_cond_signal(&listener->woken);
    pthread_mutex_unlock(&listener->mutex);
    if (listener->threaded) {
        pthread_join(listener->thread, NULL);
    }
    free(listener->open);
    free(listener);
}
